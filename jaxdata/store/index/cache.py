"""Large arrays in a cache on disk, which are memory-mapped so that the processes of a host share one copy.

Only what grows with a whole dataset comes here, such as the index of format 1 or 2. The pages of format 3 do not.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np
import platformdirs
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.store.format.index_files import checksum

LARGE_BYTES = 16 << 20
"""Smaller arrays are not worth a file."""
_DEFAULT_LIMIT = "20GB"
_SEAL = 10**18
"""A finished file gets this time of modification, in nanoseconds. Any later write or cut changes that time, so a file
is known to be unchanged without being read through."""


def folder() -> Path:
    return Path(os.environ.get("JAXDATA_CACHE") or platformdirs.user_cache_dir("jaxdata"))


def limit() -> int:
    """The bytes that the cache may take."""
    text = os.environ.get("JAXDATA_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text)
    except pydantic.ValidationError:
        raise ConfigError(f"JAXDATA_CACHE_LIMIT: expected a size such as {_DEFAULT_LIMIT}, found {text!r}.") from None


def kept(key: str, size: int, dtype: np.typing.DTypeLike, build: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """The pieces from `build`, joined. They stay in memory if about `size` values are few, and else go into the cache.

    `key` is any text that names the contents.
    """
    if size * np.dtype(dtype).itemsize >= LARGE_BYTES:
        return _cached(key, dtype, build)
    array = np.concatenate([piece.astype(dtype, copy=False) for piece in build()])
    array.flags.writeable = False
    return array


def _cached(key: str, dtype: np.typing.DTypeLike, build: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    path = folder() / f"{checksum(key.encode())}.bin"
    try:
        if (data := _map(path)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if (data := _map(path)) is None:
                    data = _write(path, (np.ascontiguousarray(piece, dtype) for piece in build()))
            _evict(sparing=path)
    except OSError as error:
        raise ConfigError(
            f"Cannot use the index cache in {path.parent}: {error}. "
            "Set JAXDATA_CACHE to a writable local folder with room."
        ) from error
    return data.view(dtype)


def _map(path: Path) -> np.ndarray | None:
    """The file's bytes if it is sealed. Its time of access notes this use."""
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_mtime_ns == _SEAL:
            with contextlib.suppress(PermissionError):  # the cache may be another user's
                os.utime(path, ns=(time.time_ns(), _SEAL))
            return _mapped(path)
    return None


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)


def _write(path: Path, pieces: Iterable[np.ndarray]) -> np.ndarray:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            for piece in pieces:
                file.write(piece.data)
            file.flush()
            os.fsync(file.fileno())
        os.utime(partial, ns=(time.time_ns(), _SEAL))
        data = _mapped(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return data


def _evict(sparing: Path) -> None:
    """Deletes the files that were used longest ago, down to the limit. A process that has mapped one keeps its copy."""
    files = {}
    for path in sparing.parent.glob("*.bin"):
        with contextlib.suppress(FileNotFoundError):
            files[path] = path.stat()
    excess = sum(each.st_size for each in files.values()) - limit()
    for path in sorted(files.keys() - {sparing}, key=lambda path: files[path].st_atime_ns):
        if excess <= 0:
            break
        excess -= files[path].st_size
        path.unlink(missing_ok=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
