"""A column of the index, of which only the pages in use are in memory."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxdata.store.index.memory import Holder, count_loaded

_MISSING = 1 << 60
"""The shift of a page that is not held. It leads far beyond the held values."""
_PAGES_AT_ONCE = 256


class PagedColumn(Holder):
    """Acts as a read-only array with a value for each record. Any thread may use it.

    ```python
    lengths = snapshot.column("text")
    lengths[np.array([7, 90_000])]  # fetches the two pages side by side, unless it holds them
    np.asarray(lengths)  # fetches all pages
    ```

    `load` takes page numbers, and returns the values of each page.
    """

    def __init__(
        self, count: int, page_size: int, dtype: np.typing.DTypeLike, load: Callable[[list[int]], Iterable[np.ndarray]]
    ) -> None:
        self.dtype = np.dtype(dtype)
        self._count, self._page_size, self._load = count, min(page_size, count), load
        self._used = np.zeros(-(-count // page_size), bool)
        self._whole: np.ndarray | None = None
        """All values in their order, once all pages are held. A lookup then needs no arithmetic."""
        self._whole_used = False
        self._hold_only(np.empty(0, np.int64))
        super().__init__()

    def __len__(self) -> int:
        return self._count

    def __array__(self, dtype: np.typing.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if (whole := self._whole) is None:
            whole = self._fetch(np.arange(len(self._used)))[1][: self._count]
        self._whole_used = True
        return np.array(whole, dtype, copy=copy)

    def __getitem__(self, records: Any) -> Any:
        if isinstance(records, slice):
            whole = self._whole
            return self.take(np.arange(*records.indices(self._count))) if whole is None else whole[records]
        if (records := np.asarray(records)).dtype == bool:
            return self.take(np.flatnonzero(records))
        return self.take(records) if records.ndim else self.take(records[None])[0]

    def take(self, records: np.ndarray) -> np.ndarray:
        """The values of these records."""
        if (whole := self._whole) is not None:
            self._whole_used = True
            return whole.take(records)
        records = np.asarray(records, np.int64)
        if records.size and records.view(np.uint64).max() >= self._count:
            if records.min() < -self._count or records.max() >= self._count:
                raise IndexError(f"A record is out of range for {self._count} records.")
            records = records % self._count
        pages = records // self._page_size
        self._used[pages] = True
        shifts, values = self._held
        try:
            return values.take(records + shifts.take(pages))
        except IndexError:
            shifts, values = self._fetch(pages)
            return values.take(records + shifts.take(pages))

    def drop_unused(self) -> None:
        if self._whole is None:
            kept = np.flatnonzero(self._used & (self._held[0] != _MISSING))
        else:
            kept = np.flatnonzero(self._used | self._whole_used)
        if len(kept) < self._slots:
            self._hold_only(kept)
        self._used[:] = self._whole_used = False

    def _hold_only(self, pages: np.ndarray) -> None:
        """Moves these held pages into new memory, in their order. Threads that use the old memory can go on with it.

        A record's value is at its number plus its page's shift.
        """
        shifts, size = np.full(len(self._used), _MISSING), self._page_size
        values = np.empty(0, self.dtype)
        if len(pages):
            old_shifts, old_values = self._held
            values = old_values.reshape(-1, size)[pages + old_shifts[pages] // size].reshape(-1)
            shifts[pages] = (np.arange(len(pages)) - pages) * size
        self._held: tuple[np.ndarray, np.ndarray] = shifts, values
        self._slots = len(pages)
        whole = values[: self._count] if len(pages) == len(shifts) else None
        if whole is not None:
            whole.flags.writeable = False
        self._whole = whole

    def _fetch(self, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns shifts and values that hold these pages."""
        size = self._page_size
        with self.lock:
            shifts, values = self._held
            missing = np.unique(pages[shifts.take(pages) == _MISSING]).tolist()
            if (needed := self._slots + len(missing)) * size > len(values):
                larger = np.empty(min(2 * needed, len(shifts)) * size, self.dtype)
                larger[: self._slots * size] = values[: self._slots * size]
                self._held = shifts, values = shifts.copy(), larger
            for first in range(0, len(missing), _PAGES_AT_ONCE):
                some = missing[first : first + _PAGES_AT_ONCE]
                for page, loaded in zip(some, self._load(some), strict=True):
                    values[self._slots * size :][: len(loaded)] = loaded
                    shifts[page] = (self._slots - page) * size
                    self._slots += 1
            self._used[pages] = True
            if self._whole is None and self._slots == len(shifts):
                self._hold_only(np.arange(len(shifts)))
            held = self._held
        count_loaded(len(missing) * size * self.dtype.itemsize)
        return held


Column = np.ndarray | PagedColumn


def look_up(column: Column, rows: np.ndarray) -> np.ndarray:
    """The integers at these rows, as int64."""
    # `take` is a third faster than indexing on a large column, but would first write a constant one out in full.
    is_constant = isinstance(column, np.ndarray) and not column.strides[0]
    return (column[rows] if is_constant else column.take(rows)).astype(np.int64, copy=False)
