"""Lookups: tables of (key, value) pairs of uint64, in which a key is found without reading the table.

A lookup is some files, each sorted by key. A file is its rows in blocks, and then a directory with each block's first
key, last key and checksum. An append adds files, so several files may cover one range of keys.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jaxdata.store.format.index_files import CheckedBytes, IndexFile, checksum, read_checked
from jaxdata.store.format.manifest import LookupFile
from jaxdata.store.format.records import ranges
from jaxdata.store.index.memory import Recent
from jaxdata.store.io.location import Location

BLOCK_ROWS = 512
LAST_KEY = (1 << 64) - 1
_ROW_BYTES = 16
_BLOCK = np.dtype([("first", "<u8"), ("last", "<u8"), ("checksum", "V16")])
_FILES_AT_ONCE, _BLOCKS_AT_ONCE = 64, 8192


def sorted_rows(rows: np.ndarray) -> np.ndarray:
    """Rows of `[count, 2]` in ascending order of their keys, and of their values among equal keys."""
    rows = rows.take(np.argsort(rows[:, 0]), axis=0)
    if (rows[1:, 0] == rows[:-1, 0]).any():
        rows = rows.take(np.lexsort((rows[:, 1], rows[:, 0])), axis=0)
    return rows


def encode_lookup(rows: np.ndarray) -> tuple[LookupFile, bytes]:
    """One file of a lookup, from rows that `sorted_rows` gave."""
    blocks = [rows[first : first + BLOCK_ROWS] for first in range(0, len(rows), BLOCK_ROWS)]
    directory = np.array([(each[0, 0], each[-1, 0], xxhash.xxh3_128_digest(each.data)) for each in blocks], _BLOCK)
    data = b"".join([rows.data, directory.tobytes()])
    file = IndexFile.of(data, "lookup")
    return LookupFile(file, len(rows), rows.item(0, 0), rows.item(-1, 0), checksum(directory.tobytes())), data


class _Search(NamedTuple):
    """The ranges of keys that are looked for in one file, and the blocks that may hold them."""

    lows: np.ndarray
    highs: np.ndarray
    blocks: list[CheckedBytes]


class Lookup:
    """Finds rows by key. That costs a request for each file's directory, and one for each block that may hold a key."""

    def __init__(self, location: Location, files: Sequence[LookupFile]) -> None:
        self._location, self._files = location, files
        self._bounds = np.array([(each.low, each.high) for each in files], np.uint64).reshape(-1, 2)
        self._fetched = Recent(self._read)

    def between(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """The rows whose keys lie in any of some ascending, separate ranges, which include both their ends."""
        found, batch, blocks = [np.empty((0, 2), np.uint64)], list[_Search](), 0
        for search in self._searches(lows, highs):
            batch.append(search)
            if (blocks := blocks + len(search.blocks)) >= _BLOCKS_AT_ONCE:
                found += self._find(batch)
                batch, blocks = [], 0
        return sorted_rows(np.concatenate([*found, *self._find(batch)]))

    def _searches(self, lows: np.ndarray, highs: np.ndarray) -> Iterator[_Search]:
        firsts, ends = np.searchsorted(highs, self._bounds[:, 0]), np.searchsorted(lows, self._bounds[:, 1], "right")
        numbers = np.flatnonzero(firsts < ends).tolist()
        for first in range(0, len(numbers), _FILES_AT_ONCE):
            some = numbers[first : first + _FILES_AT_ONCE]
            directories = self._fetched.get([_directory(self._files[number]) for number in some])
            for number, directory in zip(some, directories, strict=True):
                own = slice(firsts[number], ends[number])
                yield _search(self._files[number], np.frombuffer(directory, _BLOCK), lows[own], highs[own])

    def _find(self, searches: list[_Search]) -> Iterator[np.ndarray]:
        blocks = iter(self._fetched.get([block for search in searches for block in search.blocks]))
        for search in searches:
            rows = np.frombuffer(b"".join([next(blocks) for _ in search.blocks]), "<u8").reshape(-1, 2)
            keys = np.ascontiguousarray(rows[:, 0])
            firsts = np.searchsorted(keys, search.lows)
            yield rows[ranges(firsts, np.searchsorted(keys, search.highs, "right") - firsts)]

    def _read(self, wanted: list[CheckedBytes]) -> tuple[list[bytes], int]:
        return list(map(bytes, read_checked(self._location, wanted))), sum(each.size for each in wanted)


def _directory(file: LookupFile) -> CheckedBytes:
    start = file.rows * _ROW_BYTES
    return CheckedBytes(file.file.key, start, file.file.size - start, file.directory_checksum)


def _search(file: LookupFile, directory: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> _Search:
    firsts = np.searchsorted(directory["last"], lows)
    numbers = np.unique(ranges(firsts, np.searchsorted(directory["first"], highs, "right") - firsts))
    key, checksums, blocks = file.file.key, directory["checksum"][numbers].tolist(), []
    for row, block_checksum in zip((numbers * BLOCK_ROWS).tolist(), checksums, strict=True):
        size = min(BLOCK_ROWS, file.rows - row) * _ROW_BYTES
        blocks.append(CheckedBytes(key, row * _ROW_BYTES, size, block_checksum.hex()))
    return _Search(lows, highs, blocks)
