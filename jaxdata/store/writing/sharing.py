"""Gives a derived dataset the files of its parent, so that it stands alone without their being written again."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxdata.store.format.index_files import IndexFile
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot

_COPIES_AT_ONCE = 16


def store_index_file(location: Location, data: bytes, suffix: str, parent: Snapshot | None) -> IndexFile:
    """Writes a file of an index. If a parent in another local folder has the same file, the two share it."""
    file = IndexFile.of(data, suffix)
    can_link = parent and location.folder and parent.location.folder not in (None, location.folder)
    if parent and can_link and parent.location.read(file.key) == data:
        share_files(location, parent.location, [file.key])
    else:
        location.write(file.key, data)
    return file


def share_files(location: Location, source: Location, keys: Collection[str]) -> None:
    """Gives a dataset some files of another, as hard links where it can and else as copies."""
    if location.url == source.url:
        return
    if location.folder is not None and source.folder is not None:
        with location.naming("", "write"):
            keys = _link(location, source, keys)
    if keys:
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            list(threads.map(lambda key: location.copy_in(key, source, key), keys))


def _link(location: Location, source: Location, keys: Collection[str]) -> list[str]:
    """Returns the keys that it could not link. A link needs no draft: it appears at once, and its bytes are durable."""
    subfolders = sorted({parent for name in set(map(os.path.dirname, keys)) for parent in Path(name, "file").parents})
    for subfolder in subfolders:
        location.path(str(subfolder)).mkdir(parents=True, exist_ok=True)
    left = []
    for key in keys:
        try:
            os.link(source.path(key), location.path(key))
        except OSError:  # another file system, or a file that an interrupted run has left
            left.append(key)
    for subfolder in subfolders:
        descriptor = os.open(location.path(str(subfolder)), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return left
