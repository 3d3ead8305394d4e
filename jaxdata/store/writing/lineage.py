"""What a derived dataset keeps of its ancestors, so that a run can move onto it and the old datasets can be deleted.

To know which examples a run has seen, its old plan must be worked out again. That takes the old index: ids, lengths,
numbers and groups, but no record and no text.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata.store.format.manifest import FORMAT_VERSION, Manifest, ancestor_key, manifest_bytes, read_manifest
from jaxdata.store.index.columns import column_keys, write_column
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import REFERENCE_GROUPS, Snapshot
from jaxdata.store.writing.sharing import share_files

_NOT_PLANNED_WITH = re.compile(r"(records\d+\.)?(offset|extra_pieces|entry_digest|digest|unused\d+)")


def keep_ancestors(location: Location, parent: Snapshot, fingerprint: str, shared: set[str]) -> tuple[str, ...]:
    """Stores an index of the parent and of all that came before it. Returns their fingerprints, oldest first.

    `fingerprint` is the derived dataset's own, and `shared` has the parent's files that it needs for itself.
    """
    kept = []
    for manifest in _line_of(parent):
        if manifest.fingerprint == fingerprint or manifest.fingerprint in kept:
            continue
        columns = {name: info for name, info in manifest.columns.items() if not _NOT_PLANNED_WITH.fullmatch(name)}
        keys = {key for name, info in columns.items() for key in column_keys(name, info)} | tokenizer_files(manifest)
        shared = shared | keys
        if REFERENCE_GROUPS not in columns:
            snapshot = Snapshot.for_one_pass(parent.location, manifest)
            columns[REFERENCE_GROUPS] = write_column(location, REFERENCE_GROUPS, _reference_groups(snapshot))
        stripped = {"shards": (), "conversion": {}, "columns": columns, "index_only": True}
        index_only = manifest.model_copy(update=stripped | {"format_version": FORMAT_VERSION})
        location.write(ancestor_key(manifest.fingerprint), manifest_bytes(index_only))
        kept.append(manifest.fingerprint)
    share_files(location, parent.location, shared)
    return tuple(kept)


def with_ancestors(location: Location, manifest: Manifest, snapshots: Sequence[Snapshot]) -> Manifest:
    """Stores an index of these snapshots and of all that came before them, and returns the manifest that names them."""
    kept = [each for snapshot in snapshots for each in keep_ancestors(location, snapshot, manifest.fingerprint, set())]
    return manifest.model_copy(update={"ancestors": tuple(dict.fromkeys([*manifest.ancestors, *kept]))})


def tokenizer_files(manifest: Manifest) -> set[str]:
    return {field.tokenizer.file for field in manifest.fields.values() if field.tokenizer}


def _line_of(parent: Snapshot) -> Iterator[Manifest]:
    for fingerprint in (*parent.manifest.ancestors, *parent.manifest.history):
        yield read_manifest(parent.location, fingerprint)
    yield parent.manifest


def _reference_groups(snapshot: Snapshot) -> np.ndarray:
    hashes = snapshot.group_hashes(np.arange(snapshot.record_count))
    members = snapshot.members(None)
    hashes[slice(None) if members is None else members] = 0
    return hashes
