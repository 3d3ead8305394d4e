"""From finished shards to a snapshot: builds the index, and the manifest that names it."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup, default_groups
from jaxdata.store.format.manifest import (
    ColumnInfo,
    Manifest,
    ShardInfo,
    SplitInfo,
    StoreName,
    ancestor_key,
    digest,
    read_manifest,
    snapshot_key,
)
from jaxdata.store.format.moments import Moments
from jaxdata.store.format.shard_table import moments_of, read_table
from jaxdata.store.index.columns import column_folder
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.index_builder import ColumnWriter, IndexBuilder
from jaxdata.store.writing.index_rows import IndexRows
from jaxdata.store.writing.lineage import keep_ancestors, tokenizer_files

_FOLLOW_FROM_RECORDS = ("changes", "coarse_changes", "hash")
"""Aspects that the fingerprint covers already, through the records' digests."""
_WRITERS = 4


def build_snapshot(
    location: Location,
    store: StoreName,
    fields: dict[str, Field],
    shards: Sequence[ShardInfo],
    conversion: dict[str, Any],
    previous: Manifest | None = None,
    *,
    parent: Snapshot | None = None,
    column_groups: Sequence[ColumnGroup] | None = None,
    groups_cross_splits: bool = False,
    values: Mapping[str, pa.Array] | None = None,
    run: Any = None,
) -> Manifest:
    """Writes the index of these shards, and returns the manifest that would publish them. Readers see no change.

    For an append, `previous` is the dataset as it is: the shards begin with its shards, and keep its classes and column
    groups. For a derived dataset, `parent` is the one that it comes from, and `values` may give numbers or categories
    for all records at once, in place of the shards. A repeated id and a group in two splits are refused.
    A few index columns are in memory at a time.
    """
    earlier = None if parent is None else Snapshot.for_one_pass(parent.location, parent.manifest)
    if previous is not None:
        if tuple(shards[: len(previous.shards)]) != previous.shards:
            raise ValueError("An append keeps the earlier shards, in their order.")
        fields, column_groups = previous.fields, previous.column_groups
        earlier = Snapshot.for_one_pass(location, previous)
        kept = [shard.model_copy(update={"inherits": number}) for number, shard in enumerate(previous.shards)]
        shards = [*kept, *shards[len(kept) :]]
    groups_cross_splits |= earlier is not None and earlier.manifest.groups_cross_splits
    column_groups = default_groups(fields) if column_groups is None else column_groups

    with tempfile.TemporaryDirectory() as spool, ThreadPoolExecutor(_WRITERS) as threads:
        rows = IndexRows(fields, column_groups, earlier, Location(spool))
        rows.add(location, shards, _as_columns(fields, values or {}, sum(shard.count for shard in shards)))
        writer = ColumnWriter(location, earlier, threads)
        builder = IndexBuilder(location, shards, rows, writer)
        split, split_names = builder.splits()
        builder.ids()
        builder.records(column_groups)
        groups_checksum = builder.groups(split, groups_cross_splits)
        built = {name: builder.field(fields, name, split, len(split_names)) for name in fields}
        writer.wait()

    fields = {name: field for name, (field, _) in built.items()}
    counts = np.bincount(split).tolist()
    splits = {
        name: SplitInfo(count=counts[i], lengths={field: totals[i] for field, (_, totals) in built.items() if totals})
        for i, name in enumerate(split_names)
    }
    fingerprint = _fingerprint(fields, split_names, groups_checksum, writer.columns)
    history = (*previous.history, previous.fingerprint) if previous else ()
    manifest = Manifest(
        fingerprint=fingerprint,
        store=store,
        fields=fields,
        column_groups=tuple(column_groups),
        splits=splits,
        shards=tuple(map(_as_published, shards)),
        columns=writer.columns,
        moments=_moments(location, fields, shards),
        history=tuple(each for each in history if each != fingerprint),
        ancestors=previous.ancestors if previous else (),
        groups_cross_splits=groups_cross_splits,
        conversion=conversion,
    )
    if parent is None:
        return manifest
    tokenizers = tokenizer_files(manifest) & tokenizer_files(parent.manifest)
    ancestors = keep_ancestors(location, parent, fingerprint, writer.shared | tokenizers)
    return manifest.model_copy(update={"ancestors": ancestors})


def files_in_use(location: Location, manifest: Manifest) -> set[str]:
    """The keys that a dataset's snapshots need, but for the converter's own. An index column is named by its folder."""
    keys = {key for shard in manifest.shards for key in shard.files}
    keys |= {*map(snapshot_key, (manifest.fingerprint, *manifest.history)), *map(ancestor_key, manifest.ancestors)}
    for each in (manifest, *(read_manifest(location, other) for other in (*manifest.history, *manifest.ancestors))):
        columns = {column_folder(name, info) for name, info in each.columns.items()}
        keys |= columns | tokenizer_files(each)
    return keys


def _as_columns(fields: dict[str, Field], values: Mapping[str, pa.Array], count: int) -> dict[str, pa.Array]:
    if any(len(each) != count for each in values.values()):
        raise ValueError(f"Expected a value for each of {count} records.")
    return {column_name(fields, name, "value"): fields[name].to_index(values[name])["value"] for name in values}


def _fingerprint(
    fields: dict[str, Field], split_names: list[str], groups_checksum: str | None, columns: dict[str, ColumnInfo]
) -> str:
    """Of the examples alone, however they are stored."""
    contents = {
        name: [info.dtype, info.checksum]
        for name, info in columns.items()
        if name in ("id.bytes", "id.offset", "digest", "split")
        or (name.startswith("field") and name.split(".")[1] not in _FOLLOW_FROM_RECORDS)
    }
    definitions = [[name, field.definition()] for name, field in fields.items()]
    return digest([definitions, split_names, groups_checksum, contents])


def _as_published(shard: ShardInfo) -> ShardInfo:
    """Without its update, which is in the index now."""
    if shard.inherits is None:
        return shard
    files = {key: info for key, info in shard.files.items() if key != shard.update or key == shard.table}
    return shard.model_copy(update={"files": files, "inherits": None, "update": None})


def _moments(location: Location, fields: dict[str, Field], shards: Sequence[ShardInfo]) -> dict[str, Moments]:
    moments = {name: Moments() for name, field in fields.items() if field.has_moments}
    for shard in shards if moments else ():
        own = moments_of(read_table(location, shard))
        moments = {name: each.merge(own[name]) for name, each in moments.items()}
    return {name: each for name, each in moments.items() if each.count}
