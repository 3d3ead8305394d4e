"""MosaicML Streaming's MDS shards, which an `index.json` describes. A column of pickles is never loaded.

A shard has its count of samples and their offsets, as uint32. A sample has the sizes of those of its columns that
vary in size, and then the values of all.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from converters.corpora import folders, schemas
from converters.corpora.schemas import Count, Schema
from converters.corpora.token_files.base import TEXT, TOKEN_COLUMNS, TokenTables, batch_ranges
from converters.formats.members import load_json
from converters.reading import files, roles
from converters.reading.reader import Source, Unit
from converters.reading.rows import BadRow, Column, Rows, cells, outer_columns
from jaxdata.errors import ConfigError, DataError
from jaxdata.fields import Ragged

INDEX = "index.json"
_SHARD = re.compile(r"\.mds(\.(zstd|gz|bz2|br|snappy))?$")
_ARRAY_DTYPES = {
    **{8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32", 33: "int32", 34: "float32"},
    **{64: "uint64", 65: "int64", 66: "float64"},
}
"""An array's type, by the byte that it begins with where its column states none."""
_PICKLED = "a pickle can run code, so it is never loaded; write the column as an ndarray"
_RAW_TOKENS = ("tokens", "input_ids")
"""LLM Foundry has written its ids as the bare bytes of an array."""


class _StoredShard(Schema):
    basename: str
    bytes: Count
    hashes: dict[str, str] = {}


class _MdsShard(Schema):
    format: Literal["mds"]
    version: Literal[2]
    samples: Count
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Count | None]
    compression: str | None = None
    raw_data: _StoredShard
    zip_data: _StoredShard | None = None


class _MdsIndex(Schema):
    shards: list[_MdsShard]


