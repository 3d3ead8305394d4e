"""Works out which stretch of each field some planned examples use. Each host does this for its own rows alone."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdata.layouts.engine.examples import ExampleSizes, Turns
from jaxdata.plan.choices.speed import as_factors
from jaxdata.plan.examples import BareExamples, EarlierTurns, PlannedExamples

if TYPE_CHECKING:
    from jaxdata.plan.source import BoundSource


class SourceReads(NamedTuple):
    """What to read for some planned examples of one source."""

    examples: ExampleSizes
    """The examples' sizes. They have no `data` yet, and their `starts` are 0."""
    turns: Turns | None
    firsts: list[dict[int, np.ndarray]]
    """For the examples, and then for their earlier turns: by slot, the first unit of each crop."""
    stored_sizes: np.ndarray | None = None
    """The sizes that are read, if a speed or a transform then changes them."""
    speeds: np.ndarray | None = None
    """Under `augment.speed`, each example's factor."""


def reads_of(source: "BoundSource", planned: PlannedExamples) -> SourceReads:
    """It repeats the plan's choices, which are hashes, so that a window need not hold where each crop begins."""
    sizes, bare, epochs = (
        planned.sizes[:, : len(source.layout.slots)].astype(np.int64, order="C"),
        planned.bare,
        planned.epoch,
    )
    speeds = source.speeds.draw(bare, epochs) if source.speeds else None
    stored = _sizes_before_resizing(source, planned) if source.speeds or source.stated_lengths else None
    to_read = sizes if stored is None else stored
    firsts = source.crops.locate(to_read, source.stretches_of_audio(bare), epochs, speeds)
    firsts |= source.crops.locate_references(planned.reference, epochs, planned.record)
    source.sizes.follow(to_read, firsts)
    examples = _unread(source, sizes, firsts, source.layout_noise(bare, epochs))
    reads = SourceReads(examples, None, [firsts], stored, None if speeds is None else as_factors(speeds))
    return _with_turns(source, reads, planned, planned.turns) if source.config.context and planned.turns else reads


def _sizes_before_resizing(source: "BoundSource", planned: PlannedExamples) -> np.ndarray:
    sizes, references = source.sizes.own(planned.record), source.sizes.reference_slots
    sizes[:, references] = planned.sizes[:, references]
    source.dropout.drop_text(sizes, planned.epoch, planned.record, planned.start)
    return sizes


def _with_turns(
    source: "BoundSource", reads: SourceReads, planned: PlannedExamples, earlier_turns: EarlierTurns
) -> SourceReads:
    counts, records = earlier_turns
    if has_loss := source.turns_with_loss:
        turns = Turns(counts, records, has_loss.passes(records), has_loss.passes(planned.record))
    else:
        turns = Turns(counts, records, np.zeros(len(records), bool), np.ones(planned.size, bool))
    sizes, epochs = source.sizes.own(records), np.repeat(planned.epoch, counts)
    firsts = source.crops.locate(sizes, BareExamples(records), epochs)
    source.sizes.follow(sizes, firsts)
    earlier = _unread(source, sizes, firsts, source.layout_noise(BareExamples(records), epochs))._replace(
        loss=turns.loss
    )
    examples = reads.examples._replace(loss=turns.own_loss, earlier=earlier, earlier_counts=counts)
    return reads._replace(examples=examples, turns=turns, firsts=[*reads.firsts, firsts])


def _unread(
    source: "BoundSource", sizes: np.ndarray, firsts: dict[int, np.ndarray], noise: np.ndarray | None
) -> ExampleSizes:
    streams = source.layout.stream_slots
    first_frames = firsts.get(streams[0]) if streams else None
    return ExampleSizes(sizes, np.zeros_like(sizes), noise=noise, first_frames=first_frames)
