"""Examples as the plan knows them: first which they are, and then with every choice about them made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.store.format.records import ranges


class EarlierTurns(NamedTuple):
    """The records that precede each example in its row, oldest first."""

    counts: np.ndarray
    records: np.ndarray
    """The earlier turns of all examples, end to end."""

    def take(self, which: np.ndarray | slice) -> "EarlierTurns":
        firsts = np.cumsum(self.counts) - self.counts
        return EarlierTurns(self.counts[which], self.records[ranges(firsts[which], self.counts[which])])

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Per example, the sum of a value that each turn has."""
        totals, ends = np.append(0, np.cumsum(values)), np.cumsum(self.counts)
        return totals[ends] - totals[ends - self.counts]


class BareExamples(NamedTuple):
    """Says which examples are meant, before any choice about them is made. This much is the same in every epoch."""

    record: np.ndarray
    start: np.ndarray | None = None
    """With `end`, the range that each piece holds of its record: laid-out positions of a text, or frames of audio.
    None stands for whole records."""
    end: np.ndarray | None = None
    turns: EarlierTurns | None = None
    """Where an example is an excerpt of a conversation: the turns before `record`, which is its last."""

    def take(self, which: np.ndarray | slice) -> "BareExamples":
        start, end = (None if column is None else column[which] for column in (self.start, self.end))
        return BareExamples(self.record[which], start, end, self.turns.take(which) if self.turns else None)

    def hold(self, record: int) -> np.ndarray:
        """Whether each example is this record, a piece of it, or an excerpt with it."""
        is_own = self.record == record
        return is_own | (self.turns.sums(self.turns.records == record) > 0) if self.turns else is_own

    def all_turns(self) -> np.ndarray:
        """The records of all turns of the excerpts, end to end."""
        assert self.turns is not None
        return np.insert(self.turns.records, np.cumsum(self.turns.counts), self.record)


class PlannedExamples(NamedTuple):
    """Columns of integers, with one entry per example. They are int64, except in a `compact` table."""

    source: np.ndarray
    record: np.ndarray
    start: np.ndarray
    """With `end`, the range that it holds of its record. Both are 0 in a source that cuts no records."""
    end: np.ndarray
    epoch: np.ndarray
    reference: np.ndarray
    """The record of its reference, or -1. It is the example's own where the reference is among its fields."""
    sizes: np.ndarray
    """`[examples, slots]`: how much of each field is used, after crops and dropout."""
    lengths: np.ndarray
    """`[examples, 1 + sides]`: positions in the main sequence, then in each side."""
    frames: np.ndarray
    """The frames of its own audio."""
    unmatched: np.ndarray
    """1 where it should have a reference, and goes without."""
    turns: EarlierTurns | None = None

    @property
    def size(self) -> int:
        return len(self.record)

    @property
    def bare(self) -> BareExamples:
        return BareExamples(self.record, self.start, self.end, self.turns)

    def take(self, which: np.ndarray | slice) -> "PlannedExamples":
        if isinstance(which, slice):
            columns = [column[which] for column in self._columns]
        else:
            columns = [column.take(which, axis=0) for column in self._columns]
        return _from_columns(columns, self.turns.take(which) if self.turns else None)

    def compact(self) -> "PlannedExamples":
        """The same table in the narrowest integer types, since every host holds a whole window."""
        return _from_columns([_narrowest(each) for each in self._columns], self.turns)

    def widened(self) -> "PlannedExamples":
        return _from_columns([each.astype(np.int64, copy=False) for each in self._columns], self.turns)

    @property
    def _columns(self) -> tuple[Any, ...]:
        return self[:-1]


def concatenate(tables: Sequence[PlannedExamples]) -> PlannedExamples:
    """Joins tables end to end. Sources may read different numbers of slots, so `sizes` is as wide as the widest."""
    if len(tables) == 1:
        return tables[0]
    slots = max(table.sizes.shape[1] for table in tables)
    widths = [slots - table.sizes.shape[1] for table in tables]
    tables = [
        table._replace(sizes=np.pad(table.sizes, ((0, 0), (0, missing)))) if missing else table
        for table, missing in zip(tables, widths, strict=True)
    ]
    turns = None
    if any(table.turns for table in tables):
        all_turns = [table.turns or (np.zeros(table.size, np.int64), np.empty(0, np.int64)) for table in tables]
        turns = EarlierTurns(*map(np.concatenate, zip(*all_turns, strict=True)))
    columns = zip(*(table._columns for table in tables), strict=True)
    return _from_columns([np.concatenate(each) for each in columns], turns)


class DrawnExamples(NamedTuple):
    """What a stream gives for a stretch of its order."""

    examples: PlannedExamples
    offsets: np.ndarray | None
    """Where in the stretch each example stands. None means that every place has one, since none has been removed."""
    places: int
    """The length of the stretch."""
    skip: int = 0
    """In stream mode, the tokens of the first example that earlier windows took."""
    tokens: int = 0
    """In stream mode, how many tokens from there on the window takes."""

    @property
    def lengths(self) -> np.ndarray:
        return self.examples.lengths[:, 0]

    def offset(self, example: int) -> int:
        return example if self.offsets is None else int(self.offsets[example])

    def first(self, count: int) -> "DrawnExamples":
        """The stretch up to the end of so many examples."""
        if count >= self.examples.size:
            return self
        offsets = None if self.offsets is None else self.offsets[:count]
        return DrawnExamples(self.examples.take(slice(count)), offsets, self.offset(count - 1) + 1 if count else 0)

    @staticmethod
    def joined(stretches: Sequence["DrawnExamples"]) -> "DrawnExamples":
        """One stretch from some that follow each other."""
        starts = np.cumsum([0, *(each.places for each in stretches)])
        offsets = None
        if any(each.offsets is not None for each in stretches):
            own = [np.arange(each.places) if each.offsets is None else each.offsets for each in stretches]
            offsets = np.concatenate([each + start for each, start in zip(own, starts, strict=False)])
        return DrawnExamples(concatenate([each.examples for each in stretches]), offsets, int(starts[-1]))

    @staticmethod
    def merged(tables: Sequence[PlannedExamples], offsets: Sequence[np.ndarray], places: int) -> "DrawnExamples":
        """One stretch from several tables, and the ascending offsets in it of each table's examples."""
        if len(tables) == 1 and tables[0].size == places:
            return DrawnExamples(tables[0], None, places)
        examples, all_offsets = concatenate(tables), np.concatenate(offsets)
        if len(tables) > 1 and (all_offsets[1:] < all_offsets[:-1]).any():
            order = np.argsort(all_offsets)
            examples, all_offsets = examples.take(order), all_offsets[order]
        return DrawnExamples(examples, None if examples.size == places else all_offsets, places)


def _from_columns(columns: list[np.ndarray], turns: EarlierTurns | None) -> PlannedExamples:
    return PlannedExamples._make([*columns, turns])


def _narrowest(column: np.ndarray) -> np.ndarray:
    """The column in the narrowest signed type that holds it."""
    return column.astype(np.min_scalar_type(-int(column.max(initial=0)) - 1), copy=False)
