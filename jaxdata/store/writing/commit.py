"""Publishing a snapshot, all or nothing.

One conditional write of the manifest publishes a snapshot. Its companions, `config.yaml` and `rejects.jsonl`, have
fixed names, so they cannot be replaced in that same step. They wait in `pending/` under their checksums, which the
manifest states, and move into place right after it. If the publisher dies in between, `companion_key` still finds
them, and `complete` moves them.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

from jaxdata.checksums import file_checksum
from jaxdata.errors import DataError
from jaxdata.store.format.manifest import MANIFEST, Manifest, manifest_bytes, snapshot_key
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import Version

PENDING = "pending"

Confirm = Callable[[], None]
"""Raises if the caller has lost the right to publish and delete."""


def manifest_version(location: Location) -> Version | None:
    """What `commit` takes to tell whether anyone else has published since."""
    found = location.read_versioned(MANIFEST)
    return None if found is None else found.version


def commit(
    location: Location,
    manifest: Manifest,
    companions: Mapping[str, Path],
    previous: Manifest | None,
    version: Version | None,
    confirm: Confirm,
) -> Manifest:
    """Makes `manifest` the dataset, if that still is `previous`, stored as `version`. Returns it as it was stored.

    `companions` are finished local files, by the keys that they get.
    """
    checksums = {key: file_checksum(path) for key, path in companions.items()}
    manifest = manifest.model_copy(
        update={"conversion": manifest.conversion.model_copy(update={"companions": checksums})}
    )
    text = manifest_bytes(manifest)
    location.move_in({f"{PENDING}/{checksums[key]}": path for key, path in companions.items()})
    # The same examples may be stored in other shards. The old dataset then keeps its own snapshot until it is replaced.
    if previous is None or manifest.fingerprint not in (previous.fingerprint, *previous.history):
        confirm()
        location.write(snapshot_key(manifest.fingerprint), text)
    confirm()
    if location.write_if(MANIFEST, text, version) is None:
        raise DataError(f"Another job changed {location} while this one ran, so this one published nothing. Run again.")
    complete(location, manifest, confirm)
    return manifest


def is_complete(location: Location, manifest: Manifest) -> bool:
    """Whether the publisher of this manifest got to its end."""
    companions = manifest.conversion.companions
    if any(companion_key(location, manifest, key) != key for key in companions):
        return False
    return not companions or _has_its_snapshot(location, manifest)


def complete(location: Location, manifest: Manifest, confirm: Confirm) -> None:
    """Does what is left of publishing once the manifest is written."""
    companions = manifest.conversion.companions
    pending = {key: waiting for key in companions if (waiting := companion_key(location, manifest, key)) != key}
    for key, waiting in pending.items():
        _move(location, waiting, key, confirm)
    if not _has_its_snapshot(location, manifest):
        confirm()
        location.write(snapshot_key(manifest.fingerprint), manifest_bytes(manifest))


def companion_key(location: Location, manifest: Manifest, key: str) -> str:
    """Where the published snapshot's `config.yaml` or `rejects.jsonl` is now."""
    stated = manifest.conversion.companions.get(key)
    pending = f"{PENDING}/{stated}"
    return pending if stated and location.size_of(pending) is not None else key


def fence(location: Location) -> None:
    """Makes every `commit` fail that is under way, by giving the manifest a new version with the same meaning."""
    while (found := location.read_versioned(MANIFEST)) is not None:
        if location.write_if(MANIFEST, found.value + b"\n", found.version) is not None:
            return


def _move(location: Location, old: str, new: str, confirm: Confirm) -> None:
    confirm()
    if location.folder is None:
        location.copy_in(new, location, old)
        location.delete([old])
    else:
        with location.naming(new, "write"):
            location.path(old).replace(location.path(new))


def _has_its_snapshot(location: Location, manifest: Manifest) -> bool:
    stored = location.read(snapshot_key(manifest.fingerprint)) or b""
    return stored == (location.read(MANIFEST) or b"").rstrip()
