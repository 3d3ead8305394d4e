"""Sharded zarr3 arrays in which every chunk is checksummed and a missing one is an error.

They hold the records of the back end `tensorstore`, and the index of formats 1 and 2. In this file, a *shard* is zarr's
word for a file of chunks.

TensorStore encodes and decodes them in memory, and `Location` moves the bytes. So a URL is reached in one way only,
with one set of credentials, retries and errors.
"""

import functools
import os
from typing import Any

import numpy as np
import tensorstore as ts

from jaxdata.errors import Error
from jaxdata.store.io.location import Location

_INDEX_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8")])
"""A shard ends with one for each of its chunks, and their checksum."""
_CHECKSUM_BYTES = 4


def metadata(shape: list[int], dtype: str, chunk: int, per_shard: int, compress: bool) -> dict[str, Any]:
    """An array cut along its first axis into chunks of `chunk` rows, `per_shard` of them to a file."""
    chunk = max(1, min(chunk, shape[0]))
    shard = chunk * max(1, min(per_shard, -(-shape[0] // chunk)))
    codecs: list[dict[str, Any]] = [{"name": "bytes", "configuration": {"endian": "little"}}]
    if compress:
        codecs.append({"name": "zstd", "configuration": {"level": 1}})
    sharding = {"chunk_shape": [chunk, *shape[1:]], "codecs": [*codecs, {"name": "crc32c"}]}
    return {
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [shard, *shape[1:]]}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def write(location: Location, folder: str, layout: dict[str, Any], values: np.ndarray) -> None:
    """Stores a whole array, a shard at a time."""
    array, per_shard = _in_memory(layout), _shard_rows(layout)
    for first in range(0, len(values), per_shard):
        array[first : min(first + per_shard, len(values))].write(values[first : first + per_shard]).result()
        key = _key(layout, first // per_shard)
        location.write(f"{folder}/{key}", array.kvstore.read(key).result().value)
        array.kvstore.write(key, None).result()
    location.write(f"{folder}/zarr.json", array.kvstore.read("zarr.json").result().value)


def read(location: Location, folder: str, layout: dict[str, Any], rows: slice | np.ndarray) -> np.ndarray:
    """A slice fetches the shards that it touches, and an array of row numbers only their chunks."""
    if isinstance(rows, slice):
        first, end, _ = rows.indices(layout["shape"][0])
        shards = range(first // _shard_rows(layout), -(-end // _shard_rows(layout)))
        rows, pieces = slice(first, end), {shard: _read_shard(location, folder, layout, shard) for shard in shards}
    else:
        pieces, layout = _read_chunks(location, folder, layout, rows), _unsharded(layout)
    array = _in_memory(layout)
    for number, piece in pieces.items():
        array.kvstore.write(_key(layout, number), piece).result()
    with location.naming(folder, "read"):
        return array[rows].read().result()


def check_metadata(location: Location, folder: str, layout: dict[str, Any]) -> None:
    """Raises unless zarr.json describes this array. Only other programs read it: jaxdata goes by the manifest."""
    key = f"{folder}/zarr.json"
    stored = location.read(key)
    if stored is None:
        raise location.damaged(key, "it is missing")
    files = _in_memory(layout).kvstore
    files.write("zarr.json", stored).result()
    with location.naming(key, "read"):
        ts.open({"driver": "zarr3", "metadata": layout}, kvstore=files, open=True, context=_context()).result()


def _in_memory(layout: dict[str, Any]) -> Any:
    """A new, empty array."""
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "memory"},
        "metadata": layout,
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
        "context": {"memory_key_value_store": {}},
    }
    return ts.open(spec, create=True, context=_context()).result()


def _shard_rows(layout: dict[str, Any]) -> int:
    return layout["chunk_grid"]["configuration"]["chunk_shape"][0]


def _key(layout: dict[str, Any], number: int) -> str:
    return f"c/{number}" + "/0" * (len(layout["shape"]) - 1)


def _unsharded(layout: dict[str, Any]) -> dict[str, Any]:
    """The same array with each chunk in a file of its own."""
    sharding = layout["codecs"][0]["configuration"]
    grid = {"name": "regular", "configuration": {"chunk_shape": sharding["chunk_shape"]}}
    return layout | {"chunk_grid": grid, "codecs": sharding["codecs"]}


def _read_shard(location: Location, folder: str, layout: dict[str, Any], shard: int) -> bytes:
    key = f"{folder}/{_key(layout, shard)}"
    data = location.read(key)
    if not data:
        raise location.damaged(key, "it is missing" if data is None else "it is empty")
    return data


def _read_chunks(location: Location, folder: str, layout: dict[str, Any], rows: np.ndarray) -> dict[int, bytes]:
    """The encoded chunks that hold these rows, by number. A damaged entry leads to bytes that fail their checksum."""
    chunk_rows = _shard_rows(_unsharded(layout))
    per_shard = _shard_rows(layout) // chunk_rows
    chunks = np.unique(rows // chunk_rows).tolist()
    keys = {chunk: f"{folder}/{_key(layout, chunk // per_shard)}" for chunk in chunks}
    shards = list(dict.fromkeys(keys.values()))
    sizes = dict(zip(shards, location.sizes_of(shards), strict=True))

    index_bytes, index_ranges = per_shard * _INDEX_ENTRY.itemsize + _CHECKSUM_BYTES, []
    for key, size in sizes.items():
        if size is None or size < index_bytes:
            raise location.damaged(key, "it is missing" if size is None else "it is cut short")
        index_ranges.append((key, size - index_bytes, size))
    indexes = dict(zip(shards, location.read_ranges(index_ranges), strict=True))

    ranges = []
    for chunk, key in keys.items():
        offset, size = np.frombuffer(indexes[key], _INDEX_ENTRY, per_shard)[chunk % per_shard].item()
        if offset + size > (sizes[key] or 0):
            raise location.damaged(key, f"its chunk {chunk % per_shard} lies outside it")
        ranges.append((key, offset, offset + size))
    return {chunk: bytes(piece) for chunk, piece in zip(chunks, location.read_ranges(ranges), strict=True)}


def create(location: Location, folder: str, layout: dict[str, Any], durable: bool = True) -> ts.TensorStore:
    """An array in a local folder, which TensorStore writes itself."""
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": location / f"{folder}/"},
        "metadata": layout,
        "store_data_equal_to_fill_value": True,
        "context": {"file_io_sync": durable},
    }
    return ts.open(spec, create=True, open=True, context=_context()).result()


@functools.cache
def _process_and_context() -> tuple[int, ts.Context]:
    return os.getpid(), ts.Context()


def _context() -> ts.Context:
    """TensorStore's threads, shared by the whole process. It would abort a forked child, so that is refused."""
    process, context = _process_and_context()
    if process != os.getpid():
        raise Error(
            "This read needs TensorStore, which cannot run in a forked process. Use no worker processes "
            "(num_workers=0), or start them with multiprocessing_context='spawn'."
        )
    return context
