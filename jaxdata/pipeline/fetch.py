"""Reads the fields that some planned examples need, in one batched read per source."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.layouts.engine.examples import NO_DATA, Allocate, ExampleSizes, Turns
from jaxdata.layouts.engine.reads import value_type
from jaxdata.layouts.engine.renderer import Group
from jaxdata.pipeline.damage import DamagedExamplesError
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.source import BoundSource
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges, Read
from jaxdata.store.reading.samples import locate_samples
from jaxdata.store.reading.snapshot import Snapshot

_ALIGNMENT = 64


class Wanted(NamedTuple):
    """The planned examples of one source."""

    number: int
    which: np.ndarray | slice
    """Their places among those of all sources."""
    planned: PlannedExamples
    examples: ExampleSizes
    """Their final sizes. They have no `data` yet, and `fetch` fills in their `starts`."""
    turns: Turns | None
    firsts: list[dict[int, np.ndarray]]
    """For the examples and for their earlier turns: by slot, the first unit of each crop."""
    stored_sizes: np.ndarray | None = None
    """The sizes to read, where a speed or a transform will turn them into those of `examples`."""
    speeds: np.ndarray | None = None
    """The factor by which each example's waveform is to be sped up."""

    @property
    def as_read(self) -> ExampleSizes:
        """The examples with the sizes that are read."""
        return self.examples if self.stored_sizes is None else self.examples._replace(sizes=self.stored_sizes)


class _Destination(NamedTuple):
    """Where in a table of `starts` the result of one `FieldRanges` goes."""

    starts: np.ndarray
    rows: np.ndarray | slice
    slot: int
    bytes_before: np.ndarray | int = 0
    """The bytes at the field's start that are not read."""


_Request = tuple[FieldRanges, _Destination]


def by_source(sources: Sequence[BoundSource], planned: PlannedExamples) -> list[Wanted]:
    """Finds what each source is to read."""
    if len(sources) == 1:
        return [Wanted(0, slice(None), planned, *sources[0].reads(planned))]
    wanted = []
    for number in np.unique(planned.source).tolist():
        own = planned.take(which := np.flatnonzero(planned.source == number))
        wanted.append(Wanted(number, which, own, *sources[number].reads(own)))
    return wanted


def fetch(
    sources: Sequence[BoundSource], wanted: Sequence[Wanted], cuts: np.ndarray | None, allocate: Allocate
) -> tuple[np.ndarray, list[Group]]:
    """Reads into one buffer. With `cuts`, a text is read only from each example's first to its end position.

    A damaged record raises `DamagedExamplesError`.
    """
    reads, size = [], 0
    for each in wanted:
        source = sources[each.number]
        requests = _own_ranges(source, each, None if cuts is None else cuts[each.which]) + _turn_ranges(source, each)
        for own, read in _locate(source.snapshot, requests):
            for (_, (table, rows, slot, bytes_before)), starts in zip(own, read.starts, strict=True):
                table[rows, slot] = starts + (size - bytes_before)
            reads.append((each, read, size))
            size += read.size + -read.size % _ALIGNMENT
    data = allocate(size, np.dtype(np.uint8))
    for each, read, first in reads:
        try:
            read.read_into(data[first : first + read.size])
        except DamagedRecordsError as error:
            places = np.arange(sum(other.planned.size for other in wanted))[each.which]
            raise DamagedExamplesError.among(each.planned, places, sources[each.number].snapshot, error) from None
    data.flags.writeable = False
    return data, [Group(each.number, each.which, each.as_read.with_data(data)) for each in wanted]


def _locate(snapshot: Snapshot, requests: list[_Request]) -> Iterator[tuple[list[_Request], Read]]:
    """One read for the fields that are used as they are stored, and one for each waveform, which is decoded."""
    if as_stored := [each for each in requests if not snapshot.fields[each[0].field].is_waveform]:
        yield as_stored, snapshot.locate([ranges for ranges, _ in as_stored])
    for request in requests:
        if snapshot.fields[request[0].field].is_waveform:
            yield [request], locate_samples(snapshot, request[0])


def stand_in(
    sources: Sequence[BoundSource], wanted: Sequence[Wanted], after: np.ndarray = NO_DATA
) -> tuple[np.ndarray, list[Group]]:
    """As `fetch`, with made-up values that all fields share. They follow the bytes `after`.

    No frame repeats, so each part gets all its positions.
    """
    size = 0
    for each in wanted:
        layout = sources[each.number].layout
        for examples in filter(None, (each.examples, each.examples.earlier)):
            examples.sizes[:, layout.with_role("words")] = 0
            examples.starts[:] = len(after)
            for slot, most in enumerate(examples.sizes.max(axis=0, initial=0).tolist()):
                field = layout.field(slot)
                size = max(size, (most + 1) * value_type(field, wide=True).itemsize * (field.width or 1))
    # A prime, and so small that the values are positive and finite as integers and floats of either width.
    data = np.concatenate([after, np.resize(np.arange(31013, dtype=np.uint16), size // 8 * 4 + 4).view(np.uint8)])
    data.flags.writeable = False
    return data, [Group(each.number, each.which, each.examples.with_data(data, made_up=True)) for each in wanted]


def _own_ranges(source: BoundSource, wanted: Wanted, cuts: np.ndarray | None) -> list[_Request]:
    layout, planned, (sizes, starts, *_) = source.layout, wanted.planned, wanted.as_read
    referring = np.flatnonzero(planned.reference >= 0)
    references, requests = planned.reference[referring], []
    for number, slot in enumerate(layout.slots):
        if slot.column == "present":
            continue
        rows, records = (referring, references) if slot.foreign else (slice(None), planned.record)
        ranges, destination = FieldRanges(slot.field, records), _Destination(starts, rows, number)
        if (first := wanted.firsts[0].get(number)) is not None:
            ranges = ranges._replace(first=first[rows], count=sizes[rows, number])
        elif cuts is not None and layout.literal_positions is not None and len(layout.slots) == 1:
            first = np.clip(cuts[:, 0] - layout.literal_positions, 0, sizes[:, number])
            # One more token is the label of the last position.
            ranges = ranges._replace(first=first, count=np.minimum(cuts[:, 1] + 1, sizes[:, number]) - first)
            destination = destination._replace(bytes_before=first * layout.field(number).unit_bytes)
        requests.append((ranges, destination))
    return requests


def _turn_ranges(source: BoundSource, wanted: Wanted) -> list[_Request]:
    earlier, requests = wanted.examples.earlier, []
    if wanted.turns is None or earlier is None:
        return []
    for number in source.layout.turn_slots:
        slot, first = source.layout.slots[number], wanted.firsts[1].get(number)
        if slot.column != "present" and number not in source.sizes.reference_slots:
            count = None if first is None else earlier.sizes[:, number]
            ranges = FieldRanges(slot.field, wanted.turns.records, first, count)
            requests.append((ranges, _Destination(earlier.starts, slice(None), number)))
    return requests
