"""Lays a window's rows on the grid of steps and columns, from which every host takes whole columns."""

from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.rows import PackedRows

# The golden ratio and the root of two, in 64-bit fractions: their multiples spread as evenly as any can.
_ALONG_STEP, _ALONG_COLUMN = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x6A09E667F3BCC908)


class RowOrder(NamedTuple):
    """The order in which a window's rows are delivered, and in bucket mode, how they divide into batches."""

    rows: np.ndarray
    """The window's rows as they are delivered."""
    batch_starts: np.ndarray | None = None
    """In bucket mode, where each batch begins in `rows`, and the last one ends."""
    batch_shapes: np.ndarray | None = None
    """With `batch_starts`: each batch's number among the shapes."""

    @property
    def cells(self) -> int:
        return len(self.rows if self.batch_shapes is None else self.batch_shapes)

    def between(self, first_cell: int, end_cell: int) -> np.ndarray:
        if self.batch_starts is None:
            return self.rows[first_cell:end_cell]
        return self.rows[self.batch_starts[first_cell] : self.batch_starts[end_cell]]

    def shape_at(self, cell: int) -> int:
        return 0 if self.batch_shapes is None else int(self.batch_shapes[cell])


class Grid:
    """Shuffles rows, so that each step and each column gets its share of every source.

    Under block shuffle, it also keeps the rows of a lane in one column, so that a host reads few blocks.
    """

    def __init__(self, rows: PackedRows, shuffled: bool, key: np.uint64) -> None:
        self.rows, self.shuffled, self.key = rows, shuffled, key
        self._likeness: list[np.ndarray] = []
        """Per row, keys that sort rows together which are alike in their size and their sources."""
        source = rows.examples.source
        if source.min() != source.max():
            positions = rows.positions(slice(None))
            sizes = np.add.reduceat(positions, rows.starts[:-1])
            mean_source = np.add.reduceat(positions * source[rows.segments], rows.starts[:-1]) / sizes
            self._likeness = [sizes, mean_source]

    def fill(self, which: np.ndarray, columns: int, first_column: int) -> np.ndarray:
        """These rows, in the order of the grid's cells from `first_column` of the first step on."""
        if not self.shuffled:
            return which
        noise = hashing.noise(self.key, which)
        if not self._likeness and self.rows.lanes is None:
            return which[np.argsort(noise, kind="stable")]
        # Rows sorted by likeness are dealt to cells sorted by a key under which neighbours lie far apart.
        step, column = np.divmod(np.arange(len(which)) + first_column, columns)
        cell_keys = [column.astype(np.uint64) * _ALONG_STEP + step.astype(np.uint64) * _ALONG_COLUMN + self.key]
        row_keys = [noise, *(key[which] for key in self._likeness)]
        if self.rows.lanes is not None:
            # The lanes with most rows go to the tallest columns, so that few lanes spill into a second column.
            lanes, by_height = self.rows.lanes[which], (column - first_column) % columns
            homes = np.empty(len(which), np.int64)
            homes[np.lexsort((which, lanes, -np.bincount(lanes)[lanes]))] = np.sort(by_height)
            cell_keys.append(by_height)
            row_keys.append(homes)
        order = np.empty_like(which)
        order[np.lexsort(cell_keys)] = which[np.lexsort(row_keys)]
        return order
