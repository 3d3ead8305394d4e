"""What a dataset keeps of the snapshots before it, and so which of its files are in use.

A derived dataset keeps the index of each ancestor, so that a run can move onto it and the old datasets can be deleted.
To know which examples a run has seen, its old plan must be worked out again. That takes ids, lengths, numbers and
groups, but no record, no digest and no text.
"""

import re
from collections.abc import Iterator, Sequence

from jaxdata.store.format.manifest import (
    REFERENCE_ONLY,
    Manifest,
    ancestor_key,
    manifest_bytes,
    read_manifest,
    snapshot_key,
)
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.format.pages import GROUP_HASH
from jaxdata.store.index import whole
from jaxdata.store.index.paged import files_beside_volumes, files_of_volumes
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.sharing import share_files

_NOT_PLANNED_WITH = re.compile(r"(records\d+\.|field\d+\.)?(offset|extra_pieces|entry_digest|digest|unused\d+)")
"""The columns that an ancestor of format 1 or 2 does without."""


def with_ancestors(location: Location, manifest: Manifest, snapshots: Sequence[Snapshot]) -> Manifest:
    """Stores an index of these snapshots and of all that came before them, and returns the manifest that names them."""
    ancestors = list(manifest.ancestors)
    for snapshot in snapshots:
        ancestors += _keep_ancestors(location, snapshot, manifest.fingerprint)
        share_files(location, snapshot.location, tokenizer_files(manifest) & tokenizer_files(snapshot.manifest))
    return manifest.model_copy(update={"ancestors": tuple(dict.fromkeys(ancestors))})


def _keep_ancestors(location: Location, parent: Snapshot, fingerprint: str) -> list[str]:
    """Returns their fingerprints, oldest first. `fingerprint` is the derived dataset's own."""
    line = {each.fingerprint: each for each in _line_of(parent) if each.fingerprint != fingerprint}
    stripped = [_index_only(location, Snapshot.of(parent.location, each)) for each in line.values()]
    keys = _index_keys(parent.location, stripped)
    share_files(location, parent.location, keys - _written_anew(stripped, list(line.values())))
    for manifest in stripped:
        location.write(ancestor_key(manifest.fingerprint), manifest_bytes(manifest))
    return list(line)


def files_in_use(location: Location, manifest: Manifest) -> set[str]:
    """The keys that a dataset's snapshots need, but for the converter's own."""
    keys = {key for shard in manifest.shards for key in shard.files}
    keys |= {*map(snapshot_key, (manifest.fingerprint, *manifest.history)), *map(ancestor_key, manifest.ancestors)}
    keys.update(manifest.index.replaced_files if manifest.index else ())
    earlier = [read_manifest(location, each) for each in (*manifest.history, *manifest.ancestors)]
    return keys | _index_keys(location, [manifest, *earlier])


def tokenizer_files(manifest: Manifest) -> set[str]:
    return {field.tokenizer.file for field in manifest.fields.values() if field.tokenizer}


def _index_keys(location: Location, manifests: Sequence[Manifest]) -> set[str]:
    """The files of these snapshots' indexes and tokenizers. A volume that several of them share is read once."""
    keys = {key for each in manifests for key in tokenizer_files(each)}
    keys |= {key for each in manifests if each.index is None for key in whole.column_keys(each)}
    files = {file for each in manifests if each.index for file in files_beside_volumes(each)}
    for index_only in (False, True):
        indexes = [each.index for each in manifests if each.index and each.index_only == index_only]
        volumes = {volume for index in indexes for volume in index.volumes}
        files |= volumes | files_of_volumes(location, sorted(volumes), only_planned_with=index_only)
    return keys | {file.key for file in files}


def _line_of(parent: Snapshot) -> Iterator[Manifest]:
    for fingerprint in (*parent.manifest.ancestors, *parent.manifest.history):
        yield read_manifest(parent.location, fingerprint)
    yield parent.manifest


def _index_only(location: Location, snapshot: Snapshot) -> Manifest:
    """The manifest of an ancestor. Format 1 has the groups of references in its shards, so these get a column."""
    manifest = snapshot.manifest
    stripped = {"listed_shards": None, "shard_lists": (), "shard_count": 0, "conversion": ConversionNotes()}
    if manifest.index is None:
        columns = {name: info for name, info in manifest.columns.items() if not _NOT_PLANNED_WITH.fullmatch(name)}
        if whole.REFERENCE_GROUPS not in columns:
            hashes = snapshot.index[GROUP_HASH][:] * (snapshot.index["split"][:] == REFERENCE_ONLY)
            columns[whole.REFERENCE_GROUPS] = whole.write_column(location, whole.REFERENCE_GROUPS, hashes)
        stripped |= {"columns": columns}
    return manifest.model_copy(update=stripped | {"index_only": True})


def _written_anew(stripped: Sequence[Manifest], originals: Sequence[Manifest]) -> set[str]:
    """The files that `_index_only` wrote, which the parent does not have."""
    before, after = (
        {key for each in line if not each.index for key in whole.column_keys(each)} for line in (originals, stripped)
    )
    return after - before
