"""What an index offers, whichever format it is stored in."""

import abc
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxdata.store.format.back_ends import BACK_ENDS
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.pages import Lists
from jaxdata.store.index.columns import Column, look_up
from jaxdata.store.index.groups import Groups, Links
from jaxdata.store.index.positions import FileTable
from jaxdata.store.io.location import Location

Check = Callable[[], object]
"""Raises a `DataError` that names a damaged file."""


class Index(abc.ABC):
    """Columns by name, with a value for each record. Nothing is read before it is asked for.

    Page p holds the records from `p * page_size` on, and only the last page is short.
    """

    def __init__(self, location: Location, manifest: Manifest, page_size: int) -> None:
        self._location, self._manifest = location, manifest
        self._framing = BACK_ENDS[manifest.store].framing
        self.columns = manifest.columns
        self.record_count, self.page_size = manifest.columns["split"].count, page_size
        self.page_count = -(-self.record_count // page_size)
        self._opened: dict[str, Column] = {}
        self._positions: dict[int, tuple[Column, FileTable]] = {}

    def __getitem__(self, name: str) -> Column:
        if name not in self._opened:
            if (info := self.columns.get(name)) is not None and info.constant:
                self._opened[name] = np.broadcast_to(np.array(info.low, info.dtype), info.count)
            else:
                self._opened.setdefault(name, self._open(name))
        return self._opened[name]

    def lists(self, name: str, records: np.ndarray) -> list[np.ndarray]:
        """Each record's values in a column that has several, such as the bytes of its id."""
        pages, rows = np.divmod(records, self.page_size)
        distinct = np.unique(pages).tolist()
        by_page = dict(zip(distinct, self.page_lists(name, distinct), strict=True))
        found = (by_page[page] for page in pages.tolist())
        return [values[edges[row] : edges[row + 1]] for (values, edges), row in zip(found, rows.tolist(), strict=True)]

    def list_range(self, name: str, first: int, end: int) -> Lists:
        """The same for the records from `first` up to `end`, in one piece."""
        pages = range(first // self.page_size, -(-end // self.page_size))
        starts = [page * self.page_size for page in pages]
        found = zip(starts, self.page_lists(name, pages), strict=True)
        return Lists.joined([each.rows(max(first - start, 0), end - start) for start, each in found])

    def positions(self, group: ColumnGroup) -> tuple[Column, FileTable]:
        """The `POSITION` of each record of a column group, and the files that these refer to."""
        if group.number not in self._positions:
            self._positions.setdefault(group.number, self._open_positions(group))
        return self._positions[group.number]

    def _record_sizes(self, group: ColumnGroup, records: np.ndarray) -> np.ndarray:
        return group.bytes_before(None, self._manifest.fields, lambda name: look_up(self[name], records), len(records))

    @abc.abstractmethod
    def _open(self, name: str) -> Column: ...

    @abc.abstractmethod
    def _open_positions(self, group: ColumnGroup) -> tuple[Column, FileTable]: ...

    @abc.abstractmethod
    def has_pieces(self, group: ColumnGroup) -> bool:
        """Whether any record of a column group is so long that it is stored in several entries."""

    @abc.abstractmethod
    def page_lists(self, name: str, pages: Sequence[int]) -> list[Lists]:
        """Whole pages of `id`, or of a column group's `entry_digest`."""

    @abc.abstractmethod
    def page_counts(self, split: int) -> np.ndarray:
        """The number of records that each page has in the split with this number."""

    @abc.abstractmethod
    def page_bounds(self, name: str, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of a length in each of these pages."""

    @abc.abstractmethod
    def float_type(self, name: str) -> np.dtype:
        """The narrowest type of float that holds every value of a column of floats."""

    @abc.abstractmethod
    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The record whose id has each of these distinct, ascending hashes, or -1."""

    @abc.abstractmethod
    def records_by_id_hash(self) -> Iterator[np.ndarray]:
        """All records in ascending order of their ids' hashes, some at a time."""

    @abc.abstractmethod
    def groups(self, lows: np.ndarray, highs: np.ndarray) -> Groups:
        """The groups whose hashes lie in any of some ascending, separate ranges, which include both their ends."""

    @abc.abstractmethod
    def group_counts(self) -> list[int]:
        """The number of groups in each split."""

    @abc.abstractmethod
    def group_links(self, pages: np.ndarray) -> Links:
        """The links of these distinct, ascending pages."""

    @abc.abstractmethod
    def checks(self, deep: bool) -> list[Check]:
        """Checks that every file of the index has its size, or with `deep` its checksum."""


def narrowest_float(values: np.ndarray) -> np.dtype:
    """The narrowest type of float that holds all these values exactly."""
    with np.errstate(over="ignore"):
        return next((np.dtype(each) for each in ("f2", "f4") if (values.astype(each) == values).all()), np.dtype("f8"))
