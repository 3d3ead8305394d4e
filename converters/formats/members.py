"""Decoding a tar member or a binary cell by its type. Nothing is ever unpickled."""

import functools
import gzip
import io
import json
import math
import pickletools
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import orjson
import safetensors
import safetensors.numpy

from converters.reading.rows import BadRow

MAX_VALUE_BYTES = 256 << 20
"""The limit for one tar member, JSON line or binary cell, once it is decompressed."""
MAX_NESTING = 1024
"""The JSON and MessagePack parsers' own limit."""
NPY_MAGIC = b"\x93NUMPY"
PICKLE_SUFFIXES = ("pt", "pth", "pkl", "pickle", "pyd")


def decode(suffix: str, data: bytes) -> Any:
    """A member's value by its suffix, or its bytes where that says nothing. Raises `BadRow`."""
    return decoder(suffix)(data)


def decoder(suffix: str) -> Callable[[bytes], Any]:
    inner = _DECODERS.get(suffix.removesuffix(".gz").rpartition(".")[2], bytes)
    return (lambda data: inner(_gunzip(data))) if suffix.endswith(".gz") else inner


def container_of(data: bytes) -> str | None:
    """The suffix of the kind of file that holds these bytes' arrays. None if they can only be raw values."""
    if data.startswith(NPY_MAGIC):
        return "npy"
    if data.startswith(b"PK\x03\x04"):
        return "pth" if b"data.pkl" in data[:512] else "npz"
    if data[8:10] == b'{"' and int.from_bytes(data[:8], "little") < len(data):
        return "safetensors"
    return "pkl" if _is_pickle(data) else None


def _is_pickle(data: bytes) -> bool:
    """Raw codes can begin like a pickle, so its opcodes are listed too, which runs none of them."""
    if data[:2] not in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        return False
    try:
        return sum(1 for _ in pickletools.genops(data)) > 4
    except ValueError:
        return False


def load_text(data: bytes) -> str:
    """UTF-8 without its byte order mark, with every line end as a line feed."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadRow(
            "bad_encoding", f"expected UTF-8, found {data[error.start :][:4]!r} at byte {error.start}"
        ) from None
    if "\0" in text[:4]:
        raise BadRow("bad_encoding", "expected UTF-8, found zero bytes as in UTF-16")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def load_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    # orjson refuses a byte order mark, and the NaN and Infinity that Python writes.
    try:
        return json.loads(load_text(data))
    except ValueError as error:
        raise BadRow("malformed", f"not valid JSON: {error}") from None
    except RecursionError:
        raise BadRow("malformed", f"JSON may nest {MAX_NESTING} levels at most") from None


def load_npy(data: bytes) -> np.ndarray:
    """A read-only view of the array in .npy bytes."""
    start, shape, order, dtype, size = npy_layout(data)
    if len(data) - start != size:
        raise BadRow("malformed", f"a .npy of {dtype}{list(shape)} takes {size} bytes, found {len(data) - start}")
    return np.ndarray(shape, dtype, data, start, order=order)


def npy_layout(head: bytes) -> tuple[int, tuple[int, ...], Any, np.dtype, int]:
    """From a .npy's first 16 KiB: where its values start, and their shape, order, dtype and bytes."""
    lead = 10 if head[6:7] == b"\1" else 12
    return _npy_header(head[: min(lead + int.from_bytes(head[8:lead], "little"), 1 << 14)])


@functools.lru_cache(8192)
def _npy_header(header: bytes) -> tuple[int, tuple[int, ...], Any, np.dtype, int]:
    """numpy parses a header in 50 microseconds, and a corpus has few distinct ones."""
    file = io.BytesIO(header)
    try:
        version = np.lib.format.read_magic(file)
        parse = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = parse(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise BadRow("malformed", f"not a valid .npy file: {error!s:.100}") from None
    if dtype.kind not in "biufU" or not dtype.itemsize:
        raise BadRow("wrong_type", f"expected a .npy of numbers, found {dtype}; nothing is unpickled")
    sound = all(type(n) is int and n >= 0 for n in shape) and math.prod(n or 1 for n in shape) < 1 << 48
    if version not in ((1, 0), (2, 0), (3, 0)) or len(shape) > 8 or not sound:
        raise BadRow("malformed", f"not a valid .npy file: version {version}, shape {shape!s:.100}")
    return len(header), shape, "F" if fortran else "C", dtype, math.prod(shape) * dtype.itemsize


def _load_npz(data: bytes) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_VALUE_BYTES:
                raise _too_large()
            for info in archive.infolist():
                if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("numpy writes no such compression")
                with archive.open(info) as file:
                    array = load_npy(file.read(info.file_size + 1))
                arrays[info.filename.removesuffix(".npy")] = array if array.ndim else array.item()
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise BadRow("malformed", f"not a valid .npz file: {error}") from None
    return arrays


def _load_safetensors(data: bytes) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:  # numpy lacks some of its types
        raise BadRow("malformed", f"not a safetensors file of numpy arrays: {error}") from None


def _gunzip(data: bytes) -> bytes:
    pieces: list[bytes] = []
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while piece := file.read(1 << 16):
                pieces.append(piece)
                if len(pieces) << 16 > MAX_VALUE_BYTES:
                    raise _too_large()
    except (OSError, EOFError, zlib.error) as error:
        raise BadRow("malformed", f"not valid gzip: {error}") from None
    return b"".join(pieces)


def _too_large() -> BadRow:
    return BadRow("too_large", f"it decompresses to more than the limit of {MAX_VALUE_BYTES >> 20} MiB")


def _load_integer(data: bytes) -> int:
    try:
        return int(load_text(data))
    except ValueError:
        raise BadRow("malformed", f"expected an integer, found {data[:40]!r}") from None


def _load_id(data: bytes) -> int | str:
    """webdataset reads an integer. Corpora also put names there, which it would refuse."""
    text = load_text(data).strip()
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text


def _load_msgpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise BadRow("malformed", f"not valid MessagePack: {error!r}") from None


def _refuse_pickle(data: bytes) -> None:
    raise BadRow("pickled", "a pickle can run code, so it is never loaded; save the array as .npy")


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "npy": load_npy,
    "npz": _load_npz,
    "safetensors": _load_safetensors,
    "id": _load_id,
    **dict.fromkeys(("json", "jsn"), load_json),
    **dict.fromkeys(("txt", "text", "transcript"), load_text),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx"), _load_integer),
    **dict.fromkeys(("mp", "msg", "msgpack"), _load_msgpack),
    **dict.fromkeys(PICKLE_SUFFIXES, _refuse_pickle),
}
