"""The table of a column group's entries, which is worked out from the index: where each lies, and its digest."""

from collections.abc import Iterator

import numpy as np

from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.framing import Framing, entry_sizes, extra_pieces
from jaxdata.store.format.manifest import digest
from jaxdata.store.format.records import offsets
from jaxdata.store.index.columns import Index

ENTRY = np.dtype([("first_file", np.uint32), ("size", np.uint32), ("place", np.int64), ("digest", np.uint64)])
"""`first_file` is the number of its shard's first file, among all of the group's."""

_RECORDS_AT_ONCE = 1 << 20


def entry_table(
    index: Index, group: ColumnGroup, framing: Framing, shard_counts: list[int], first_files: np.ndarray
) -> np.ndarray:
    """A row per entry, in stored order."""
    first_records = offsets(np.array(shard_counts))

    def pieces() -> Iterator[np.ndarray]:
        breaks = np.flatnonzero(np.diff(first_records[:-1] // _RECORDS_AT_ONCE)) + 1
        for shards in np.split(np.arange(len(shard_counts)), breaks):
            first, end = first_records[shards[0]], first_records[shards[-1] + 1]
            record_sizes = np.diff(index.take(group.column("offset"), slice(first, end + 1)).astype(np.int64))
            first_entries = offsets(extra_pieces(record_sizes) + 1)[first_records[shards] - first]
            sizes = entry_sizes(record_sizes)
            per_part = np.diff(first_entries, append=len(sizes))
            edges = offsets(framing.header_bytes(sizes) + sizes)

            table = np.empty(len(sizes), ENTRY)
            table["first_file"] = np.repeat(first_files[shards], per_part)
            table["size"] = sizes
            table["place"] = framing.first_place + edges[1:] - sizes - np.repeat(edges[first_entries], per_part)
            table["digest"] = entry_digests(index, group, first, end)
            yield table

    inputs = [index.columns[name].checksum for name in (group.column("offset"), _digest_column(index, group))]
    key = digest(["entries", inputs, shard_counts, first_files.tolist(), framing.run])
    count = first_records[-1] + index.columns[group.column("extra_pieces")].high
    return index.derived(key, count, ENTRY, pieces)


def entry_digests(index: Index, group: ColumnGroup, first: int, end: int) -> np.ndarray:
    """The digests of the entries of the records from `first` to `end`.

    Format 1 has a digest per record alone. It stands at the record's first piece, and the other pieces have 0.
    """
    extra = index.take(group.column("extra_pieces"), slice(first, end + 1)).astype(np.int64)
    first_entries = np.arange(first, end + 1) + extra
    if (name := _digest_column(index, group)) != "digest":
        return index.take(name, slice(first_entries[0], first_entries[-1]))
    digests = np.zeros(first_entries[-1] - first_entries[0], np.uint64)
    digests[first_entries[:-1] - first_entries[0]] = index.take(name, slice(first, end))
    return digests


def _digest_column(index: Index, group: ColumnGroup) -> str:
    return group.column("entry_digest") if group.column("entry_digest") in index.columns else "digest"
