"""Gathers the index rows of some shards.

A new shard brings its rows in its table. A shard that comes from an earlier snapshot, as in an append or a derived
dataset, takes them from that snapshot's index, but for the columns of its `update`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata.errors import DataError
from jaxdata.fields import Field, column_name
from jaxdata.fields.ragged import hash_texts, text_bytes
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import REFERENCE_ONLY, ShardInfo
from jaxdata.store.format.pages import GROUP_HASH, ID, ID_HASH, Lists
from jaxdata.store.format.raw_text import read_arrow
from jaxdata.store.format.records import offsets
from jaxdata.store.format.shard_table import read_row
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot

_TABLES_AT_ONCE = 8


class ShardSlice(NamedTuple):
    """The rows of a shard from `first` up to `end`."""

    shard: ShardInfo
    first: int
    end: int
    in_parent: int | None
    """The number that the shard's first record has in the parent, if the shard inherits."""


class RowBatch(NamedTuple):
    """Consecutive slices that bring the same columns, and that inherit the rest from consecutive records."""

    slices: list[ShardSlice]
    table: pa.Table
    in_parent: slice | None

    def labels(self, name: str) -> tuple[np.ndarray, list[str | None]]:
        """A column of text in the table, as numbers and the labels that they stand for."""
        coded = self.table[name].combine_chunks().dictionary_encode(null_encoding="encode")
        return coded.indices.to_numpy(), coded.dictionary.to_pylist()


class RowSources(NamedTuple):
    """Where the rows of some slices are."""

    location: Location
    parent: Snapshot | None
    slices: list[ShardSlice]
    values: Mapping[str, pa.Array]
    """Columns for all rows of the slices, which the shards neither bring nor inherit."""

    def batches(self) -> Iterator[RowBatch]:
        with ThreadPoolExecutor(_TABLES_AT_ONCE if self.location.folder is None else 1) as threads:
            tables = list(threads.map(self._table, self.slices))
        starts = offsets(np.array([each.end - each.first for each in self.slices])).tolist()
        shifts = [
            None if each.in_parent is None else each.in_parent + each.first - start
            for each, start in zip(self.slices, starts, strict=False)
        ]
        for (shift, _), group in itertools.groupby(range(len(tables)), lambda at: (shifts[at], tables[at].schema)):
            numbers = list(group)
            first, end = starts[numbers[0]], starts[numbers[-1] + 1]
            table = pa.concat_tables(tables[at] for at in numbers)
            columns = dict(zip(table.column_names, table.columns, strict=True))
            columns |= {name: values[first:end] for name, values in self.values.items()}
            in_parent = None if shift is None else slice(first + shift, end + shift)
            yield RowBatch([self.slices[at] for at in numbers], pa.table(columns), in_parent)

    def _table(self, piece: ShardSlice) -> pa.Table:
        key = piece.shard.table if piece.in_parent is None else piece.shard.update
        if key is None:
            return pa.table({})
        table = read_arrow(self.location, piece.shard, key)[piece.first : piece.end]
        return table.drop_columns(ID) if piece.in_parent is not None and ID in table.column_names else table


class IndexSchema(NamedTuple):
    """The columns of the index that is built. The fields have their classes, and the numbers their types."""

    fields: dict[str, Field]
    column_groups: tuple[ColumnGroup, ...]
    splits: list[str]

    @property
    def field_columns(self) -> dict[str, tuple[str, str]]:
        """The field and the short name of each of the fields' index columns."""
        pairs = [(name, column) for name, field in self.fields.items() for column in field.index_columns]
        return {column_name(self.fields, *pair): pair for pair in pairs}


