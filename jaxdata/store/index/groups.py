"""Which pages hold each group, so that a group's records find each other without a scan."""

from typing import NamedTuple

import numpy as np


class Groups(NamedTuple):
    """A row for each group, split and page, in ascending order of the group's hash."""

    hash: np.ndarray
    record: np.ndarray
    """The group's first record in that split and page."""
    split: np.ndarray


class Links(NamedTuple):
    """For each group of some pages that other pages hold too: the page before and the page after that hold it."""

    page: np.ndarray
    group: np.ndarray
    """The hash of the group's name."""
    other: np.ndarray


def groups_among(hashes: np.ndarray, splits: np.ndarray, first_record: int, page_size: int) -> Groups:
    """The groups of consecutive records. A hash of 0 stands for a record that is no group's member."""
    records = np.flatnonzero(hashes)
    records = records[np.lexsort((splits[records], hashes[records]))]
    hashes, splits, records = hashes[records], splits[records], records + first_record
    first = begins_anew(hashes, splits, records // page_size)
    return Groups(hashes[first], records[first], splits[first])


def links_among(groups: Groups, page_size: int) -> Links:
    """The links between all pages of these groups, in ascending order of `page`."""
    pages = groups.record // page_size
    order = np.lexsort((pages, groups.hash))
    hashes, pages = groups.hash[order], pages[order]
    linked = np.flatnonzero((hashes[1:] == hashes[:-1]) & (pages[1:] != pages[:-1]))
    earlier, later = pages[linked], pages[linked + 1]
    links = Links(np.append(earlier, later), np.tile(hashes[linked], 2), np.append(later, earlier))
    order = np.lexsort((links.other, links.group, links.page))
    return Links(*(column[order] for column in links))


def begins_anew(*columns: np.ndarray) -> np.ndarray:
    """Whether each row differs from the one before it in any of these columns."""
    anew = np.ones(len(columns[0]), bool)
    anew[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return anew
