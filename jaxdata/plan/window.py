"""A planned window, and the steps that are cut from windows."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxdata.plan.cursor import Cursor, Place, Tally, WindowStart
from jaxdata.plan.examples import PlannedExamples, concatenate
from jaxdata.plan.row_order import RowOrder
from jaxdata.plan.rows import PackedRows
from jaxdata.store.format.records import ranges


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """The rows of a stretch of the run, and the order in which they are delivered."""

    start: WindowStart
    after: tuple[Place, ...]
    """Where each stream stands after this window."""
    rows: PackedRows | None
    """The window's rows, or None where the streams gave too little for one."""
    order: RowOrder

    @property
    def end(self) -> int:
        return self.start.first_cell + self.order.cells

    @property
    def examples_per_row(self) -> float:
        return len(self.rows.segments) / self.rows.size if self.rows else 0

    def following(self) -> WindowStart:
        return WindowStart(self.start.number + 1, self.end, self.after, self.tallies(self.order.cells))

    def tallies(self, cells: int) -> tuple[Tally, ...]:
        """What each source has given once so many cells are delivered. A document counts where it begins."""
        if self.rows is None or not cells:
            return self.start.tallies
        rows, examples, delivered = self.rows, self.rows.examples, self.order.between(0, cells)
        if len(delivered) == rows.size and rows.cuts is None:
            which: np.ndarray | slice = slice(None)
            positions, begins = examples.lengths[:, 0], np.ones(examples.size, bool)
        else:
            segments, _ = rows.segments_of(delivered)
            which, positions = rows.segments[segments], rows.positions(segments)
            begins = np.ones(len(segments), bool) if rows.cuts is None else rows.cuts[segments, 0] == 0
        columns = [begins, positions, examples.frames[which], examples.unmatched[which]]
        if len(self.start.tallies) == 1:
            sums = np.array([[column.sum()] for column in columns])
        else:
            sources = examples.source[which]
            sums = np.array([np.bincount(sources, column, len(self.start.tallies)) for column in columns], np.int64)
        return tuple(Tally(*each) for each in (sums.T + self.start.tallies).tolist())


class Segments(NamedTuple):
    """The examples of some rows, in order."""

    examples: PlannedExamples
    counts: np.ndarray
    """The number of examples in each row."""
    cuts: np.ndarray | None
    """In stream mode, `[examples, 2]`: the first and the end token that the row holds of each."""


class Step(NamedTuple):
    """One planned global batch."""

    number: int
    rows: int
    length: int
    pieces: tuple[tuple[Window, np.ndarray], ...]
    """The step's rows, window by window. Any further rows are empty."""
    after: Cursor
    placement: np.ndarray | None = None
    """In a balanced batch: which of those rows stands at each place."""

    def attention_costs(self) -> np.ndarray:
        """Per row of the batch, the sum of its segments' squared lengths."""
        costs, first = np.zeros(self.rows, np.int64), 0
        for window, rows in self.pieces:
            assert window.rows is not None
            segments, counts = window.rows.segments_of(rows)
            squares = np.square(window.rows.positions(segments))
            costs[first : first + len(rows)] = np.add.reduceat(squares, np.cumsum(counts) - counts)
            first += len(rows)
        return costs if self.placement is None else costs[self.placement]


def gather(steps: list[Step], host_rows: list[np.ndarray]) -> Segments:
    """The segments of these ascending rows of each step, end to end."""
    if all(step.placement is None for step in steps):
        return _gather_unplaced(steps, host_rows)
    wanted = [step.placement[rows] for step, rows in zip(steps, host_rows, strict=True) if step.placement is not None]
    examples, counts, cuts = _gather_unplaced(steps, [np.sort(rows) for rows in wanted])
    firsts = np.cumsum([0, *map(len, wanted)])
    order = np.concatenate([first + np.argsort(np.argsort(rows)) for rows, first in zip(wanted, firsts, strict=False)])
    segments = ranges((np.cumsum(counts) - counts)[order], counts[order])
    return Segments(examples.take(segments), counts[order], None if cuts is None else cuts[segments])


def _gather_unplaced(steps: list[Step], host_rows: list[np.ndarray]) -> Segments:
    # Per window: the rows that are wanted of it, and where they stand among all that are wanted.
    by_window: dict[Window, tuple[list[np.ndarray], list[np.ndarray]]] = {}
    done = 0
    for step, wanted in zip(steps, host_rows, strict=True):
        first = 0
        for window, rows in step.pieces:
            whole_step = len(rows) == step.rows
            low, high = (0, len(wanted)) if whole_step else np.searchsorted(wanted, [first, first + len(rows)])
            own_rows, places = by_window.setdefault(window, ([], []))
            own_rows.append(rows[wanted[low:high] - first])
            places.append(np.arange(done + low, done + high))
            first += len(rows)
        done += len(wanted)
    counts, examples, cuts = np.zeros(done, np.int64), [], []
    for window, (own_rows, places) in by_window.items():
        assert window.rows is not None
        segments, counts[np.concatenate(places)] = window.rows.segments_of(np.concatenate(own_rows))
        examples.append(window.rows.examples.take(window.rows.segments[segments]).widened())
        if window.rows.cuts is not None:
            cuts.append(window.rows.cuts[segments])
    return Segments(concatenate(examples), counts, np.concatenate(cuts) if cuts else None)
