"""Reads stretches of a zarr3 array of one axis, from a folder or a bucket.

TensorStore decodes the chunks. They are fetched here, so that they come with the credentials and retries of any other
source file, and so that a missing file is an error, where TensorStore would give zeros.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.corpora import folders, schemas
from converters.corpora.folders import ByteRange
from converters.corpora.schemas import Count, Schema
from converters.reading import files
from jaxdata.errors import DataError

METADATA = "zarr.json"
_ABSENT = np.iinfo(np.uint64).max
"""In a shard's index, the offset of a chunk that holds only the fill value."""


class _Configured(Schema):
    name: str
    configuration: dict[str, Any] = {}


class _Metadata(Schema):
    shape: list[Count]
    data_type: str
    fill_value: Any = 0
    chunk_grid: _Configured
    chunk_key_encoding: _Configured
    codecs: list[_Configured]


class ZarrArray:
    """`ZarrArray("cache/input_ids/data").read(0, 100)` gives the first hundred values."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._metadata = metadata = schemas.document(_Metadata, folders.existing(f"{folder}/{METADATA}", "source"))
        self._codecs = [codec.model_dump(exclude_defaults=True) for codec in metadata.codecs]
        try:
            (self.length,), (self._per_file,) = metadata.shape, metadata.chunk_grid.configuration["chunk_shape"]
            self._per_chunk, self._sharding = self._per_file, None
            if metadata.codecs[0].name == "sharding_indexed":
                self._sharding = metadata.codecs[0].configuration
                (self._per_chunk,), self._codecs = self._sharding["chunk_shape"], self._sharding["codecs"]
            self.dtype = np.dtype(metadata.data_type)
            if metadata.chunk_key_encoding.name != "default" or not 0 < self._per_chunk <= 1 << 28:
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise DataError(f"{folder}/{METADATA}: expected a zarr3 array of one axis, with default keys.") from None

    def paths(self, end: int) -> list[str]:
        """The files that hold the values before `end`."""
        return [self._path(number) for number in range(math.ceil(end / self._per_file))]

    def read(self, first: int, end: int) -> np.ndarray:
        import tensorstore

        if not 0 <= first <= end <= self.length:
            raise DataError(f"{self.folder} has {self.length:,} values, but its offsets reach from {first} to {end}.")
        layout = {
            "shape": [self.length],
            "data_type": self._metadata.data_type,
            "fill_value": self._metadata.fill_value,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [self._per_chunk]}},
            "codecs": self._codecs,
        }
        try:
            array: Any = tensorstore.open(
                {"driver": "zarr3", "kvstore": "memory://", "metadata": layout}, create=True
            ).result()
            for number, chunk in self._chunks(range(first // self._per_chunk, -(-end // self._per_chunk))):
                array.kvstore[f"c/{number}"] = bytes(chunk)
            return array[first:end].read().result()
        except ValueError as error:
            cause = str(error).partition(" [")[0]
            raise DataError(f"Cannot read {self.folder}: {cause:.300}. If it is cut or damaged, restore it.") from None

    def _path(self, number: int) -> str:
        separator = "." if self._metadata.chunk_key_encoding.configuration.get("separator") == "." else "/"
        return f"{self.folder}/c{separator}{number}"

    def _chunks(self, numbers: range) -> Iterator[tuple[int, memoryview]]:
        per_file, spans = self._per_file // self._per_chunk, {}
        for file in range(numbers.start // per_file, -(-numbers.stop // per_file)):
            path = folders.existing(self._path(file), self.folder)
            index = self._index(path, per_file)
            for number in range(max(numbers.start, file * per_file), min(numbers.stop, (file + 1) * per_file)):
                offset, size = index[number % per_file].tolist()
                if offset != _ABSENT:
                    spans[number] = ByteRange(path, offset, size)
        chunks = folders.read_spans(spans.values())
        return ((number, chunks[span]) for number, span in spans.items())

    def _index(self, path: str, chunks: int) -> np.ndarray:
        """The offset and the size of each chunk in a file."""
        from google_crc32c import value as crc32c

        size = files.size_of(path)
        if self._sharding is None:
            return np.array([[0, size]], np.uint64)
        has_checksum = any(codec["name"] == "crc32c" for codec in self._sharding.get("index_codecs", ()))
        index_bytes = 16 * chunks + 4 * has_checksum
        start = 0 if self._sharding.get("index_location") == "start" else max(size - index_bytes, 0)
        data = folders.read_joined([ByteRange(path, start, index_bytes)]).tobytes()
        if has_checksum and crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise DataError(f"{path}: the checksum of its index differs. If it is cut or damaged, restore it.")
        return np.frombuffer(data, "<u8", 2 * chunks).reshape(-1, 2)