class Mds(TokenTables):
    """Reads MosaicML Streaming's shards, plain or compressed with zstd, gzip, bzip2, brotli or snappy.

    The source names folders, their `index.json`, or some of their shards. Each shard must have the size that its
    index states, and the hash if it states one. Ids are an `ndarray`, or the bare `bytes` that LLM Foundry has
    written. A column with the encoding `pkl` is never loaded. Each shard is a unit, so a document that packed rows
    carry on into the next shard becomes two.
    """

    name, title = "mds", "MosaicML Streaming (MDS)"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        root = next(path.removesuffix(name) for path, name in self.names.items())
        self._shards = self._listed_shards()
        self.names = {path: path.removeprefix(root) for path in sorted(self._shards)}
        (first,) = self.units_of(next(iter(self.names)))
        encodings = dict(zip(first.detail.column_names, first.detail.column_encodings, strict=False))
        is_wanted = (keys := source.fields.get(TEXT, {})) is not None and "from" not in keys
        if encodings.get(column := roles.find(TOKEN_COLUMNS, encodings) or "") == "pkl" and is_wanted:
            raise DataError(f"{first.files[0]}: cannot read the column {column}: {_PICKLED}.")
        self._raw_dtype = source.text_keys.get("dtype")
        raw = [name for name in _RAW_TOKENS if encodings.get(name) == "bytes"][:1]
        if raw and self._raw_dtype is None and (rows := next(self.batches(first, raw), None)):
            self._raw_dtype = self.vocabulary.dtype_of(b"".join(filter(None, cells(rows.column(raw[0])))) or bytes(1))

    def _listed_shards(self) -> dict[str, _MdsShard]:
        """By the paths of their files: all shards of the source's indexes, or else the shards that it names."""
        indexes = [path for path in self.names if os.path.basename(path) == INDEX]
        beside_shards = dict.fromkeys(f"{os.path.dirname(path)}/{INDEX}" for path in self.names)
        shards = {}
        for index in indexes or beside_shards:
            for shard in schemas.document(_MdsIndex, index).shards:  # a merged index lists its folders' shards again
                paths = [_beside(index, file.basename) for file in (shard.raw_data, shard.zip_data) if file]
                if named := [path for path in paths if path in self.names]:
                    shards[named[0]] = shard
                elif indexes:
                    shards[folders.existing(next(filter(files.exists, paths), paths[-1]), index)] = shard
        listed = {_SHARD.sub("", path) for path in (*shards, *indexes)}
        if stray := next((path for path in self.names if _SHARD.sub("", path) not in listed), None):
            raise DataError(f"{stray} is in no {INDEX} of {self.title}. If its writer was stopped, write it again.")
        if not shards:
            raise ConfigError(f"source: {indexes[0]} lists no shards of {self.title}.")
        return shards

    @classmethod
    def choose(cls, paths: list[str]) -> list[str]:
        return [path for path in paths if _SHARD.search(path) or os.path.basename(path) == INDEX]

    @classmethod
    def recognises(cls, paths: Sequence[str]) -> bool:
        chosen = cls.choose(list(paths))
        return any(map(_SHARD.search, chosen)) or (bool(chosen) and b'"mds"' in schemas.contents(chosen[0]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shards": {}}  # workers get each with its unit

    def units_of(self, path: str) -> list[Unit]:
        """The index is not among its files, since that changes when shards are added."""
        shard = self._shards[path]
        return [Unit(_SHARD.sub(".mds", self.names[path]), (path,), shard.raw_data.bytes, detail=shard)]

    def batches(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        path, shard = unit.files[0], unit.detail
        data = _contents(path, shard)
        starts, ends = _cell_ranges(path, data, shard)
        wanted = outer_columns(shard.column_names, columns)
        for first, last in batch_ranges(np.append(starts[:1, 0], ends[:, -1])):
            rows = Rows({}, range(first, last), size=int(ends[last - 1, -1] - starts[first, 0]))
            for number, name in enumerate(shard.column_names):
                if name in wanted:
                    places = _Cells(data, starts[first:last, number], ends[first:last, number])
                    column, faults = self._decoded(name, shard.column_encodings[number], places)
                    rows.add_columns({name: column})
                    for row, fault in faults.items() if columns is not None else ():
                        rows.reject(row, fault.reason, f"{name}: {fault.detail}")
            yield rows

    def _decoded(self, name: str, encoding: str, places: "_Cells") -> tuple[Column, dict[int, BadRow]]:
        kind, *arguments = encoding.split(":")
        if kind == "ndarray" and len(arguments) < 2 and (joined := places.as_vectors(*arguments)):
            return joined, {}
        if kind == "ndarray":
            return places.each(lambda data: _array(data, *arguments))
        if kind == "bytes" and name in _RAW_TOKENS and self._raw_dtype is not None:
            joined = places.joined(np.dtype(self._raw_dtype))
            return (joined, {}) if joined else places.each(lambda data: np.frombuffer(data, self._raw_dtype))
        if kind == "int" or kind in _ARRAY_DTYPES.values():
            return places.each(lambda data: np.frombuffer(data, "int64" if kind == "int" else kind).item())
        return places.each(_DECODERS.get(kind, bytes))


class _Cells(NamedTuple):
    """Where the values of one column lie in a shard, for a batch of its samples."""

    data: memoryview
    starts: np.ndarray
    ends: np.ndarray

    def _slices(self) -> Iterator[memoryview]:
        return map(self.data.__getitem__, map(slice, self.starts.tolist(), self.ends.tolist()))

    def each(self, decode: Callable[[memoryview], Any]) -> tuple[list[Any], dict[int, BadRow]]:
        """The values, with None for those that cannot be decoded, and why those cannot."""
        values, faults = [None] * len(self.starts), {}
        for row, data in enumerate(self._slices()):
            try:
                values[row] = decode(data)
            except BadRow as fault:
                faults[row] = fault
            except (ValueError, LookupError, TypeError) as error:
                faults[row] = BadRow("malformed", str(error))
        return values, faults

    def joined(self, dtype: np.dtype) -> Ragged | None:
        """The cells as bare values of this type. None if one is no whole number of them."""
        lengths, rest = np.divmod(self.ends - self.starts, dtype.itemsize)
        return None if rest.any() else Ragged(np.frombuffer(b"".join(self._slices()), dtype), lengths)

    def as_vectors(self, dtype: str = "") -> Ragged | None:
        """What `_array` gives of each cell, but all at once. None unless all have one axis and one type."""
        octets, starts = np.frombuffer(self.data, np.uint8), self.starts
        if (self.ends - starts < 3).any():
            return None
        if not dtype and (octets[starts] == octets[starts[0]]).all():
            dtype, starts = _ARRAY_DTYPES.get(int(octets[starts[0]]), ""), starts + 1
        first_values = starts + 1 + (1 << (octets[starts] & 3))
        if dtype not in _ARRAY_DTYPES.values() or (octets[starts] >> 2 != 1).any() or (first_values > self.ends).any():
            return None
        return self._replace(starts=first_values).joined(np.dtype(dtype))


def _beside(index: str, name: str) -> str:
    if name.startswith("/") or "\\" in name or ".." in name.split("/"):
        raise DataError(f"{index}: expected the name of a file below it, found {name!r:.200}.")
    return f"{os.path.dirname(index)}/{posixpath.normpath(name)}"


def _contents(path: str, shard: _MdsShard) -> memoryview:
    """The shard's bytes, decompressed, once they are known to be those that the index states."""
    size, suffix = shard.raw_data.bytes, path.rpartition(".")[2]
    if size >= 1 << 32:
        raise DataError(f"{path}: its index states {size:,} bytes, and a shard can have 4 GiB at most.")
    with files.naming(path), files.open_file(path) as file:
        if codec := {"zstd": "zstd", "br": "brotli", "snappy": "snappy"}.get(suffix):
            data = memoryview(pa.decompress(file.read(), size, codec)).cast("B")
        else:
            data = memoryview((file if suffix == "mds" else files.decompressed(file, path)).read(size + 1))
    if len(data) != size:
        raise DataError(f"{path}: its index states {size:,} bytes, found {len(data):,}. If it is cut, restore it.")
    known = [
        name for name in shard.raw_data.hashes if name in xxhash.algorithms_available | hashlib.algorithms_guaranteed
    ]
    for name in sorted(known, reverse=True)[:1]:  # xxhash is the quickest
        found = getattr(xxhash if name in xxhash.algorithms_available else hashlib, name)(data).hexdigest()
        if found != shard.raw_data.hashes[name]:
            raise DataError(f"{path} is damaged: its {name} is not the one that its index states. Restore it.")
    return data


def _cell_ranges(path: str, data: memoryview, shard: _MdsShard) -> tuple[np.ndarray, np.ndarray]:
    """Where each value begins and ends, as two arrays `[samples, columns]`."""
    unfit = DataError(f"{path} does not fit its {INDEX}: expected {shard.samples:,} samples of {shard.column_names}.")
    octets, count, columns = np.frombuffer(data, np.uint8), shard.samples, len(shard.column_names)
    if len(data) < 4 * (count + 2) or not 0 < columns == len(shard.column_sizes) == len(shard.column_encodings):
        raise unfit
    head = np.frombuffer(data, "<u4", count + 2).astype(np.int64)
    offsets, varying = head[1:], [number for number, size in enumerate(shard.column_sizes) if size is None]
    if head[0] != count or offsets[-1] != len(data) or (np.diff(offsets) < 4 * len(varying)).any():
        raise unfit
    sizes = np.tile(np.array([size or 0 for size in shard.column_sizes], np.int64), (count, 1))
    sizes[:, varying] = octets[offsets[:-1, None] + np.arange(4 * len(varying))].view("<u4")
    ends = offsets[:-1, None] + 4 * len(varying) + np.cumsum(sizes, axis=1)
    if (ends[:, -1] != offsets[1:]).any():
        raise unfit
    return ends - sizes, ends


def _array(data: memoryview, dtype: str = "", shape: str = "") -> np.ndarray:
    """What the column's encoding leaves open comes first: a byte for the type, then one for the rank, and the shape."""
    if not dtype:
        dtype, data = _ARRAY_DTYPES[data[0]], data[1:]
    elif dtype not in _ARRAY_DTYPES.values():
        raise ValueError(f"an array cannot have the type {dtype!r:.40}")
    if shape:
        return np.frombuffer(data, dtype).reshape([int(each) for each in shape.split(",")])
    rank, width = data[0] >> 2, 1 << (data[0] & 3)
    axes = [int.from_bytes(data[at : at + width], "little") for at in range(1, 1 + rank * width, width)]
    return np.frombuffer(data, dtype, offset=1 + rank * width).reshape(axes)


def _text(data: memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise BadRow("bad_encoding", f"expected UTF-8, found other bytes at {error.start}") from None


def _refuse_pickle(data: memoryview) -> None:
    raise BadRow("pickled", _PICKLED)


_DECODERS: dict[str, Callable[[memoryview], Any]] = {
    "str": _text,
    "str_int": lambda data: int(_text(data)),
    "str_float": lambda data: float(_text(data)),
    "str_decimal": _text,
    "json": lambda data: load_json(bytes(data)),
    "pkl": _refuse_pickle,
}
