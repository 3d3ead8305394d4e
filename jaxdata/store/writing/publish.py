"""From finished shards to a snapshot: a new dataset, an append, a derived dataset, or an upgrade."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup, default_groups
from jaxdata.store.format.manifest import Manifest, ShardInfo, StoreName
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.index.whole import column_keys
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.index_builder import IndexBuilder, MapTasks
from jaxdata.store.writing.lineage import with_ancestors


def _run_here(function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    return list(map(function, tasks))


def build_snapshot(
    location: Location,
    store: StoreName,
    fields: dict[str, Field],
    shards: Sequence[ShardInfo],
    conversion: ConversionNotes | dict[str, Any],
    previous: Manifest | None = None,
    *,
    parent: Snapshot | None = None,
    column_groups: Sequence[ColumnGroup] | None = None,
    groups_cross_splits: bool = False,
    values: Mapping[str, pa.Array] | None = None,
    run: MapTasks = _run_here,
) -> Manifest:
    """Writes the index of these shards, and returns the manifest that would publish them. Readers see no change.

    For an append, `previous` is the dataset as it is: the shards begin with its shards, and keep its classes and column
    groups. For a derived dataset, `parent` is the one that it comes from, and `values` may give numbers or categories
    for all records at once, in place of the shards. A repeated id and a group in two splits are refused.
    """
    earlier = parent
    if previous is not None:
        if tuple(shards[: previous.shard_count]) != previous.shards:
            raise ValueError("An append keeps the earlier shards, in their order.")
        fields, column_groups, earlier = previous.fields, previous.column_groups, Snapshot.of(location, previous)
        kept = [shard.model_copy(update={"inherits": number}) for number, shard in enumerate(previous.shards)]
        shards = [*kept, *shards[len(kept) :]]
    # An index of an earlier format has no pages to keep.
    base = previous if previous is not None and previous.index is not None else None
    column_groups = default_groups(fields) if column_groups is None else tuple(column_groups)
    groups_cross_splits |= earlier is not None and earlier.manifest.groups_cross_splits
    given = {column_name(fields, name, "value"): fields[name].to_index(each) for name, each in (values or {}).items()}
    builder = IndexBuilder(location, store, shards, earlier, base, run)
    manifest = builder.build(fields, column_groups, {name: given[name]["value"] for name in given}, groups_cross_splits)
    history = (*previous.history, previous.fingerprint) if previous else ()
    lineage = {
        "history": tuple(each for each in history if each != manifest.fingerprint),
        "ancestors": previous.ancestors if previous else (),
        "conversion": ConversionNotes.model_validate(conversion),
    }
    manifest = manifest.model_copy(update=lineage).stored_at(location)
    return manifest if parent is None else with_ancestors(location, manifest, [parent])


def upgraded(location: Location, manifest: Manifest, run: MapTasks = _run_here) -> Manifest:
    """Writes the index of format 3 for a dataset of an earlier format, and returns the manifest that would publish it.

    The shards, the fingerprint and the history stay, so every state of a run on the dataset still belongs to it. The
    files of the old index stay too, for the jobs that have it open.
    """
    if manifest.index is not None:
        return manifest
    new = build_snapshot(location, manifest.store, {}, manifest.shards, manifest.conversion, manifest, run=run)
    assert new.index is not None
    index = new.index.model_copy(update={"replaced_files": tuple(sorted(column_keys(manifest)))})
    return new.model_copy(update={"fingerprint": manifest.fingerprint, "history": manifest.history, "index": index})
