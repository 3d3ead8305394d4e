"""The output of a conversion: whose it is, what it holds, and what can be cleared out of it."""

import contextlib
import os
import re
from collections.abc import Iterator

from converters.jobs.work import JOBS
from converters.reading.files import MARKER, is_leftover
from jaxdata.errors import ConfigError, DataError
from jaxdata.store.index import column_folder
from jaxdata.store.location import Location
from jaxdata.store.manifest import MANIFEST, Manifest, read_manifest
from jaxdata.store.part import SCRATCH

_OURS = re.compile(r"(\w+/|index/[\w.]+-\w+-)[0-9a-f]{16}|scratch/tmp|jobs/rejects\.jsonl$|listening/index\.json$")
"""But for two files, what a conversion writes below its folders is named by a hash. Nothing else is deleted."""
_HARMLESS = ("lost+found", ".gitkeep", ".gitignore")


def existing(location: Location, overwrite: bool) -> Manifest | None:
    """The dataset that is there. A folder with anyone else's files is refused, even with `overwrite`."""
    if location.url.startswith(("http://", "https://")):
        raise ConfigError(
            f"output: {location} cannot be written, since HTTP is read-only. Use a folder, s3:// or gs://."
        )
    with location.naming("", "read"):
        if location.folder is None:
            marked = location.read(MARKER) is not None
            names = [MARKER] if marked else [key.decode() for key in location.kvstore.list().result()]
        elif location.folder.exists() and not location.folder.is_dir():
            raise ConfigError(f"output: {location} is a file. Name a new or empty folder.")
        else:
            names = sorted(os.listdir(location.folder)) if location.folder.exists() else []
    if location.read(MANIFEST) is not None:
        try:
            return read_manifest(location)
        except DataError as error:
            if MARKER in names and not overwrite:
                raise DataError(f"{error} To convert anew, set `overwrite: true` (--overwrite).") from None
    foreign = [name for name in names if name not in _HARMLESS and not is_leftover(name) and not name.endswith("/")]
    if foreign and MARKER not in names:
        raise ConfigError(
            f"output: {location} is no dataset and holds other files, such as {foreign[0]}. "
            "It is never overwritten: name a new or empty folder."
        )
    return None


def keys_below(location: Location, folder: str) -> Iterator[str]:
    if location.folder is None:
        with location.naming(folder, "read"):
            keys = (location.kvstore / f"{folder}/").list().result()
        yield from (f"{folder}/{key.decode()}" for key in keys)
    else:
        for parent, _, names in os.walk(location.folder / folder):
            yield from (os.path.relpath(os.path.join(parent, name), location.folder) for name in names)


def remove(location: Location, folder: str) -> None:
    for key in list(keys_below(location, folder)):
        if _OURS.match(key):
            _delete(location, key)
    if location.folder is not None:
        for parent, _, _ in os.walk(location.folder / folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(parent)


def sweep(location: Location, manifest: Manifest) -> None:
    """Deletes what no snapshot of the dataset refers to, and last the jobs' records. It needs the lock."""
    needed = {key for part in manifest.parts for key in part.files}
    needed |= {field.tokenizer.file for field in manifest.fields.values() if field.tokenizer}
    indexes = set()
    for each in (manifest, *(read_manifest(location, fingerprint) for fingerprint in manifest.history)):
        needed |= {f"snapshots/{each.fingerprint}.json", each.conversion.get("sources", {}).get("list")}
        indexes |= {column_folder(name, info) for name, info in each.columns.items()}
    for folder in ("parts", "index", "snapshots", "sources", "tokenizers"):
        for key in list(keys_below(location, folder)):
            if _OURS.match(key) and key not in needed and "/".join(key.split("/")[:2]) not in indexes:
                _delete(location, key)
    remove(location, SCRATCH)
    remove(location, JOBS)


def _delete(location: Location, key: str) -> None:
    if location.folder is None:
        return location.write(key, None)
    with location.naming(key, "write"):
        (location.folder / key).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # as far up as folders are empty
        os.removedirs((location.folder / key).parent)
