"""Where each record of a column group lies, which is worked out from the lengths in the index."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.store.format.framing import Framing, first_entry_sizes
from jaxdata.store.format.manifest import ShardInfo
from jaxdata.store.format.records import offsets

POSITION = np.dtype([("first_file", np.int64), ("place", np.int64), ("size", np.int64), ("digest", np.uint64)])
"""`first_file` is the number of the shard's first file in a `FileTable`. `place` and `digest` are those of the record's
first entry, and `size` is that of the whole record."""


class ShardRecords(NamedTuple):
    """Some consecutive records of one shard, in one column group."""

    name: str
    """The name of the shard's record files. `size` is the bytes of all its records."""
    size: int
    file_sizes: Sequence[int]
    rows: int
    place: int
    """The place at which the header of the first of these records begins."""

    @classmethod
    def whole(cls, shard: ShardInfo, group: int, framing: Framing) -> "ShardRecords":
        file_sizes = [shard.files[key].size for key in framing.keys(*shard.records[group])]
        return cls(*shard.records[group], file_sizes, shard.count, framing.first_place)


class FileTable:
    """Numbers the record files of a column group, in the order in which the index comes across them."""

    def __init__(self, framing: Framing, count: int, total_bytes: int) -> None:
        self.framing, self.total_bytes = framing, total_bytes
        self.keys: list[str] = []
        self.sizes = np.zeros(count, np.int64)
        self._first_files: dict[str, int] = {}
        self._lock = threading.Lock()

    def first_file(self, shard: ShardRecords) -> int:
        if shard.name not in self._first_files:
            with self._lock:
                if shard.name not in self._first_files:
                    first = len(self.keys)
                    self.sizes[first : first + len(shard.file_sizes)] = shard.file_sizes
                    self.keys += self.framing.keys(shard.name, shard.size)
                    self._first_files[shard.name] = first
        return self._first_files[shard.name]

    def positions(self, shards: Sequence[ShardRecords], sizes: np.ndarray, digests: np.ndarray) -> np.ndarray:
        """The `POSITION` of each record of these shards, given its size and the digest of its first entry."""
        counts = np.array([shard.rows for shard in shards])
        edges = offsets(self.framing.stored_sizes(sizes))
        shifts = np.array([shard.place for shard in shards]) - edges[offsets(counts)[:-1]]
        table = np.empty(len(sizes), POSITION)
        table["first_file"] = np.repeat([self.first_file(shard) for shard in shards], counts)
        table["place"] = edges[:-1] + np.repeat(shifts, counts) + self.framing.header_bytes(first_entry_sizes(sizes))
        table["size"], table["digest"] = sizes, digests
        return table
