"""What a dataset remembers of its source files, and how a change in them is noticed."""

import concurrent.futures
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from converters.reading import files
from converters.reading.remote import RemoteFile
from jaxdata.configuration import is_url
from jaxdata.errors import DataError
from jaxdata.store.location import Location
from jaxdata.store.manifest import Manifest, checksum, digest

BLOCK_BYTES = 16 << 20
"""A file's checksum is made of those of its blocks, so that the workers that read it can share the hashing."""
_THREADS = 16


@dataclasses.dataclass(frozen=True)
class SourceFile:
    path: str
    size: int
    stamp: str
    """Changes whenever the contents do: a file's times, or an object's version."""
    checksum: str | None = None
    """Of a local file. It is compared only when the stamp differs, as after a copy."""

    @property
    def blocks(self) -> range:
        return range(0 if is_url(self.path) else -(-self.size // BLOCK_BYTES))

    def with_checksum(self, blocks: Iterable[str]) -> "SourceFile":
        return self if is_url(self.path) else dataclasses.replace(self, checksum=digest(list(blocks)))

    def holds_the_same_as(self, earlier: "SourceFile", deep: bool = False) -> bool:
        if self.size != earlier.size:
            return False
        if is_url(self.path) or (self.stamp == earlier.stamp and not deep):
            return self.stamp == earlier.stamp
        return self.with_checksum(hash_block(self.path, block) for block in self.blocks).checksum == earlier.checksum


def stat(path: str) -> SourceFile:
    if is_url(path):
        remote = RemoteFile(path)
        return SourceFile(path, remote.size, remote.version)
    with files.naming(path):
        status = os.stat(path)
    return SourceFile(path, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def stat_all(paths: Iterable[str]) -> dict[str, SourceFile]:
    unique = list(dict.fromkeys(paths))
    if not any(map(is_url, unique)):
        return {path: stat(path) for path in unique}
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(unique, pool.map(stat, unique), strict=True))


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
    same: dict[str, SourceFile] = dataclasses.field(default_factory=dict)
    """By their present paths, with their present stamps."""
    changed: list[str] = dataclasses.field(default_factory=list)
    gone: list[SourceFile] = dataclasses.field(default_factory=list)
    new: list[str] = dataclasses.field(default_factory=list)


def compare(earlier: Sequence[SourceFile], present: Mapping[str, SourceFile], deep: bool = False) -> Changes:
    """A file that has moved is known by its name, size and contents."""
    changes, by_path = Changes(), {each.path: each for each in earlier}
    moved: dict[tuple[str, int], list[SourceFile]] = {}
    for each in earlier:
        if each.path not in present:
            moved.setdefault((os.path.basename(each.path), each.size), []).append(each)
    for path, now in present.items():
        candidates = [by_path[path]] if path in by_path else moved.get((os.path.basename(path), now.size), [])
        before = next((each for each in candidates if now.holds_the_same_as(each, deep)), None)
        if before is None:
            (changes.changed if path in by_path else changes.new).append(path)
        else:
            candidates.remove(before)
            changes.same[path] = dataclasses.replace(now, checksum=before.checksum)
    changes.gone = [each for left in moved.values() for each in left]
    return changes


def exists(path: str) -> bool:
    try:
        stat(path)
    except DataError:
        return False
    return True


def save(location: Location, sources: Sequence[SourceFile], named: Iterable[str]) -> dict[str, Any]:
    """Lists them beside the manifest, which every reader opens and so stays small. Returns its note on them.

    `named` are those that the config's source names. The others are known only through these.
    """
    direct = set(named)
    text = json.dumps([vars(each) | {"named": each.path in direct} for each in sources], indent=0).encode()
    key = f"sources/{checksum(text)}.json"
    location.write(key, text)
    return {"files": len(sources), "bytes": sum(each.size for each in sources), "list": key}


def load(location: Location, manifest: Manifest) -> tuple[list[SourceFile], set[str]]:
    """The files that `save` listed, and the paths of the named ones."""
    key = manifest.conversion.get("sources", {}).get("list")
    if key is None:
        return [], set()
    text = location.read(key)
    if text is None or f"sources/{checksum(text)}.json" != key:
        raise location.damaged(key, "it is missing" if text is None else "its checksum differs")
    rows = json.loads(text)
    named = {row["path"] for row in rows if row.pop("named")}
    return [SourceFile(**row) for row in rows], named
