"""The output of a conversion: whose it is, what it holds, and what can be cleared out of it."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from converters.jobs import sources
from converters.jobs.work import JOBS
from converters.reading.files import MARKER, is_leftover
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.format.manifest import MANIFEST, Manifest, read_manifest
from jaxdata.store.io.location import DRAFT_SUFFIX, Location
from jaxdata.store.writing.commit import PENDING, Confirm
from jaxdata.store.writing.lineage import files_in_use
from jaxdata.store.writing.shard import SCRATCH
from jaxdata.urls import is_http

_OURS = re.compile(r"(\w+/|index/[\w.]+-\w+-)[0-9a-f]{16}|scratch/tmp|jobs/rejects\.jsonl$|listening/index\.json")
"""But for two files, what a conversion writes below its folders is named by a hash. Nothing else is deleted."""
_HARMLESS = ("lost+found", ".gitkeep", ".gitignore")
_DATASET_FOLDERS = ("parts", "index", "snapshots", "ancestors", "sources", "tokenizers")
_DELETED_AT_ONCE = 500


def existing(location: Location, overwrite: bool) -> Manifest | None:
    """The dataset that is there. A folder with anyone else's files is refused, even with `overwrite`."""
    names = _names(location)
    if location.size_of(MANIFEST) is not None:
        try:
            return read_manifest(location)
        except DataError as error:
            if MARKER in names and not overwrite:
                raise DataError(f"{error} To convert anew, set `overwrite: true` (--overwrite).") from None
    foreign = [name for name in names if name not in _HARMLESS and not is_leftover(name)]
    if foreign and MARKER not in names:
        raise ConfigError(
            f"output: {location} is no dataset and holds other files, such as {foreign[0]}. "
            "It is never overwritten: name a new or empty folder."
        )
    return None


def _names(location: Location) -> list[str]:
    """Enough of what the output holds to tell whose it is. The empty objects that stand for folders are left out."""
    if is_http(str(location)):
        raise ConfigError(
            f"output: {location} cannot be written, since HTTP is read-only. Use a folder, s3:// or gs://."
        )
    if location.folder is None:
        return [MARKER] if location.size_of(MARKER) is not None else list(location.sizes_below())
    with location.naming("", "read"):
        if location.folder.exists() and not location.folder.is_dir():
            raise ConfigError(f"output: {location} is a file. Name a new or empty folder.")
        return sorted(os.listdir(location.folder)) if location.folder.exists() else []


def remove(location: Location, folder: str, confirm: Confirm, sparing: Collection[str] = ()) -> None:
    """Deletes what conversions have written below one of the output's folders."""
    _delete(location, [key for key in _our_keys(location, folder) if key not in sparing], confirm)
    _prune(location, folder)


def sweep(location: Location, manifest: Manifest, confirm: Confirm) -> None:
    """Deletes what no snapshot of the dataset refers to. The jobs' records go last, since they mark it as not done."""
    needed = files_in_use(location, manifest)
    notes = manifest.conversion  # an append keeps the lists of the earlier snapshots
    needed.update(sources.keys_of(location, notes.sources), (each.key for each in notes.later_ledgers if each.key))
    needed.update(sources.keys_of(location, notes.original.sources) if notes.original else ())
    for folder in _DATASET_FOLDERS:
        keys = [key for key in _our_keys(location, folder) if key not in needed]
        _delete(location, keys, confirm)
        if keys:
            _prune(location, folder)
    if location.folder is not None:
        _delete(location, [path.name for path in location.folder.glob(f"*.{'[0-9a-f]' * 16}{DRAFT_SUFFIX}")], confirm)
    for folder in (SCRATCH, PENDING, JOBS):
        remove(location, folder, confirm)


def _our_keys(location: Location, folder: str) -> list[str]:
    return [key for key in location.sizes_below(folder) if _OURS.match(key)]


def _delete(location: Location, keys: Sequence[str], confirm: Confirm) -> None:
    for first in range(0, len(keys), _DELETED_AT_ONCE):
        confirm()
        location.delete(keys[first : first + _DELETED_AT_ONCE])


def _prune(location: Location, folder: str) -> None:
    """Removes the local folders that are empty."""
    if location.folder is not None:
        for parent, _, _ in os.walk(location.folder / folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)
