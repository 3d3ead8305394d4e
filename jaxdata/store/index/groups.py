"""Which pages hold each group, so that a group's records find each other without a scan."""

from typing import NamedTuple, Self

import numpy as np

_SPLIT_BITS = 8
PAGE_BITS = 32


class Groups(NamedTuple):
    """A row for each group, split and page, in ascending order of the group's hash and then of the record."""

    hash: np.ndarray
    record: np.ndarray
    """The group's first record in that split and page."""
    split: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        values = rows[:, 1].astype(np.int64)
        return cls(np.ascontiguousarray(rows[:, 0]), values >> _SPLIT_BITS, values.astype(np.uint8))

    def to_rows(self) -> np.ndarray:
        """The rows of the lookup `groups`."""
        return np.column_stack([self.hash, (self.record << _SPLIT_BITS | self.split).astype(np.uint64)])

    def take(self, chosen: np.ndarray) -> "Groups":
        return Groups(*(column[chosen] for column in self))


class Links(NamedTuple):
    """For each group of some pages that other pages hold too: the page before and the page after that hold it.

    The rows are in ascending order of `page`, then of `other`, and then of `group`.
    """

    page: np.ndarray
    group: np.ndarray
    """The hash of the group's name."""
    other: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        page, other = np.divmod(rows[:, 0].astype(np.int64), 1 << PAGE_BITS)
        return cls(page, np.ascontiguousarray(rows[:, 1]), other)

    def to_rows(self) -> np.ndarray:
        """The rows of the lookup `links`."""
        return np.column_stack([(self.page << PAGE_BITS | self.other).astype(np.uint64), self.group])


def groups_among(records: np.ndarray, hashes: np.ndarray, splits: np.ndarray, page_size: int) -> Groups:
    """The groups of some records that all have one. Within a group and a split, the records are in ascending order."""
    groups = Groups(hashes, records, splits)
    groups = groups.take(begins_anew(hashes, splits, records // page_size))  # neighbours first, which saves sorting
    groups = groups.take(np.lexsort((groups.split, groups.hash)))
    groups = groups.take(begins_anew(groups.hash, groups.split, groups.record // page_size))
    return groups.take(np.lexsort((groups.record, groups.hash)))


def links_among(groups: Groups, page_size: int) -> Links:
    """The links between all pages of these groups, in no particular order."""
    hashes, pages = groups.hash, groups.record // page_size
    linked = np.flatnonzero((hashes[1:] == hashes[:-1]) & (pages[1:] != pages[:-1]))
    earlier, later = pages[linked], pages[linked + 1]
    return Links(np.append(earlier, later), np.tile(hashes[linked], 2), np.append(later, earlier))


def begins_anew(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the one before it in any of these columns."""
    anew = np.ones(len(columns[0]), bool)
    anew[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return anew
