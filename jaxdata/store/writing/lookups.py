"""The last step of building an index: sorting the ids and the groups of all records, in bounded memory.

Each volume's task *spills* its rows, sorted, into a scratch file. Fences cut the keys into ranges, and a *bucket* is
the rows of some neighbouring ranges in all spills. Each bucket is a task that sorts its rows, checks them, and writes
one file of a lookup.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.store.format.index_files import checksum
from jaxdata.store.format.manifest import REFERENCE_ONLY, LookupFile
from jaxdata.store.index.groups import PAGE_BITS, Groups, begins_anew, links_among
from jaxdata.store.index.lookup import LAST_KEY, encode_lookup, sorted_rows
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.shard import SCRATCH
from jaxdata.store.writing.sharing import store_index_file

BUCKET_ROWS = 1 << 21
_ROW_BYTES = 16


class Spill(NamedTuple):
    """Sorted rows of `[count, 2]`, and the row at which each range of keys begins."""

    rows: str | np.ndarray
    """The key of their file, or the rows themselves where a single volume is written."""
    edges: np.ndarray
    total: int
    """The sum of its numbers, by which a change to its file is noticed."""


class Spiller(NamedTuple):
    """Spills rows. All tasks of one index cut their keys at the same fences."""

    location: Location | None
    """None keeps the rows in memory."""
    new_records: int
    page_count: int
    page_size: int

    def by_hash(self, rows: np.ndarray) -> Spill:
        count = -(-self.new_records // BUCKET_ROWS)
        return self._spill(rows, np.arange(count, dtype=np.uint64) * np.uint64(LAST_KEY // count))

    def by_page(self, rows: np.ndarray) -> Spill:
        """Spills links, of which a page has two for each record at most."""
        pages = np.arange(0, self.page_count, -(-BUCKET_ROWS // (2 * self.page_size)), dtype=np.uint64)
        return self._spill(rows, pages << np.uint64(PAGE_BITS))

    def _spill(self, rows: np.ndarray, fences: np.ndarray) -> Spill:
        rows = rows.take(np.argsort(rows[:, 0]), axis=0)
        edges = np.append(np.searchsorted(rows[:, 0], fences), len(rows)).astype(np.uint32)
        if self.location is None or not len(rows):
            return Spill(rows, edges, int(rows.sum()))
        key = f"{SCRATCH}/tmp-{checksum(rows)}.rows"
        self.location.write(key, rows.tobytes())
        return Spill(key, edges, int(rows.sum()))


class SortTask(NamedTuple):
    """One bucket."""

    location: Location
    pieces: list[np.ndarray | tuple[str, int, int]]
    """Rows, or the bytes of a spill's file that hold them."""
    parent: Snapshot | None
    """The dataset that is appended to, or derived from."""
    appends: bool
    spiller: Spiller

    def rows(self) -> np.ndarray:
        stored = self.location.read_ranges([each for each in self.pieces if isinstance(each, tuple)])
        given = [each for each in self.pieces if not isinstance(each, tuple)]
        return sorted_rows(np.concatenate([*given, *(np.frombuffer(each, "<u8").reshape(-1, 2) for each in stored)]))

    def store(self, rows: np.ndarray) -> list[LookupFile]:
        if not len(rows):
            return []
        file, data = encode_lookup(rows)
        store_index_file(self.location, data, "lookup", self.parent)
        return [file]


def pieces_of_buckets(spills: Sequence[Spill]) -> Iterator[list[np.ndarray | tuple[str, int, int]]]:
    """Neighbouring ranges share a bucket for as long as they have no more than `BUCKET_ROWS` together."""
    before = sum((each.edges for each in spills), np.zeros(1, np.int64))
    first = 0
    while first < len(before) - 1:
        end = max(int(np.searchsorted(before, before[first] + BUCKET_ROWS, "right")) - 1, first + 1)
        spans = [(each.rows, each.edges.item(first), each.edges.item(end)) for each in spills]
        if pieces := [
            (rows, a * _ROW_BYTES, b * _ROW_BYTES) if isinstance(rows, str) else rows[a:b]
            for rows, a, b in spans
            if a < b
        ]:
            yield pieces
        first = end


class SortResult(NamedTuple):
    """The result of one bucket."""

    files: list[LookupFile]
    clash: tuple[int, int] | None = None
    """Two records with one id, or of one group in two splits."""
    group_counts: np.ndarray | None = None
    """The number of new groups in each split."""
    links: Spill | None = None


Sort = Callable[[SortTask, np.ndarray], SortResult]


def sort_bucket(task: tuple[Sort, SortTask]) -> tuple[SortResult, int]:
    """Hands a bucket's sorted rows to one of the functions below. Also returns the sum of the numbers that it read."""
    sort, bucket = task
    rows = bucket.rows()
    return sort(bucket, rows), int(rows.sum())


def sort_ids(bucket: SortTask, rows: np.ndarray) -> SortResult:
    """Writes one file of the lookup of ids, unless an id is repeated here or in the dataset that is appended to."""
    if len(repeated := np.flatnonzero(rows[1:, 0] == rows[:-1, 0])):
        return SortResult([], (rows.item(repeated[0], 1), rows.item(repeated[0] + 1, 1)))
    if bucket.appends and bucket.parent is not None:
        earlier = bucket.parent.index.find(np.ascontiguousarray(rows[:, 0]))
        if len(repeated := np.flatnonzero(earlier >= 0)):
            return SortResult([], (earlier.item(repeated[0]), rows.item(repeated[0], 1)))
    return SortResult(bucket.store(rows))


def sort_groups(bucket: SortTask, rows: np.ndarray) -> SortResult:
    """Writes one file of the lookup of groups, counts the new groups, and spills the links between their pages."""
    page_size, first_new = bucket.spiller.page_size, 0
    if bucket.appends and bucket.parent is not None:
        first_new = bucket.parent.record_count
        rows = sorted_rows(np.concatenate([bucket.parent.find_groups(rows[:, 0]).to_rows(), rows]))
    groups = Groups.from_rows(rows)
    crossing = np.flatnonzero(~begins_anew(groups.hash) & begins_anew(groups.split))
    clash = (groups.record.item(crossing[0] - 1), groups.record.item(crossing[0])) if len(crossing) else None

    # The links among a group's old pages are stored already, so only its last old page is linked to the new ones.
    is_last_old = np.append(begins_anew(groups.hash)[1:] | (groups.record[1:] >= first_new), True)
    links = links_among(groups.take((groups.record >= first_new) | is_last_old), page_size)

    # Old rows come first within a group and a split, so a new row that begins anew is not stored yet.
    order = np.lexsort((groups.split, groups.hash)) if len(crossing) else np.arange(len(rows))
    groups = groups.take(order)
    is_new = groups.record >= first_new
    counts = np.bincount(groups.split[is_new & begins_anew(groups.hash, groups.split)], minlength=REFERENCE_ONLY)
    stored = order[is_new & begins_anew(groups.hash, groups.split, groups.record // page_size)]
    return SortResult(bucket.store(rows[np.sort(stored)]), clash, counts, bucket.spiller.by_page(links.to_rows()))


def sort_links(bucket: SortTask, rows: np.ndarray) -> SortResult:
    return SortResult(bucket.store(rows))