class IndexRows:
    """Gives the columns of some slices, one at a time."""

    def __init__(self, sources: RowSources, schema: IndexSchema) -> None:
        self._location, self._parent, self._schema = sources.location, sources.parent, schema
        self._batches = list(sources.batches())
        self._of_field = schema.field_columns

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([self._column(batch, name) for batch in self._batches])

    def lists(self, name: str) -> Lists:
        """The ids' bytes, or a column group's `entry_digest`."""
        return Lists.joined([self._lists(batch, name) for batch in self._batches])

    def _lists(self, batch: RowBatch, name: str) -> Lists:
        if name not in batch.table.column_names:
            parent, records = self._inheritance(batch, name)
            return parent.index.list_range(name, records.start, records.stop)
        column = batch.table[name].combine_chunks()
        if name == ID:
            text = text_bytes(column)
            return Lists(text.values, offsets(text.lengths))
        return Lists(column.flatten().to_numpy(), offsets(column.value_lengths().to_numpy()))

    def _column(self, batch: RowBatch, name: str) -> np.ndarray:
        brought = batch.table.column_names
        if name == "split":
            return _numbered(*splits_of(batch, self._parent), self._schema.splits, REFERENCE_ONLY)
        if name == ID_HASH and ID in brought:
            return hash_texts(batch.table[ID])
        if name == GROUP_HASH and "group" in brought:
            coded = batch.table["group"].combine_chunks().dictionary_encode(null_encoding="encode")
            return hash_texts(coded.dictionary)[coded.indices.to_numpy()]
        if name in self._of_field and not self._schema.fields[self._of_field[name][0]].in_record:
            return self._single_values(batch, *self._of_field[name])
        is_hash = name.endswith(("digest", "hash"))
        values = batch.table[name].to_numpy() if name in brought else self._inherited(batch, name)
        return values.astype(np.uint64 if is_hash else np.int64, copy=False)

    def _single_values(self, batch: RowBatch, name: str, column: str) -> np.ndarray:
        """A column of a number or a category."""
        fields = self._schema.fields
        if (classes := fields[name].classes) is not None:
            return _numbered(*classes_of(batch, self._parent, fields, name), classes, len(classes))
        if (stored := column_name(fields, name, "value")) not in batch.table.column_names:
            values = self._inherited(batch, column_name(fields, name, column))
        elif column == "present":
            values = batch.table[stored].is_valid().to_numpy()
        else:
            values = pc.fill_null(batch.table[stored], 0).to_numpy()
        return values.astype(bool) if column == "present" else self._exactly(batch, name, values)

    def _exactly(self, batch: RowBatch, name: str, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            converted = values.astype(self._schema.fields[name].dtype)
            wrong = np.flatnonzero(converted.astype(values.dtype) != values)
        if len(wrong):
            shards = [each.shard for each in batch.slices]
            _, source = read_row(self._location, shards, batch.slices[0].first + int(wrong[0]))
            raise DataError(
                f"{source}: field {name!r} is {converted.dtype}, which cannot hold {values[wrong[0]]} "
                "exactly. Convert all sources anew, with one type for this column."
            )
        return converted

    def _inherited(self, batch: RowBatch, name: str) -> np.ndarray:
        parent, records = self._inheritance(batch, name)
        if name in self._of_field:
            return parent.column(*self._of_field[name])[records]
        for group in parent.manifest.column_groups:
            for place, field in enumerate(group.fields):
                if field is not None and name == group.unused_column(place):  # this dataset has replaced the field
                    return parent.column(field)[records].astype(np.int64) * parent.fields[field].unit_bytes
        return parent.index[name][records]

    def _inheritance(self, batch: RowBatch, name: str) -> tuple[Snapshot, slice]:
        if self._parent is None or batch.in_parent is None:
            raise ValueError(f"Shard {batch.slices[0].shard.name} lacks {name}: it has other fields or column groups.")
        return self._parent, batch.in_parent


def splits_of(batch: RowBatch, parent: Snapshot | None) -> tuple[np.ndarray, Sequence[str | None]]:
    """Each row's split, as numbers and the names that they stand for. None marks a record that is only a reference."""
    if "split" in batch.table.column_names or parent is None:
        return batch.labels("split")
    names = [*parent.manifest.splits, *[None] * (REFERENCE_ONLY + 1 - len(parent.manifest.splits))]
    return parent.index["split"][batch.in_parent], names


def classes_of(
    batch: RowBatch, parent: Snapshot | None, fields: Mapping[str, Field], name: str
) -> tuple[np.ndarray, Sequence[str | None]]:
    """The same for the classes of a category, where None is a null."""
    if (stored := column_name(fields, name, "value")) in batch.table.column_names or parent is None:
        return batch.labels(stored)
    return parent.column(name, "value")[batch.in_parent], [*(parent.fields[name].classes or ()), None]


def _numbered(numbers: np.ndarray, labels: Sequence[str | None], names: Sequence[str], null: int) -> np.ndarray:
    """From the numbers of `labels` to those of `names`."""
    places: dict[str | None, int] = {name: place for place, name in enumerate(names)}
    return np.array([places.get(label, null) for label in labels], np.min_scalar_type(null))[numbers]
