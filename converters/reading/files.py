"""Finding and opening source files, on disk or at URLs."""

import bz2
import contextlib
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


def source_files(source: Source, choose: Callable[[list[str]], list[str]] = list) -> dict[str, str]:
    """Lists the files that a source names: each path or URL, with its name below the source's folder.

    ```python
    def units(self):
        return [Unit(name, (path,), size_of(path)) for path, name in source_files(self.source).items()]
    ```

    Folders, wildcards and brace ranges mean the same on disk and in a bucket. The files come in the order of their
    paths. `choose` picks among the files of a folder, and is not asked about those that are named themselves.
    """
    found, roots = [], []
    for pattern in source.paths:
        for path in braces(pattern.removeprefix("file://")):
            root, named, folders = matches(path)
            chosen = named or [file for folder in folders for file in choose(files_below(folder))]
            if not chosen:
                raise ConfigError(f"{path}: no source files here. {_nearby(path)}")
            found += chosen
            roots.append(root)
    chains = zip(*(root.rstrip("/").split("/") for root in roots), strict=False)
    cut = sum(len(step[0]) + 1 for step in itertools.takewhile(lambda step: len(set(step)) == 1, chains))
    return {path: path[cut:] for path in sorted(set(found))}


def matches(path: str) -> tuple[str, list[str], list[str]]:
    """The folder that a path or pattern starts in, and the files and the folders that it names."""
    magic = next((each for each in _MAGIC.finditer(path) if not _is_literal(path, each.start())), None)
    root = path[: magic.start() if magic else None].rpartition("/")[0]
    if magic:
        named, folders = (_glob_bucket if is_url(path) else _glob_disk)(root, path[len(root) + 1 :])
        return root, [each for each in named if not is_leftover(each)], sorted(folders)
    is_folder = os.path.isdir(path)
    if exists(path) or (os.path.exists(path) and not is_folder):
        return root, [path], []
    # A bucket cannot tell a prefix from nothing but by listing it, and HTTP cannot list.
    may_be_prefix = is_url(path) and (path.endswith("/") or not is_http(path))
    return (path, [], [path]) if is_folder or may_be_prefix else (root, [], [])


def _glob_disk(root: str, pattern: str) -> tuple[list[str], list[str]]:
    found = [each for each in glob.glob(f"{glob.escape(root)}/{pattern}", recursive=True) if not _in_output(each, root)]
    return [each for each in found if not os.path.isdir(each)], [each for each in found if os.path.isdir(each)]


def _glob_bucket(root: str, pattern: str) -> tuple[list[str], list[str]]:
    import wcmatch.glob

    keys = _outside_outputs(list(remote.list_below(root)))
    folders = {key[: slash.end()] for key in keys for slash in re.finditer("/", key)}
    flags = wcmatch.glob.GLOBSTAR | wcmatch.glob.FORCEUNIX
    named, named_folders = (wcmatch.glob.globfilter(each, pattern, flags=flags) for each in (keys, folders))
    return [f"{root}/{key}" for key in named], [f"{root}/{key.rstrip('/')}" for key in named_folders]


def _outside_outputs(keys: list[str]) -> list[str]:
    outputs = tuple(key.removesuffix(MARKER) for key in keys if os.path.basename(key) == MARKER)
    return [key for key in keys if not key.startswith(outputs)]


def files_below(folder: str) -> list[str]:
    """All files below a folder or a bucket's prefix, but for hidden ones, leftovers and the outputs of conversions."""
    if not is_url(folder):
        return list(_walk(folder))
    keys = _outside_outputs(list(remote.list_below(folder)))
    return [f"{folder.rstrip('/')}/{key}" for key in keys if "/." not in f"/{key}" and not is_leftover(key)]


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
    """The stored bytes of a file or an object, which a reader states as the size of its unit.

    ```python
    Unit(name, (path,), size_of(path))
    ```
    """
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
    """Opens a path or a URL for reading, and decompresses it if need be.

    ```python
    with open_stream(unit.files[0]) as file:
        lines = file.readlines()
    ```

    A failure to read inside the block becomes a `DataError` that names the file.
    """
    with naming(path), open_file(path) as file:
        yield decompressed(file, path)


class _Bounded(io.RawIOBase):
    """A decompressing stream that stops once it has given far more than a sound file of this size would."""

    def __init__(self, stream: Any, file: io.BufferedReader, path: str) -> None:
        self._stream, self._file, self._path, self._given = stream, file, path, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._given

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: 1 << 20])
        self._given += count
        if self._given > FREE_EXPANSION + MAX_EXPANSION * self._file.tell():
            raise DataError(
                f"{self._path} decompresses to more than {MAX_EXPANSION} times its size, which is the limit. "
                "If it is sound, decompress it first."
            )
        return count
