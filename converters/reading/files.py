"""Finding and opening source files, on disk or at URLs."""

import bz2
import contextlib
import fnmatch
import glob
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, cast

import pyarrow as pa

from converters.reading.keyring import unlock
from converters.reading.patterns import braces
from converters.reading.reader import Source
from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.store.io import remote
from jaxdata.urls import is_http, is_storage, without_secrets

MARKER = "jaxdata.lock"
"""Marks a folder as a conversion's output, which is never listed as a source."""
MAX_EXPANSION = 500
FREE_EXPANSION = 256 << 20
"""A stream may decompress to this many bytes, plus `MAX_EXPANSION` times what was read of it."""

_LEFTOVERS = (".ds_store", "thumbs.db", "desktop.ini")
_MAGIC = re.compile(r"[*?\[]")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}


def is_leftover(name: str) -> bool:
    """Whether macOS or Windows made this file for its own ends."""
    base = name[max(name.rfind("/"), name.rfind("\\")) + 1 :].lower()
    return base in _LEFTOVERS or base.startswith("._") or base.endswith(":zone.identifier") or "__MACOSX" in name


def expand(source: Source, choose: Callable[[list[str]], list[str]] = list) -> dict[str, str]:
    """The source's files, each with its name under the source's folder, in the order of those names.

    `choose` picks among the files found in a folder.
    """
    found, roots = [], []
    for pattern in source.paths:
        for path in braces(pattern.removeprefix("file://")):
            root, matches = _match(path, choose)
            if not matches:
                raise ConfigError(f"{path}: no source files here. {_nearby(path)}")
            found += matches
            roots.append(root)
    chains = zip(*(root.rstrip("/").split("/") for root in roots), strict=False)
    cut = sum(len(step[0]) + 1 for step in itertools.takewhile(lambda step: len(set(step)) == 1, chains))
    return {path: path[cut:] for path in sorted(set(found))}


def _match(path: str, choose: Callable[[list[str]], list[str]]) -> tuple[str, list[str]]:
    """The folder that a path or pattern starts in, and its files."""
    if os.path.isdir(path):
        return path, choose(list(_walk(path)))
    magic = next((each for each in _MAGIC.finditer(path) if not _is_literal(path, each.start())), None)
    root = path[: magic.start() if magic else None].rpartition("/")[0]
    if not is_url(path):
        if not magic:
            return root, [path] if os.path.exists(path) else []
        matches = [
            each for each in glob.glob(glob.escape(root) + path[len(root) :], recursive=True) if not is_leftover(each)
        ]
        files = [each for each in matches if not os.path.isdir(each) and not _in_output(each, root)]
        return root, files or [file for each in matches if os.path.isdir(each) for file in choose(list(_walk(each)))]
    if magic:
        depth = None if "**" in path else path.count("/")
        matches = fnmatch.filter(list_below(root), path.replace("**/", "*"))
        return root, [each for each in matches if depth in (None, each.count("/")) and not is_leftover(each)]
    if exists(path):
        return root, [path]
    if is_http(path) and not path.endswith("/"):
        return root, []
    below = list_below(path)
    outputs = tuple(each.removesuffix(MARKER) for each in below if each.endswith(f"/{MARKER}"))
    return path, choose([each for each in below if not is_leftover(each) and not each.startswith(outputs)])


def _is_literal(path: str, place: int) -> bool:
    """Whether the file or folder with a wildcard character at this place is really called so."""
    return os.path.exists(path[: (path + "/").index("/", place)])


def _in_output(path: str, root: str) -> bool:
    while len(path := os.path.dirname(path)) > max(len(root), 1):
        if os.path.exists(os.path.join(path, MARKER)):
            return True
    return False


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if MARKER in names or real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        yield from (os.path.join(parent, name) for name in names if not name.startswith(".") and not is_leftover(name))


def _nearby(path: str) -> str:
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    if not os.path.isdir(folder):
        return "Check `source`."
    if os.path.exists(os.path.join(folder, MARKER)):
        return f"{folder} is a conversion's output."
    if folder != path:
        return suggest(os.path.basename(path), sorted(os.listdir(folder)))
    suffixes = sorted({os.path.splitext(file)[1].lower() or "those without a suffix" for file in _walk(folder)})
    if not suffixes:
        return "It is empty."
    return (
        f"It holds only files such as {', '.join(suffixes[:8])}. Expected tar, parquet, JSON, CSV, text or audio "
        "files. If their names hide their format, set `format`."
    )


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Turns a failure to read or decompress into a `DataError` that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise DataError(f"Cannot read {path}: {cause}. If it is cut or damaged, restore it or leave it out.") from error


def open_file(path: str) -> io.BufferedReader:
    """A seekable file of the stored bytes."""
    with naming(path):
        if is_url(path):
            return io.BufferedReader(remote.RemoteFile(unlock(path)), 4 << 20)
        return io.BufferedReader(io.FileIO(path), 1 << 16)


def size_of(path: str) -> int:
    with naming(path):
        size = remote.sizes_of([unlock(path)])[0] if is_url(path) else os.path.getsize(path)
    if size is None:
        raise _missing(path)
    return size


def _missing(url: str) -> DataError:
    return DataError(f"{without_secrets(url)} does not exist. Check `source`.")


def exists(path: str) -> bool:
    """Whether this is an object or a regular file. A folder, a pipe or a device is neither."""
    if not is_url(path):
        return os.path.isfile(path)
    names_an_object = is_storage(path) and path.count("/") > 2 and not path.endswith("/")
    return names_an_object and remote.sizes_of([unlock(path)]) != [None]


def list_below(url: str) -> list[str]:
    """The URLs of all objects below a bucket's prefix."""
    return [f"{url.rstrip('/')}/{key}" for key in remote.list_below(url)]


def size_and_stamp(url: str) -> tuple[int, str]:
    """The size of an object, and a stamp that changes whenever its contents do."""
    (stat,) = stat_all([url])
    if stat is None:
        raise _missing(url)
    return stat


def stat_all(urls: Iterable[str]) -> list[remote.Stat | None]:
    """Like `size_and_stamp`, with many requests in flight. None stands for an object that does not exist."""
    return remote.stat_all([unlock(url) for url in urls])


def decompressed(file: io.BufferedReader, path: str) -> BinaryIO:
    """A stream of what a gzip, bzip2, xz or zstd file holds. Any other file is returned as it is."""
    head = file.peek(10)
    for magic, decompressor in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return cast(BinaryIO, io.BufferedReader(_Bounded(decompressor(file), file, path), 1 << 18))
    return file


@contextlib.contextmanager
def open_stream(path: str) -> Iterator[BinaryIO]:
    """The file's contents, decompressed if need be. Failures to read inside the block name the file."""
    with naming(path), open_file(path) as file:
        yield decompressed(file, path)


class _Bounded(io.RawIOBase):
    def __init__(self, stream: Any, file: io.BufferedReader, path: str) -> None:
        self._stream, self._file, self._path, self._given = stream, file, path, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: 1 << 20])
        self._given += count
        if self._given > FREE_EXPANSION + MAX_EXPANSION * self._file.tell():
            raise DataError(
                f"{self._path} decompresses to more than {MAX_EXPANSION} times its size, which is the limit. "
                "If it is sound, decompress it first."
            )
        return count
