"""Gives a derived dataset the files of its parent, so that it stands alone without their being written again."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxdata.store.io.location import Location

_COPIES_AT_ONCE = 16


def share_files(location: Location, source: Location, keys: Collection[str]) -> None:
    """As hard links where it can, else as copies. The keys are named by their contents."""
    if location.url == source.url:
        return
    if location.folder is not None and source.folder is not None:
        with location.naming("", "write"):
            keys = _link(location.folder, source.folder, keys)
    if keys:
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            list(threads.map(lambda key: location.copy_in(key, source, key), keys))


def _link(folder: Path, source: Path, keys: Collection[str]) -> list[str]:
    """Returns the keys that it could not link. A link needs no draft: it appears at once, and its bytes are durable."""
    subfolders = sorted({parent for name in set(map(os.path.dirname, keys)) for parent in Path(name, "file").parents})
    for subfolder in subfolders:
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    left = []
    for key in keys:
        try:
            os.link(f"{source}/{key}", f"{folder}/{key}")
        except OSError:  # another file system, or a file that an interrupted run has left
            left.append(key)
    for subfolder in subfolders:
        descriptor = os.open(folder / subfolder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return left
