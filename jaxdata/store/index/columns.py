"""The index: columns of integers and floats with which everything is planned."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from jaxdata.fields.ragged import hash_text as hash_text
from jaxdata.store.format import zarr
from jaxdata.store.format.manifest import ColumnInfo, checksum
from jaxdata.store.index import cache
from jaxdata.store.io.location import Location

_CHUNK = 1 << 16
_CHUNKS_PER_SHARD = 64
_SHARD = _CHUNK * _CHUNKS_PER_SHARD


def look_up(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Integers at these rows, as int64."""
    # `take` is a third faster than indexing on a large column, but would first write a constant one out in full.
    return (column.take(rows) if column.strides[0] else column[rows]).astype(np.int64, copy=False)


def column_folder(name: str, info: ColumnInfo) -> str:
    return f"index/{info.stored_as or name}-{info.dtype}-{info.checksum[:16]}"


def column_keys(name: str, info: ColumnInfo) -> list[str]:
    """The files of a column."""
    folder, shards = column_folder(name, info), -(-info.count // _SHARD)
    return [] if info.constant else [f"{folder}/zarr.json", *(f"{folder}/c/{shard}" for shard in range(shards))]


def _metadata(info: ColumnInfo) -> dict[str, Any]:
    return zarr.metadata([info.count], info.dtype, _CHUNK, _CHUNKS_PER_SHARD, compress=True)


def as_stored(values: np.ndarray) -> tuple[np.ndarray, ColumnInfo]:
    """A column's values with integers in the narrowest type that holds them, and its description."""
    values = values.view(np.uint8) if values.dtype == bool else values
    low, high = (values.min().item(), values.max().item()) if len(values) else (0, 0)
    if values.dtype.kind in "iu":
        values = values.astype(np.int64 if low < 0 else np.min_scalar_type(high), copy=False)
    values = np.ascontiguousarray(values)
    return values, ColumnInfo(dtype=values.dtype.name, count=len(values), checksum=checksum(values), low=low, high=high)


def store_column(location: Location, name: str, values: np.ndarray, info: ColumnInfo) -> None:
    """Takes what `as_stored` gives."""
    if not info.constant:
        zarr.write(location, column_folder(name, info), _metadata(info), values)


def check_column(location: Location, name: str, info: ColumnInfo, deep: bool) -> None:
    """Raises unless each of the column's files can be read, or with `deep` unless its checksum matches."""
    if info.constant:
        return
    zarr.check_metadata(location, column_folder(name, info), _metadata(info))
    if deep:
        collections.deque(Index(location, {name: info}).stream(name), maxlen=0)
    else:
        zarr.read(location, column_folder(name, info), _metadata(info), np.arange(0, info.count, _SHARD))


def write_column(location: Location, name: str, values: np.ndarray) -> ColumnInfo:
    values, info = as_stored(values)
    store_column(location, name, values, info)
    return info


class Index:
    """Columns by name. Each is loaded and verified on first use; a large one is memory-mapped from the cache.

    With `keep=False`, for a single pass over a dataset, each use loads the column anew and nothing is cached.
    """

    def __init__(self, location: Location, columns: dict[str, ColumnInfo], keep: bool = True) -> None:
        self._location, self._keep = location, keep
        self.columns = columns
        self._loaded: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._loaded:
            return self._loaded[name]
        info = self.columns[name]
        if info.constant:
            column = np.broadcast_to(np.array(info.low, info.dtype), info.count)
        else:
            column = self.derived(info.checksum, info.count, info.dtype, lambda: self.stream(name))
        if self._keep:
            self._loaded[name] = column
        return column

    def derived(
        self, key: str, count: int, dtype: np.typing.DTypeLike, build: Callable[[], Iterable[np.ndarray]]
    ) -> np.ndarray:
        """An array that follows from some columns, kept as they are. `key` names its contents."""
        return cache.kept(key, count, dtype, build) if self._keep else np.concatenate(list(build()), dtype=dtype)

    def take(self, name: str, rows: slice | np.ndarray) -> np.ndarray:
        """Some values, without fetching the whole of a large column for them."""
        if name in self._loaded or not self._is_large(name):
            return self[name][rows]
        if isinstance(rows, np.ndarray) and not len(rows):
            return np.empty(0, self.columns[name].dtype)
        return self._read(name, rows)

    def stream(self, name: str) -> Iterator[np.ndarray]:
        """A stored column shard by shard, straight from the dataset. Its checksum is checked at the end."""
        info, hasher = self.columns[name], xxhash.xxh3_128()
        for first in range(0, info.count, _SHARD):
            shard = self._read(name, slice(first, min(first + _SHARD, info.count)))
            hasher.update(shard.data)
            yield shard
        if hasher.hexdigest() != info.checksum:
            detail = f"expected checksum {info.checksum}, found {hasher.hexdigest()}"
            raise self._location.damaged(column_folder(name, info), detail)

    def _is_large(self, name: str) -> bool:
        info = self.columns[name]
        return not info.constant and info.count * np.dtype(info.dtype).itemsize >= cache.LARGE_BYTES

    def _read(self, name: str, rows: slice | np.ndarray) -> np.ndarray:
        info = self.columns[name]
        return zarr.read(self._location, column_folder(name, info), _metadata(info), rows)
