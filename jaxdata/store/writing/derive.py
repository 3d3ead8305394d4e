"""The shards of a dataset that is derived from another, its parent.

    groups = regroup(parent, fields, changed={"score"})
    with ShardEditor(parent, number, location, fields, groups, changed={"score"}) as editor:
        for examples in read_examples(parent, number, fields=[]):
            editor.write(dataclasses.replace(examples, columns={"score": scores_of(examples.ids)}))
        shard = editor.finish()

A shard that loses records goes through `ExampleColumns.select` and a plain `ShardWriter` with the same column groups.
Then `build_snapshot(..., parent=parent, column_groups=groups)` joins the shards.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from jaxdata.fields import Field, Ragged
from jaxdata.store.format.column_groups import ColumnGroup, default_groups
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import ShardInfo
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.format.shard_table import LABELS, read_table, sources_of, with_notes
from jaxdata.store.index.columns import look_up
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.shard import ShardWriter, labels_of
from jaxdata.store.writing.sharing import share_files

_BATCH_BYTES = 16 << 20


def regroup(
    parent: Snapshot, fields: Mapping[str, Field], changed: Collection[str], share_stale: bool = True
) -> tuple[ColumnGroup, ...]:
    """The column groups of a dataset with these fields, of which the `changed` ones are new or have new values.

    A column group of the parent is shared if most of its bytes stay in use, so new tokens leave the codes where they
    are. The replaced values are then *stale*: they stay in the shared files, unused. No stale byte stays once any
    field is dropped, since it may be an earlier version of that field, or if `share_stale` is false.
    """
    share_stale &= fields.keys() >= parent.fields.keys()
    shared = []
    for group in parent.manifest.column_groups:
        names = [name for name in group.fields if name is not None]
        kept = [name for name in names if name in fields and name not in changed]
        is_mostly_kept = kept and 2 * parent.mean_bytes(kept) >= parent.mean_bytes(names)
        if len(kept) == len(group.fields) or (share_stale and is_mostly_kept):
            members = tuple(name if name in kept else None for name in group.fields)
            shared.append(ColumnGroup(number=group.number, fields=members))
    placed = {name for group in shared for name in group.fields}
    unused_number = 1 + max((group.number for group in parent.manifest.column_groups), default=-1)
    return (*shared, *default_groups({name: fields[name] for name in fields if name not in placed}, unused_number))


def read_examples(snapshot: Snapshot, shard_number: int, fields: Sequence[str]) -> Iterator[ExampleColumns]:
    """All records of a shard in their order, in batches of bounded size, as `ShardWriter.write` takes them."""
    shard = snapshot.manifest.shards[shard_number]
    labels = read_table(snapshot.location, shard)
    raw_texts = {name: read_raw_text(snapshot.location, shard, name) for name in fields}
    records = snapshot.shard_starts.item(shard_number) + np.arange(shard.count)
    sizes = np.zeros(shard.count, np.int64)
    for name in fields:
        if snapshot.fields[name].in_record:
            sizes += look_up(snapshot.column(name), records) * snapshot.fields[name].unit_bytes
    for rows in _batches(sizes):
        columns = read_columns(snapshot, fields, records[rows])
        for name, text in raw_texts.items():
            if text is not None:
                columns[name] = columns[name]._replace(raw_text=text[rows])
        ids, splits, groups = (labels[name][rows].combine_chunks() for name in LABELS)
        yield ExampleColumns(ids, splits, columns, groups)


def read_columns(snapshot: Snapshot, fields: Sequence[str], records: np.ndarray) -> dict[str, Ragged | pa.Array]:
    """Fields of any kind, in the form that `ExampleColumns.columns` has, without raw text."""
    stored = snapshot.read([name for name in fields if snapshot.fields[name].in_record], records)

    def column(name: str) -> Ragged | pa.Array:
        field = snapshot.fields[name]
        if field.in_record:
            return field.from_units(stored[name])
        return field.from_index(lambda each: snapshot.column(name, each)[records])

    return {name: column(name) for name in fields}


class ShardEditor(ShardWriter):
    """Writes a shard that keeps every record of one of the parent's, and shares the files that do not change.

    `write` takes all of that shard's records in order: their ids, splits and groups, and the `changed` columns.
    """

    def __init__(
        self,
        parent: Snapshot,
        shard_number: int,
        location: Location,
        fields: dict[str, Field],
        column_groups: Sequence[ColumnGroup],
        changed: Collection[str],
    ) -> None:
        self._parent, self._shard_number, self._changed = parent, shard_number, changed
        self._original = parent.manifest.shards[shard_number]
        self._shared_groups = [group.number for group in column_groups if group.number in self._original.records]
        new_groups = [group for group in column_groups if group.number not in self._original.records]
        super().__init__(location, parent.manifest.store, fields, new_groups)

        self._original_table = read_table(parent.location, self._original)
        self._first_record = parent.shard_starts.item(shard_number)
        moved = {name for group in new_groups for name in group.fields}
        digested = [name for name, field in fields.items() if field.in_digest]
        digest_changes = digested != [name for name, field in parent.fields.items() if field.in_digest] or any(
            name in changed for name in digested
        )
        self._fields_to_read = [
            name for name in fields if name not in changed and (name in moved or (digest_changes and name in digested))
        ]
        # The parent's table may hold values of the fields that are dropped, and has the moments of the latents.
        self._needs_table = bool(new_groups) or digest_changes or not fields.keys() >= parent.fields.keys()

    def write(self, examples: ExampleColumns) -> None:
        count = len(examples.ids)
        labels = pa.table(labels_of(examples))
        original = self._original_table.select(LABELS).slice(self.count, count)
        if not labels["id"].equals(original["id"]):
            raise ValueError("An edited shard keeps its records, in their order.")
        self._needs_table |= not labels.equals(original)
        first = self._first_record + self.count
        row_bytes = self._parent.mean_bytes(self._fields_to_read)
        for rows in _batches(np.full(count, row_bytes)):
            mask = np.zeros(count, bool)
            mask[rows] = True
            some = examples.select(mask)
            kept = read_columns(self._parent, self._fields_to_read, first + np.flatnonzero(mask))
            super().write(dataclasses.replace(some, columns=kept | some.columns))

    def finish(self, sources: str | Mapping[str, int] = "") -> ShardInfo:
        """Stores the new files, and links or copies the parent's. The shard keeps the sources that it had."""
        original = self._original
        if self.count != original.count:
            raise ValueError(f"An edited shard keeps its {original.count} records, and got {self.count}.")
        table = self._whole_table(original.source)
        if self._needs_table:
            self._complete_moments(table["split"].combine_chunks())
            table = with_notes(table, self._moments, sources_of(self._original_table, original))
        else:
            table = table.drop_columns(list(LABELS))
        own = self._store(original.source, table)

        records = {number: original.records[number] for number in self._shared_groups}
        raw_text = {
            name: key for name, key in original.raw_text.items() if name in self._fields and name not in self._changed
        }
        stems = tuple(f"parts/{each.name}{self._back_end.suffix}" for each in records.values())
        shared = [key for key in original.files if key.startswith(stems)]
        shared += [*raw_text.values(), *([] if self._needs_table else [original.table])]
        share_files(self._location, self._parent.location, shared)
        return ShardInfo(
            name=own.name if self._needs_table else original.name,
            source=original.source,
            count=original.count,
            files={key: original.files[key] for key in shared} | own.files,
            table=own.table if self._needs_table else original.table,
            records=records | own.records,
            raw_text=raw_text | own.raw_text,
            inherits=self._shard_number,
            update=own.table,
        )

    def _complete_moments(self, splits: pa.Array) -> None:
        """Adds the moments of the latents that `write` has not seen, which depend on the records in `train`."""
        names = [name for name in self._moments if name not in self._changed and name not in self._fields_to_read]
        done = 0
        for examples in read_examples(self._parent, self._shard_number, names) if names else ():
            for name in names:
                self._add_moments(name, examples.columns[name], splits.slice(done, len(examples.ids)))
            done += len(examples.ids)


def _batches(sizes: np.ndarray) -> Iterator[slice]:
    """Cuts rows of these sizes into batches of a few megabytes."""
    edges = np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_BYTES, prepend=-1)).tolist()
    return itertools.starmap(slice, itertools.pairwise([*edges, len(sizes)]))
