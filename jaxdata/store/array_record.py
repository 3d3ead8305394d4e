"""Records in ArrayRecord files: one entry per example, and pieces of 16 KiB for one longer than 64 KiB.

The pieces let a crop or a stream row read a little of a long record.
"""

import bisect
import collections
import os
import resource
import threading
import weakref
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from jaxdata.errors import ConfigError
from jaxdata.store.index import Index
from jaxdata.store.location import Location
from jaxdata.store.manifest import PartInfo
from jaxdata.store.records import Request, by_part, cover

WHOLE_BYTES = 64 << 10
PIECE_BYTES = 16 << 10
SUFFIX = ".array_record"
_CALL_BYTES = 16 << 20


def extra_pieces(sizes: np.ndarray) -> np.ndarray:
    """How many entries each record takes beyond its first."""
    return np.where(sizes > WHOLE_BYTES, (sizes - 1) // PIECE_BYTES, 0)


class Writer:
    def __init__(self, path: Path) -> None:
        self._writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")

    def write(self, records: list[bytes]) -> None:
        write = self._writer.write
        for record in records:
            if len(record) <= WHOLE_BYTES:
                write(record)
                continue
            for first in range(0, len(record), PIECE_BYTES):
                write(record[first : first + PIECE_BYTES])

    def close(self) -> None:
        self._writer.close()


_Key = tuple[object, int]
"""Who opened a reader, and for which part."""


class _IdleReaders:
    """Open readers that no thread is using, within a share of the process's limit on open files."""

    def __init__(self) -> None:
        self._readers: collections.OrderedDict[_Key, list[ArrayRecordReader]] = collections.OrderedDict()
        self._count = 0
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def take(self, key: _Key) -> ArrayRecordReader | None:
        with self._lock:
            if (readers := self._readers.get(key)) is None:
                return None
            self._count -= 1
            return readers.pop() if len(readers) > 1 else self._readers.pop(key)[0]

    def put(self, key: _Key, reader: ArrayRecordReader) -> None:
        with self._lock:
            self._readers.setdefault(key, []).append(reader)
            self._count += 1

    def make_room(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        limit = 4096 if limit == resource.RLIM_INFINITY else min(limit // 2, 4096)
        with self._lock:
            while self._count >= limit:
                self._count -= len(self._readers.popitem(last=False)[1])

    def forget(self, owner: object) -> None:
        """Closes an owner's readers. It may run inside a garbage collection, so it never waits."""
        if self._lock.acquire(blocking=False):
            try:
                for key in [key for key in self._readers if key[0] is owner]:
                    self._count -= len(self._readers.pop(key))
            finally:
                self._lock.release()


_IDLE = _IdleReaders()


class ArrayRecords:
    def __init__(self, location: Location, parts: tuple[PartInfo, ...], index: Index) -> None:
        self._owner = object()
        weakref.finalize(self, _IDLE.forget, self._owner)
        if location.folder is None and not location.url.startswith("gs://"):
            raise ConfigError(
                f"{location} has `store: array_record`, which is read from a folder or gs:// only. Mount the "
                "bucket, or convert with `store: tensorstore`: batches and iterator states stay the same."
            )
        self._location, self._parts = location, parts
        self._offsets, self._extra = index["offset"], index["extra_pieces"]
        self._in_pieces, self._offset_items = bool(self._extra[-1]), self._offsets.data
        first_examples = np.cumsum([0, *(part.count for part in parts)])
        self._first_entries = first_examples + self._extra[first_examples].astype(np.int64)
        self._first_entry_list: list[int] = self._first_entries.tolist()

    def request(self, examples: np.ndarray, first: np.ndarray, end: np.ndarray) -> Request:
        whole = (self._offsets[examples + 1] - self._offsets[examples]).astype(np.int64)
        if self._in_pieces:
            piece = np.where(whole > WHOLE_BYTES, PIECE_BYTES, WHOLE_BYTES)
            (skipped, inside), last, some = np.divmod(first, piece), (end - 1) // piece, end > first
            wanted = examples + self._extra[examples].astype(np.int64) + skipped
            entries, where = cover(wanted, np.where(some, last + 1 - skipped, 0))
            sizes = np.full(len(entries), PIECE_BYTES)
            sizes[(where + last - skipped)[some]] = np.minimum(piece, whole - last * piece)[some]
        else:
            (entries, where), inside = cover(examples, np.ones_like(examples)), first
            sizes = np.empty_like(entries)
            sizes[where] = whole
        edges = np.append(0, np.cumsum(sizes))

        def read_into(data: np.ndarray) -> None:
            # A few megabytes at a time, so that the library's copies of them stay in the processor's cache.
            for part, span, local in by_part(entries, self._first_entries, np.diff(edges[:-1] // _CALL_BYTES) > 0):
                low, high = edges.item(span.start), edges.item(span.stop)
                data[low:high] = np.frombuffer(self._read(part, local.tolist(), high - low), np.uint8)

        return Request(edges.item(-1), edges[where] + inside, read_into)

    def read_one(self, example: int) -> bytes:
        first = example + self._extra[example].item() if self._in_pieces else example
        part = bisect.bisect_right(self._first_entry_list, first) - 1
        first -= self._first_entry_list[part]
        size = self._offset_items[example + 1] - self._offset_items[example]
        entries = [first] if size <= WHOLE_BYTES else list(range(first, first + (size - 1) // PIECE_BYTES + 1))
        return self._read(part, entries, size)

    def _key(self, part: int) -> str:
        return f"parts/{self._parts[part].name}{SUFFIX}"

    def _read(self, part: int, entries: list[int], size: int) -> bytes:
        reader = _IDLE.take((self._owner, part)) or self._open(part)
        try:
            data = b"".join(reader.read(entries))
        except RuntimeError:
            with self._location.naming(self._key(part), "read"):
                raise
        _IDLE.put((self._owner, part), reader)
        if len(data) != size:
            raise self._location.damaged(self._key(part), f"expected {size} bytes in some records, found {len(data)}")
        return data

    def _open(self, part: int) -> ArrayRecordReader:
        _IDLE.make_room()
        key, expected = self._key(part), self._first_entry_list[part + 1] - self._first_entry_list[part]
        with self._location.naming(key, "read"):
            if self._location.folder is not None:
                size, stated = (self._location.folder / key).stat().st_size, self._parts[part].files[key].size
                if size != stated:
                    raise self._location.damaged(key, f"expected {stated} bytes, found {size}")
            options = "readahead_buffer_size:0,max_parallelism:0"
            reader = ArrayRecordReader(self._location / key, options, file_reader_buffer_size=0)
        # A missing or cut file opens without complaint and reports no records.
        if not reader.ok() or reader.num_records() != expected:
            raise self._location.damaged(key, f"expected {expected} records, found {reader.num_records()}")
        return reader
