"""What a run says about itself."""

import dataclasses
from typing import Any

import numpy as np

from jaxdata.history.run import PhasePlanner
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.planner import Planner
from jaxdata.plan.window import Step, gather
from jaxdata.urls import without_secrets


@dataclasses.dataclass(frozen=True)
class Share:
    """What one source has given to the steps so far, on all hosts together."""

    name: str
    """The source's `name`, or else its place in the list."""
    source: str
    """Its path, which is empty once the config has dropped it."""
    examples: int
    positions: int
    hours: float | None
    """The hours of the examples' own audio. It is None without a frame rate."""
    epochs: float | None
    """The epochs that it has given. It is an estimate after a change of length, and for a source of several pools with
    a filter or with pieces. It is None, as are the hours, once the source is dropped or deleted."""
    without_reference: int
    """Examples for which no reference could be drawn, or whose named one the filter took away."""
    example_share: float
    position_share: float


def shares(planner: PhasePlanner, cursor: Cursor) -> list[Share]:
    tallies = planner.tallies(cursor)
    examples = max(sum(tally.examples for tally in tallies), 1)
    positions = max(sum(tally.positions for tally in tallies), 1)
    result = []
    for name, config, source, tally in zip(
        planner.config.names, planner.config.sources, planner.sources, tallies, strict=True
    ):
        audio = source and source.layout.audio_field
        rate = source.snapshot.fields[audio].frame_rate if source and audio else None
        result.append(
            Share(
                name=name,
                source=without_secrets(config.path or ""),
                examples=tally.examples,
                positions=tally.positions,
                hours=tally.frames / rate / 3600 if rate else None,
                epochs=planner.run.epochs_given(cursor.window, source.number, tally) if source else None,
                without_reference=tally.without_reference,
                example_share=tally.examples / examples,
                position_share=tally.positions / positions,
            )
        )
    return result


@dataclasses.dataclass(frozen=True)
class Segment:
    """One example in one row."""

    id: str
    source: int
    """Its source's place in the list that the config had at that step."""
    epoch: int
    positions: int
    reference: str | None
    """The id of the record that holds its reference."""
    context: tuple[str, ...] = ()
    """The ids of the turns that precede it in its segment, oldest first."""


def segments(planner: Planner, step: Step) -> list[list[Segment]]:
    examples, counts, cuts = gather([step], [np.arange(step.rows)])
    ids = _ids(planner, examples.source, examples.record)
    references = _ids(planner, examples.source, examples.reference)
    contexts: list[Any] = [()] * examples.size
    if turns := examples.turns:
        contexts = _split(_ids(planner, np.repeat(examples.source, turns.counts), turns.records), turns.counts)
    positions = examples.lengths[:, 0] if cuts is None else cuts[:, 1] - cuts[:, 0]
    columns = ids, examples.source.tolist(), examples.epoch.tolist(), positions.tolist(), references
    rows = _split(list(map(Segment, *columns, map(tuple, contexts))), counts)
    return rows if cuts is None else [_without_last_target(row, step.length) for row in rows]


def _ids(planner: Planner, sources: np.ndarray, records: np.ndarray) -> list[Any]:
    """The id of each record in its source, or None for a record of -1."""
    ids = np.full(len(records), None)
    for number in np.unique(sources).tolist():
        own = (sources == number) & (records >= 0)
        source = planner.sources[number]
        assert source is not None
        ids[own] = np.array(source.snapshot.ids(records[own]), object)
    return ids.tolist()


def _split(items: list[Any], counts: np.ndarray) -> list[list[Any]]:
    return [items[end - count : end] for end, count in zip(np.cumsum(counts).tolist(), counts.tolist(), strict=True)]


def _without_last_target(row: list[Segment], length: int) -> list[Segment]:
    """A stream row's last token is only a target. A document that has no more in the row is no segment of it."""
    if sum(each.positions for each in row) <= length:
        return row
    *others, last = row
    return [*others, dataclasses.replace(last, positions=last.positions - 1)] if last.positions > 1 else others
