"""What a dataset remembers of its source files, and how a change in them is noticed."""

import concurrent.futures
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from converters.reading import files
from jaxdata.checksums import digest
from jaxdata.configuration import is_url
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import checksum
from jaxdata.store.format.notes import SourceNotes
from jaxdata.store.io.location import Location
from jaxdata.urls import without_secrets

BLOCK_BYTES = 16 << 20
"""A file's checksum is made of those of its blocks, so that the workers that read it can share the hashing."""
THREADS = 16
"""The number of threads that wait for a network's file system or a server side by side."""


@dataclasses.dataclass(frozen=True)
class SourceFile:
    path: str
    size: int
    stamp: str
    """Changes whenever the contents do: a file's times, or an object's version."""
    checksum: str | None = None
    """A local file's checksum. It is compared only when the stamp differs, as after a copy."""

    @property
    def blocks(self) -> range:
        return range(0 if is_url(self.path) else -(-self.size // BLOCK_BYTES))

    def with_checksum(self, blocks: Iterable[str]) -> "SourceFile":
        return self if is_url(self.path) else dataclasses.replace(self, checksum=digest(list(blocks)))

    def hashed(self) -> "SourceFile":
        """The same file with its checksum, for which the whole file is read."""
        return self.with_checksum(hash_block(self.path, block) for block in self.blocks)

    def holds_the_same_as(self, earlier: "SourceFile", deep: bool = False) -> bool:
        if self.size != earlier.size:
            return False
        if is_url(self.path) or (self.stamp == earlier.stamp and not deep):
            return self.stamp == earlier.stamp
        return self.hashed().checksum == earlier.checksum

    @property
    def contents(self) -> str | None:
        """Equal for files of any name that hold the same bytes. Of the URLs, only S3's have such a stamp."""
        return self.stamp if self.path.startswith("s3://") else self.checksum


def stat(path: str) -> SourceFile:
    if is_url(path):
        return SourceFile(path, *files.size_and_stamp(path))
    with files.naming(path):
        status = os.stat(path)
    return SourceFile(path, status.st_size, stamp_of(status))


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns}-{status.st_ctime_ns}"


def stat_all(paths: Iterable[str]) -> dict[str, SourceFile]:
    unique = list(dict.fromkeys(paths))
    if not any(map(is_url, unique)):
        return {path: stat(path) for path in unique}
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(unique, pool.map(stat, unique), strict=True))


def exists(path: str) -> bool:
    try:
        stat(path)
    except DataError:
        return False
    return True


def hash_block(path: str, block: int) -> str:
    hasher = xxhash.xxh3_128()
    with files.naming(path), open(path, "rb", buffering=0) as file:
        file.seek(block * BLOCK_BYTES)
        left = BLOCK_BYTES
        while left and (piece := file.read(min(left, 1 << 18))):
            hasher.update(piece)
            left -= len(piece)
    return hasher.hexdigest()


@dataclasses.dataclass
class Changes:
    """How the files that are there now stand to those that a dataset was converted from."""

    same: dict[str, SourceFile] = dataclasses.field(default_factory=dict)
    """The unchanged files by their present paths, with their present stamps."""
    changed: list[str] = dataclasses.field(default_factory=list)
    gone: list[SourceFile] = dataclasses.field(default_factory=list)
    new: list[str] = dataclasses.field(default_factory=list)
    moved: dict[str, str] = dataclasses.field(default_factory=dict)
    """The earlier path of each of the same files that has another one now."""

    def keep(self, now: SourceFile, before: SourceFile) -> None:
        self.same[now.path] = dataclasses.replace(now, checksum=before.checksum)
        if now.path != before.path:
            self.moved[now.path] = before.path


