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
"""The columns that an ancestor does without."""


def with_ancestors(location: Location, manifest: Manifest, snapshots: Sequence[Snapshot]) -> Manifest:
    """Stores an index of these snapshots and of all that came before them, and returns the manifest that names them."""
    ancestors = dict.fromkeys(manifest.ancestors)
    for snapshot in snapshots:
        source, line = snapshot.location, {each.fingerprint: _index_only(each) for each in _line_of(snapshot)}
        line.pop(manifest.fingerprint, None)
        tokenizers = tokenizer_files(manifest) & tokenizer_files(snapshot.manifest)
        share_files(location, source, _index_keys(source, list(line.values())) | tokenizers)
        for fingerprint, ancestor in line.items():
            if ancestor.index is None and whole.REFERENCE_GROUPS not in ancestor.columns:
                ancestor = _with_reference_groups(location, ancestor, Snapshot(source.url, fingerprint))
            location.write(ancestor_key(fingerprint), manifest_bytes(ancestor))
        ancestors |= dict.fromkeys(line)
    return manifest.model_copy(update={"ancestors": tuple(ancestors)})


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


def _index_only(manifest: Manifest) -> Manifest:
    """The manifest that a snapshot has as an ancestor."""
    columns = {name: info for name, info in manifest.columns.items() if not _NOT_PLANNED_WITH.fullmatch(name)}
    no_shards = {"listed_shards": None, "shard_lists": (), "shard_count": 0, "index_only": True}
    return manifest.model_copy(update=no_shards | {"columns": columns, "conversion": ConversionNotes()})


def _with_reference_groups(location: Location, ancestor: Manifest, original: Snapshot) -> Manifest:
    """Format 1 has the groups of references in its shards alone, so an ancestor gets a column for them."""
    hashes = original.index[GROUP_HASH][:] * (original.index["split"][:] == REFERENCE_ONLY)
    column = whole.write_column(location, whole.REFERENCE_GROUPS, hashes)
    return ancestor.model_copy(update={"columns": ancestor.columns | {whole.REFERENCE_GROUPS: column}})
