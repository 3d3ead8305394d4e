"""The index of formats 1 and 2, in which each column is one zarr array that is loaded whole.

It answers the same questions as the index of format 3, with pages of the same size, but what it costs grows with the
dataset. A large column is memory-mapped from the cache on disk.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from jaxdata.checksums import digest
from jaxdata.store.format import zarr
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import REFERENCE_ONLY, ColumnInfo, Manifest, as_stored, checksum
from jaxdata.store.format.pages import GROUP_HASH, ID, ID_HASH, Lists, default_page_size
from jaxdata.store.format.records import offsets, ranges
from jaxdata.store.index import cache
from jaxdata.store.index.base import Check, Index, narrowest_float
from jaxdata.store.index.groups import Groups, Links, groups_among, links_among
from jaxdata.store.index.lookup import sorted_rows
from jaxdata.store.index.positions import POSITION, FileTable, ShardRecords
from jaxdata.store.io.location import Location

REFERENCE_GROUPS = "reference.group_hash"
"""The column with the groups of the records that are only references, which are no group's members."""

_CHUNK = 1 << 16
_CHUNKS_PER_FILE = 64
_FILE_VALUES = _CHUNK * _CHUNKS_PER_FILE
_AT_ONCE = 1 << 20


class WholeIndex(Index):
    def __init__(self, location: Location, manifest: Manifest) -> None:
        super().__init__(location, manifest, default_page_size())

    def _column(self, name: str) -> np.ndarray:
        return np.asarray(self[name])

    def _open(self, name: str) -> np.ndarray:
        if name in self.columns:
            info = self.columns[name]
            return cache.kept(f"{info.dtype} {info.checksum}", info.count, info.dtype, lambda: self._stream(name))
        build = {ID_HASH: self._id_hashes, GROUP_HASH: self._group_hashes, REFERENCE_GROUPS: self._reference_groups}
        return cache.kept(f"{name} of {self._identity}", self.record_count, np.uint64, build[name])

    @functools.cached_property
    def _identity(self) -> str:
        """Names what is worked out from this index in the cache."""
        shards = [list(shard.files) for shard in self._manifest.shards]
        return digest(
            [self._manifest.model_dump(mode="json", include={"store", "fields", "column_groups", "columns"}), shards]
        )

    def _stream(self, name: str) -> Iterator[np.ndarray]:
        """A stored column, a file at a time. Its checksum is checked at the end."""
        info, hasher = self.columns[name], xxhash.xxh3_128()
        for first in range(0, info.count, _FILE_VALUES):
            rows = slice(first, first + _FILE_VALUES)
            values = zarr.read(self._location, column_folder(name, info), _metadata(info), rows)
            hasher.update(values.data)
            yield values
        if hasher.hexdigest() != info.checksum:
            detail = f"expected checksum {info.checksum}, found {hasher.hexdigest()}"
            raise self._location.damaged(column_folder(name, info), detail)

    def _id_hashes(self) -> Iterator[np.ndarray]:
        hashes = np.empty(self.record_count, np.uint64)
        hashes[self["id.hash_order"]] = self["id.sorted_hash"]
        yield hashes

    def _group_hashes(self) -> Iterator[np.ndarray]:
        # The records without a group have the number after the last group's.
        by_number = np.append(self._column("group.hash"), np.uint64(0)) if "group" in self.columns else None
        for first in range(0, self.record_count, _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            hashes = self[REFERENCE_GROUPS][some].astype(np.uint64)
            yield hashes if by_number is None else hashes | by_number[self["group"][some]]

    def _reference_groups(self) -> Iterator[np.ndarray]:
        """Format 1 has them in the shards' tables alone."""
        from jaxdata.fields.ragged import hash_texts
        from jaxdata.store.format.shard_table import read_table

        for shard in self._manifest.shards:
            if self.record_count == self._manifest.count:
                yield np.zeros(shard.count, np.uint64)
            else:
                table = read_table(self._location, shard)
                yield hash_texts(table["group"]) * table["split"].is_null().to_numpy()

    def _open_positions(self, group: ColumnGroup) -> tuple[np.ndarray, FileTable]:
        shards = [ShardRecords.whole(shard, group.number, self._framing) for shard in self._manifest.shards]
        files = FileTable(
            self._framing, sum(len(each.file_sizes) for each in shards), sum(each.size for each in shards)
        )
        for shard in shards:
            files.first_file(shard)

        def pieces() -> Iterator[np.ndarray]:
            firsts = offsets(np.array([shard.rows for shard in shards]))
            for some in np.split(np.arange(len(shards)), np.flatnonzero(np.diff(firsts[:-1] // _AT_ONCE)) + 1):
                first, end = firsts[some[0]], firsts[some[-1] + 1]
                digests, edges = self._entry_digests(group, first, end)
                sizes = self._record_sizes(group, np.arange(first, end))
                yield files.positions(shards[some[0] : some[-1] + 1], sizes, digests[edges[:-1]])

        return cache.kept(f"positions {group.number} of {self._identity}", self.record_count, POSITION, pieces), files

    def _entry_digests(self, group: ColumnGroup, first: int, end: int) -> Lists:
        """Format 1 has a digest for each record alone. It stands at the record's first piece, and the others have 0."""
        extra = self[group.column("extra_pieces")][first : end + 1].astype(np.int64)
        edges = first + np.arange(len(extra)) + extra
        if group.column("entry_digest") in self.columns:
            digests = self[group.column("entry_digest")][edges[0] : edges[-1]].astype(np.uint64, copy=False)
        else:
            digests = np.zeros(edges[-1] - edges[0], np.uint64)
            digests[edges[:-1] - edges[0]] = self["digest"][first:end]
        return Lists(digests, edges - edges[0])

    def has_pieces(self, group: ColumnGroup) -> bool:
        return self.columns[group.column("extra_pieces")].high > 0

    def page_lists(self, name: str, pages: Sequence[int]) -> list[Lists]:
        spans = [(page * self.page_size, (page + 1) * self.page_size) for page in pages]
        if name == ID:
            return [Lists(self._column("id.bytes"), self["id.offset"][first : end + 1]) for first, end in spans]
        group = next(each for each in self._manifest.column_groups if each.column("entry_digest") == name)
        return [self._entry_digests(group, *span) for span in spans]

    def page_counts(self, split: int) -> np.ndarray:
        return np.add.reduceat(self._column("split") == split, self._page_starts, dtype=np.int64)

    def page_bounds(self, name: str, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least, greatest = (each.reduceat(self._column(name), self._page_starts) for each in (np.minimum, np.maximum))
        return least[pages].astype(np.int64), greatest[pages].astype(np.int64)

    @property
    def _page_starts(self) -> np.ndarray:
        return np.arange(self.page_count) * self.page_size

    def float_type(self, name: str) -> np.dtype:
        return np.result_type(*(narrowest_float(self[name][first:][:_AT_ONCE]) for first in self._chunks))

    @property
    def _chunks(self) -> range:
        return range(0, self.record_count, _AT_ONCE)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        known = self._column("id.sorted_hash")
        at = np.minimum(np.searchsorted(known, hashes.astype(known.dtype)), len(known) - 1)
        return np.where(known[at] == hashes, self["id.hash_order"][at].astype(np.int64), -1)

    def records_by_id_hash(self) -> Iterator[np.ndarray]:
        return (self["id.hash_order"][first:][:_AT_ONCE].astype(np.int64) for first in self._chunks)

    def groups(self, lows: np.ndarray, highs: np.ndarray) -> Groups:
        firsts = np.searchsorted(self._groups.hash, lows)
        return self._groups.take(ranges(firsts, np.searchsorted(self._groups.hash, highs, "right") - firsts))

    @functools.cached_property
    def _groups(self) -> Groups:
        members = self._column("group.members").astype(np.int64) if "group" in self.columns else np.empty(0, np.int64)
        return groups_among(members, self[GROUP_HASH][members], self["split"][members], self.page_size)

    def group_counts(self) -> list[int]:
        splits = self._column("group.split") if "group" in self.columns else np.empty(0, np.uint8)
        return np.bincount(splits, minlength=REFERENCE_ONLY)[: len(self._manifest.splits)].tolist()

    def group_links(self, pages: np.ndarray) -> Links:
        firsts = np.searchsorted(self._links.page, pages)
        rows = ranges(firsts, np.searchsorted(self._links.page, pages, "right") - firsts)
        return Links(*(column[rows] for column in self._links))

    @functools.cached_property
    def _links(self) -> Links:
        return Links.from_rows(sorted_rows(links_among(self._groups, self.page_size).to_rows()))

    def checks(self, deep: bool) -> list[Check]:
        def check(name: str) -> None:
            info = self.columns[name]
            folder, metadata = column_folder(name, info), _metadata(info)
            zarr.check_metadata(self._location, folder, metadata)
            if deep:
                collections.deque(self._stream(name), maxlen=0)
            else:
                zarr.read(self._location, folder, metadata, np.arange(0, info.count, _FILE_VALUES))

        stored = {column_folder(name, info): name for name, info in self.columns.items() if not info.constant}
        return [functools.partial(check, name) for name in stored.values()]


def column_folder(name: str, info: ColumnInfo) -> str:
    return f"index/{info.stored_as or name}-{info.dtype}-{str(info.checksum)[:16]}"


def column_keys(manifest: Manifest) -> set[str]:
    """The files of all columns. A constant column has none."""
    return {
        f"{column_folder(name, info)}/{file}"
        for name, info in manifest.columns.items()
        for file in ("zarr.json", *(f"c/{number}" for number in range(-(-info.count // _FILE_VALUES))))
        if not info.constant
    }


def write_column(location: Location, name: str, values: np.ndarray) -> ColumnInfo:
    """Stores one more column, which an ancestor of format 1 needs once its shards are gone."""
    values, info = as_stored(values)
    info = info.model_copy(update={"checksum": checksum(values)})
    if not info.constant:
        zarr.write(location, column_folder(name, info), _metadata(info), values)
    return info


def _metadata(info: ColumnInfo) -> dict[str, Any]:
    return zarr.metadata([info.count], info.dtype, _CHUNK, _CHUNKS_PER_FILE, compress=True)
