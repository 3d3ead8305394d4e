"""Large arrays in a local cache, memory-mapped so that the processes of a host share one copy."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np
import platformdirs
import xxhash

from jaxdata.errors import ConfigError

LARGE_BYTES = 16 << 20
"""Smaller arrays are not worth a file."""
_TRAILER = 16


def folder() -> Path:
    return Path(os.environ.get("JAXDATA_CACHE") or platformdirs.user_cache_dir("jaxdata"))


def _cached(key: str, dtype: np.typing.DTypeLike, build: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """A cached copy is checksummed at each open, and rebuilt if damaged."""
    path = folder() / f"{key}.bin"
    try:
        if (data := _map(path)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if (data := _map(path)) is None:
                    _write(path, (np.ascontiguousarray(piece, dtype) for piece in build()))
                    data = _map(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot use the index cache in {path.parent}: {error}. "
            "Set JAXDATA_CACHE to a writable local folder with room."
        ) from error
    if data is None:
        raise ConfigError(f"{path} changed as it was written. Set JAXDATA_CACHE to a sound local disk.")
    return data.view(dtype)


def kept(key: str, size: int, dtype: np.typing.DTypeLike, build: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """The pieces from `build`, joined: in memory where about `size` values are few, else in the cache."""
    if size * np.dtype(dtype).itemsize >= LARGE_BYTES:
        return _cached(key, dtype, build)
    array = np.concatenate([piece.astype(dtype, copy=False) for piece in build()])
    array.flags.writeable = False
    return array


def _map(path: Path) -> np.ndarray | None:
    if not path.exists() or path.stat().st_size < _TRAILER:
        return None
    whole = np.asarray(np.memmap(path, np.uint8, mode="r"))
    data = whole[:-_TRAILER]
    return data if xxhash.xxh3_128_digest(data.data) == whole[-_TRAILER:].tobytes() else None


def _write(path: Path, pieces: Iterable[np.ndarray]) -> None:
    partial, hasher = path.with_suffix(".partial"), xxhash.xxh3_128()
    try:
        with partial.open("wb") as file:
            for piece in pieces:
                hasher.update(piece.data)
                file.write(piece.data)
            file.write(hasher.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
