"""Records in TensorStore: a part's records lie end to end in one zarr3 array of 16 KiB rows.

All rows wanted from a part go in one request to TensorStore, which coalesces neighbours.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from jaxdata.store import zarr
from jaxdata.store.index import Index
from jaxdata.store.location import Location, check_process
from jaxdata.store.manifest import PartInfo
from jaxdata.store.records import Request, by_part, cover

ROW_BYTES = 16 << 10
SUFFIX = ".zarr"
_ROWS_PER_SHARD = 4096
_OPEN_PARTS = 4096


def _rows(size: int) -> int:
    return -(-size // ROW_BYTES)


def _metadata(size: int) -> dict[str, Any]:
    return zarr.metadata([_rows(size), ROW_BYTES], "uint8", 1, _ROWS_PER_SHARD, compress=False)


class Writer:
    """Spools the records to a file, since an array's shape must be known before it is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spool = path.with_suffix(".spool")
        self._spool.touch()

    def write(self, records: list[bytes]) -> None:
        with self._spool.open("ab", 1 << 18) as file:
            file.writelines(records)

    def close(self) -> None:
        size = self._spool.stat().st_size
        array = zarr.create(Location(self._path.parent), self._path.name, _metadata(size), durable=False)
        with self._spool.open("rb") as file:
            for first in range(0, _rows(size), _ROWS_PER_SHARD):
                shard = np.zeros((min(_ROWS_PER_SHARD, _rows(size) - first), ROW_BYTES), np.uint8)
                file.readinto(shard.data)
                array[first : first + len(shard)].write(shard).result()
        self._spool.unlink()


def _key(part: PartInfo) -> str:
    return f"parts/{part.name}{SUFFIX}"


class TensorStoreRecords:
    def __init__(self, location: Location, parts: tuple[PartInfo, ...], index: Index) -> None:
        self._location, self._parts = location, parts
        self._offsets = index["offset"]
        self._first_examples = np.cumsum([0, *(part.count for part in parts)])
        self._first_rows = np.cumsum([0, *(_rows(part.size) for part in parts)])
        # From a record's offset in the index to its place in the rows of all parts.
        self._shifts = self._first_rows * ROW_BYTES - np.cumsum([0, *(part.size for part in parts)])

        @functools.lru_cache(_OPEN_PARTS)
        def open_part(part: int) -> ts.TensorStore:
            return zarr.open(location, _key(parts[part]), _metadata(parts[part].size), cached=True)

        self._open = open_part

    def request(self, examples: np.ndarray, first: np.ndarray, end: np.ndarray) -> Request:
        parts = np.searchsorted(self._first_examples, examples, side="right") - 1
        begin = self._offsets[examples].astype(np.int64) + self._shifts[parts] + first
        counts = np.where(end > first, (begin + end - first - 1) // ROW_BYTES + 1 - begin // ROW_BYTES, 0)
        rows, where = cover(begin // ROW_BYTES, counts)
        return Request(
            len(rows) * ROW_BYTES, where * ROW_BYTES + begin % ROW_BYTES, functools.partial(self._read, rows)
        )

    def read_one(self, example: int) -> np.ndarray:
        size = self._offsets.item(example + 1) - self._offsets.item(example)
        request = self.request(np.array([example]), np.array([0]), np.array([size]))
        return request.read()[request.starts[0] :][:size]

    def _read(self, rows: np.ndarray, data: np.ndarray) -> None:
        check_process()
        target = data.reshape(-1, ROW_BYTES)
        copies = [
            (part, ts.array(target[span], copy=False, write=True).write(self._open(part)[local]))
            for part, span, local in by_part(rows, self._first_rows)
        ]
        # All must have ended before an error lets go of the memory that they write to.
        for part, error in [(part, copy.exception()) for part, copy in copies]:
            if error is not None:
                self._open.cache_clear()  # an open array remembers that a shard was missing, even once it is back
                with self._location.naming(_key(self._parts[part]), "read"):
                    raise error