def compare(earlier: Sequence[SourceFile], present: Mapping[str, SourceFile], deep: bool = False) -> Changes:
    """A file that has moved is known by its name, size and contents."""
    changes, by_path = Changes(), {each.path: each for each in earlier}
    absent: dict[tuple[str, int], list[SourceFile]] = {}
    for each in earlier:
        if each.path not in present:
            absent.setdefault((os.path.basename(each.path), each.size), []).append(each)
    for path, now in present.items():
        candidates = [by_path[path]] if path in by_path else absent.get((os.path.basename(path), now.size), [])
        before = next((each for each in candidates if now.holds_the_same_as(each, deep)), None)
        if before is None:
            (changes.changed if path in by_path else changes.new).append(path)
        else:
            candidates.remove(before)
            changes.keep(now, before)
    changes.gone = [each for left in absent.values() for each in left]
    return changes


def originals(new: Iterable[SourceFile], earlier: Iterable[SourceFile]) -> dict[str, SourceFile]:
    """For each new file that holds the very bytes of an earlier one, that one. Only files of equal size are read."""
    known = {(each.size, each.contents): each for each in earlier if each.size}
    sizes = {size for size, _ in known}
    hashed = (each.hashed() for each in new if each.size in sizes)
    suspects = [each for each in hashed if each.contents is not None]
    return {each.path: known[each.size, each.contents] for each in suspects if (each.size, each.contents) in known}


@dataclasses.dataclass
class SourceList:
    """All the files that a dataset was made from."""

    files: list[SourceFile] = dataclasses.field(default_factory=list)
    named: set[str] = dataclasses.field(default_factory=set)
    """The paths of the files that a config's `source` named. The others are known only through these."""
    audio_tables: list[str] = dataclasses.field(default_factory=list)
    """The keys of the tables in which the tasks listed the audio files that they read."""

    def rows(self) -> dict[str, dict[str, Any]]:
        return {each.path: vars(each) | {"named": each.path in self.named} for each in self.files}


def save(location: Location, now: SourceList, before: SourceNotes | None = None) -> SourceNotes:
    """Stores the list beside the manifest, and returns the manifest's note on it.

    For an append, `before` is the dataset's note so far. Only the differences from that list are written.
    """
    earlier = SourceList() if before is None else load(location, before)
    old_rows, rows, old_tables = earlier.rows(), now.rows(), set(earlier.audio_tables)
    differences = {
        "files": [row for path, row in rows.items() if row != old_rows.get(path)],
        "dropped": [path for path in old_rows if path not in rows],
        "audio": [key for key in now.audio_tables if key not in old_tables],
    }
    key = write_list(location, json.dumps(differences, indent=0).encode(), "json")
    totals = {"files": len(now.files), "bytes": sum(each.size for each in now.files)}
    if before is None:
        return SourceNotes(list=key).model_copy(update=totals)
    return before.model_copy(update=totals | {"amendments": (*before.amendments, key)})


def load(location: Location, notes: SourceNotes) -> SourceList:
    """Reads the first list, and applies the amendment of each append."""
    rows: dict[str, dict[str, Any]] = {}
    audio_tables = list(notes.audio)
    for key in filter(None, (notes.list, *notes.amendments)):
        stored = json.loads(read_list(location, key))
        if isinstance(stored, list):  # formats 1 and 2
            stored = {"files": stored, "dropped": [], "audio": []}
        for path in stored["dropped"]:
            del rows[path]
        for row in stored["files"]:
            row["path"] = without_secrets(row["path"])  # format 1 stored URLs whole
            rows[row["path"]] = row
        audio_tables += stored["audio"]
    named = {path for path, row in rows.items() if row.pop("named")}
    return SourceList([SourceFile(**row) for row in rows.values()], named, audio_tables)


def keys_of(location: Location, notes: SourceNotes) -> list[str]:
    """The files in `sources/` that a note refers to."""
    keys = notes.list, *notes.amendments, notes.unmatched, *load(location, notes).audio_tables
    return [key for key in keys if key]


def write_list(location: Location, data: bytes, suffix: str) -> str:
    """Stores a file in `sources/` under its checksum, and returns its key."""
    key = f"sources/{checksum(data)}.{suffix}"
    location.write(key, data)
    return key


def read_list(location: Location, key: str) -> bytes:
    data = location.read(key)
    if data is None or not key.startswith(f"sources/{checksum(data)}."):
        raise location.damaged(key, "it is missing" if data is None else "its checksum differs")
    return data
