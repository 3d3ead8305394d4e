"""Sharded zarr3 arrays in which every chunk is checksummed and a missing one is an error."""

from typing import Any

import tensorstore as ts

from jaxdata.store.location import Location, context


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


def create(location: Location, folder: str, layout: dict[str, Any], durable: bool = True) -> ts.TensorStore:
    spec = {
        "driver": "zarr3",
        "kvstore": location.spec(f"{folder}/"),
        "metadata": layout,
        "store_data_equal_to_fill_value": True,
        "context": {"cache_pool": {"total_bytes_limit": 0}, "file_io_sync": durable},
    }
    return ts.open(spec, create=True, open=True, context=context()).result()


def open(location: Location, folder: str, layout: dict[str, Any], cached: bool) -> ts.TensorStore:
    """Opens without a request: the manifest says all that zarr.json does."""
    spec: dict[str, Any] = {
        "driver": "zarr3",
        "kvstore": location.spec(f"{folder}/"),
        "metadata": layout,
        "fill_missing_data_reads": False,
        "recheck_cached_data": "open",
    }
    if not cached:
        spec["context"] = {"cache_pool": {"total_bytes_limit": 0}}
    return ts.open(spec, read=True, open=True, assume_metadata=True, context=context()).result()
