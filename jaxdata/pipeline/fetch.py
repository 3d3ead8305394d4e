"""Reads the bytes that some planned examples need, in one batched read per source."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan.drawn import Drawn
from jaxdata.plan.population import Population
from jaxdata.store.records import Fetched, join, padded

_FAR = 1 << 62


class Bytes(NamedTuple):
    data: np.ndarray
    starts: np.ndarray
    """`[examples, slots]`: where in `data` each field, or its crop, begins."""


class SourceReader:
    def __init__(self, population: Population) -> None:
        snapshot, program = population.snapshot, population.program
        self._records, self._sizes, self._slots = snapshot.records, population.sizes, program.slots
        self._foreign = any(slot.foreign for slot in program.slots)
        self._literals = int(program.main.steps["extra"].sum())
        names = [name for name, field in snapshot.fields.items() if field.in_record]
        names = names[: max(names.index(slot.field) for slot in program.slots) + 1]
        self._fields = [(name, snapshot.column(name), snapshot.fields[name].unit_bytes) for name in names]

    def read(self, drawn: Drawn, cuts: np.ndarray | None, starts: np.ndarray) -> Fetched:
        """Fills `starts` with places in the result's joined pieces."""
        own, others = slice(drawn.examples), slice(drawn.examples, None)
        referring = np.flatnonzero(drawn.reference >= 0) if self._foreign else np.empty(0, np.int64)
        records = np.concatenate([drawn.record, drawn.reference[referring]])
        first, end = np.full(len(records), _FAR), np.zeros(len(records), np.int64)
        offset, places = np.zeros(len(records), np.int64), []
        for name, column, unit in self._fields:
            stored = column[records].astype(np.int64)
            for number, slot in enumerate(self._slots):
                if slot.field != name:
                    continue
                rows, examples = (others, referring) if slot.foreign else (own, own)
                used = drawn.sizes[examples, number]
                if slot.aspect != "length":
                    used = np.where(used, stored[rows], 0)
                start = offset[rows]
                if self._sizes.is_cropped(number):
                    spare = stored[rows] - used
                    start = start + unit * self._sizes.crop_starts(
                        number, spare, drawn.epoch[examples], drawn.record[examples]
                    )
                low, high = start, start + unit * used
                if cuts is not None:
                    low = start + unit * np.clip(cuts[:, 0] - self._literals, 0, used)
                    high = start + unit * np.minimum(cuts[:, 1], used)
                np.minimum(first[rows], low, out=first[rows], where=high > low)
                np.maximum(end[rows], high, out=end[rows], where=high > low)
                places.append((number, rows, examples, start))
            offset = offset + padded(stored * unit)
        np.minimum(first, end, out=first)
        fetched = self._records.read(records, first, end)
        origins = fetched.starts - first
        for number, rows, examples, start in places:
            starts[examples, number] = origins[rows] + start
        return fetched


def fetch(readers: Sequence[SourceReader], drawn: Drawn, cuts: np.ndarray | None) -> Bytes:
    starts = np.zeros(drawn.sizes.shape, np.int64)
    if len(readers) == 1:
        pieces = readers[0].read(drawn, cuts, starts).pieces
    else:
        pieces, size = [], 0
        for source in np.unique(drawn.source).tolist():
            which = np.flatnonzero(drawn.source == source)
            own = starts[which]
            fetched = readers[source].read(drawn.take(which), None if cuts is None else cuts[which], own)
            starts[which] = own + size
            pieces += fetched.pieces
            size += fetched.size
    data = join(pieces)
    data.flags.writeable = False
    return Bytes(data, starts)
