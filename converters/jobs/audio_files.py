"""The audio files that source rows name by path. They count as sources, so a change in one is noticed.

There may be millions, so no process lists them all. Each task notes those that it reads, and stores its own small
table of them. A later run compares sizes and stamps, table by table, and reads only the files whose stamps differ.
"""

import concurrent.futures
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from converters.jobs import sources
from converters.jobs.sources import SourceFile
from converters.reading import files
from jaxdata.configuration import is_url
from jaxdata.errors import DataError
from jaxdata.store.io.location import Location
from jaxdata.urls import is_http, without_secrets

_MISSING = -1
"""The size of a file that was not there. Its row was rejected, and would no longer be once the file appears."""


class AudioFiles:
    """The audio files that one task reads."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile] = {}
        self._named_by: dict[str, list[str]] = {}

    def add(self, paths: Iterable[str], named_by: str) -> None:
        """Call it before the files are read, so that a change while they are read shows in their stamps."""
        # A signed URL may not be stored, and without its signature it could not be checked later.
        new = [path for path in paths if path not in self._files and without_secrets(path) == path]
        for each in _stat_all(new):
            self._files[each.path] = _hashed(each)
            self._named_by.setdefault(named_by, []).append(each.path)

    def save(self, location: Location) -> str | None:
        """Returns the key of their table, or None if there are none."""
        if not self._files:
            return None
        table = {
            named_by: [list(vars(self._files[path]).values()) for path in paths]
            for named_by, paths in self._named_by.items()
        }
        stream = pa.BufferOutputStream()
        with pa.CompressedOutputStream(stream, "zstd") as compressed:
            compressed.write(json.dumps(table).encode())
        return sources.write_list(location, stream.getvalue().to_pybytes(), "zst")


@dataclasses.dataclass
class AudioChanges:
    same: int = 0
    changed: list[str] = dataclasses.field(default_factory=list)
    """The files with other contents now, and those that were missing and are there now."""
    gone: list[str] = dataclasses.field(default_factory=list)


def compare(
    location: Location,
    tables: Sequence[str],
    moved: Mapping[str, str] | None = None,
    deep: bool = False,
    on_the_web: bool = True,
) -> AudioChanges:
    """`moved` holds the earlier path of each source file that has moved, by its present one.

    Without `on_the_web`, the files at http(s) URLs are passed over.
    """
    present_path = {before: now for now, before in (moved or {}).items()}
    total = AudioChanges()
    with concurrent.futures.ThreadPoolExecutor(sources.THREADS) as pool:
        for found in pool.map(lambda key: _compare_table(location, key, present_path, deep, on_the_web), tables):
            total.same += found.same
            total.changed += found.changed
            total.gone += found.gone
    return total


def _compare_table(
    location: Location, key: str, present_path: Mapping[str, str], deep: bool, on_the_web: bool
) -> AudioChanges:
    found = AudioChanges()
    text = pa.CompressedInputStream(pa.BufferReader(sources.read_list(location, key)), "zstd").read()
    for named_by, rows in json.loads(text).items():
        earlier = [SourceFile(*row) for row in rows if on_the_web or not is_http(row[0])]
        paths = [each.path for each in earlier]
        if named_by in present_path:
            paths = [_moved_along(path, named_by, present_path[named_by]) for path in paths]
        for before, now in zip(earlier, _stat_all(paths), strict=True):
            if now.size == _MISSING:
                found.gone += [now.path] if before.size != _MISSING else []
            elif now.holds_the_same_as(before, deep):
                found.same += 1
            else:
                found.changed.append(now.path)
    return found


def _moved_along(path: str, list_before: str, list_now: str) -> str:
    """Where an audio file is now that its list has moved: at the same place beside the list, if there is one."""
    if any(map(is_url, (path, list_before, list_now))):
        return path
    beside = os.path.join(os.path.dirname(list_now), os.path.relpath(path, os.path.dirname(list_before)))
    return os.path.normpath(beside) if os.path.exists(beside) else path


def _stat_all(paths: Sequence[str]) -> list[SourceFile]:
    urls = [path for path in paths if is_url(path)]
    remote = dict(zip(urls, files.stat_all(urls), strict=True)) if urls else {}
    states = (remote[path] if path in remote else _stat(path) for path in paths)
    return [SourceFile(path, *(state or (_MISSING, ""))) for path, state in zip(paths, states, strict=True)]


def _stat(path: str) -> tuple[int, str] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, sources.stamp_of(status)


def _hashed(file: SourceFile) -> SourceFile:
    """A file that cannot be read is the decoder's to reject. It keeps its stamp, which changes once it can be."""
    try:
        return file.hashed() if os.path.isfile(file.path) else file
    except DataError:
        return file
