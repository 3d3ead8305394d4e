"""The rows from which an index is built, gathered a column at a time so that memory stays small.

A new shard brings its rows in its table. A shard that comes from an earlier snapshot, as in an append or a derived
dataset, takes them from that snapshot's index, but for the columns of its `update`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdata.fields import Field, column_name
from jaxdata.fields.ragged import text_bytes
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.manifest import REFERENCE_ONLY, ShardInfo
from jaxdata.store.format.raw_text import read_arrow
from jaxdata.store.format.records import offsets
from jaxdata.store.format.shard_table import hash_texts
from jaxdata.store.index.entries import entry_digests
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot

_HELD_BYTES = 4 << 20
"""Of small tables that wait to be joined."""
NO_LABEL = -1


class InexactError(Exception):
    """A column's type cannot hold the value of a record."""

    def __init__(self, record: int, value: object, dtype: np.dtype) -> None:
        self.record, self.value, self.dtype = record, value, dtype


class _Spooled(NamedTuple):
    """The next values in the column's spool file."""

    dtype: np.dtype
    values: int


class _Inherited(NamedTuple):
    """The values of some records of the parent."""

    first: int
    end: int


class IndexRows:
    """Columns with a value per record, but for `id.bytes` and each `entry_digest`, which have several.

    A split or a category is the number of its label in `labels`, or `NO_LABEL`. A group is the hash of its name.
    """

    def __init__(
        self, fields: dict[str, Field], groups: Sequence[ColumnGroup], parent: Snapshot | None, spool: Location
    ) -> None:
        self._parent, self._spool = parent, spool
        self._of_field = {
            column_name(fields, name, aspect): (name, aspect)
            for name in fields
            for aspect in fields[name].index_columns
        }
        self._of_group = {group.column(name): (group, name) for group in groups for name in ("size", "entry_digest")}
        self._unused = {
            group.unused_column(place): (group, place)
            for group in groups
            for place, name in enumerate(group.fields)
            if name is None
        }
        names = ["id.bytes", "id.size", "id.hash", "split", "group", "digest"]
        self._pieces: dict[str, list[_Spooled | _Inherited]] = {
            name: [] for name in (*names, *self._of_field, *self._of_group, *self._unused)
        }
        self._labels: dict[str, dict[str, int]] = {}

    def add(self, location: Location, shards: Sequence[ShardInfo], whole: Mapping[str, pa.Array]) -> None:
        """`whole` has columns over all records, which the shards neither bring nor inherit."""
        given = {name for column in whole for name in self._spool_column(column, pa.chunked_array([whole[column]]))}
        first_records = offsets(
            np.array([shard.count for shard in self._parent.manifest.shards] if self._parent else [])
        )
        for run, table in _runs(location, shards):
            spooled = {name for column in table.column_names for name in self._spool_column(column, table[column])}
            for name in self._pieces.keys() - spooled - given:
                for shard in run:
                    if shard.inherits is None:
                        raise ValueError(f"Shard {shard.name} lacks {name}: it has other fields or column groups.")
                    self._inherit(name, *first_records[shard.inherits : shard.inherits + 2].tolist())

    def unchanged(self, name: str) -> bool:
        """The column is the parent's, whole."""
        return self._parent is not None and self._pieces[name] == [_Inherited(0, self._parent.record_count)]

    def name_in_parent(self, name: str) -> str:
        """Of a field's column, whose number may differ there."""
        assert self._parent is not None
        return column_name(self._parent.fields, *self._of_field[name])

    def load_labels(self, name: str) -> tuple[np.ndarray, list[str]]:
        """A split or a category, and the labels that its numbers stand for. Some may be unused."""
        return self.load(name), list(self._labels.get(name, ()))

    def load(self, name: str, dtype: str | None = None) -> np.ndarray:
        pieces = self._pieces[name]
        inherited, edges = np.empty(0, np.uint8), None
        dtypes = {piece.dtype for piece in pieces if isinstance(piece, _Spooled)}
        if any(isinstance(piece, _Inherited) for piece in pieces):
            inherited, edges = self._of_parent(name)
            dtypes.add(inherited.dtype)

        def span(piece: _Inherited) -> np.ndarray:
            return (
                inherited[piece.first : piece.end]
                if edges is None
                else inherited[edges[piece.first] : edges[piece.end]]
            )

        count = sum(piece.values if isinstance(piece, _Spooled) else len(span(piece)) for piece in pieces)
        whole, first = np.empty(count, dtype or np.result_type(*dtypes)), 0
        with open(self._spool / name, "a+b") as file:
            file.seek(0)
            for piece in pieces:
                values = np.fromfile(file, piece.dtype, piece.values) if isinstance(piece, _Spooled) else span(piece)
                _put_exactly(whole, first, values)
                first += len(values)
        return whole

    def _inherit(self, name: str, first: int, end: int) -> None:
        pieces = self._pieces[name]
        if pieces and isinstance(last := pieces[-1], _Inherited) and last.end == first:
            pieces[-1] = _Inherited(last.first, end)
        else:
            pieces.append(_Inherited(first, end))

    def _spool_column(self, name: str, chunks: pa.ChunkedArray) -> list[str]:
        """Returns the names of the columns that a table's column gave."""
        column = chunks.combine_chunks()
        if name == "id":
            text = text_bytes(column)
            columns = {"id.bytes": text.values, "id.size": text.lengths, "id.hash": hash_texts(column)}
        elif name == "group":
            coded = column.dictionary_encode()
            hashes = np.append(hash_texts(coded.dictionary), np.uint64(0))
            columns = {name: hashes[coded.indices.fill_null(-1).to_numpy()]}
        elif pa.types.is_string(column.type):
            coded = column.dictionary_encode()
            columns = {name: self._numbers(name, coded.dictionary.to_pylist())[coded.indices.fill_null(-1).to_numpy()]}
        elif pa.types.is_list(column.type):
            columns = {name: column.flatten().to_numpy()}
        elif name.endswith(".value"):
            present = column.is_valid().to_numpy(zero_copy_only=False)
            columns = {name.replace("value", "present"): present, name: pc.fill_null(column, 0).to_numpy()}
        else:
            columns = {name: column.to_numpy(zero_copy_only=False)}
        for each, values in columns.items():
            if each not in self._pieces:
                raise ValueError(f"A shard has {each}, and so other fields or column groups than the dataset.")
            self._pieces[each].append(_Spooled(values.dtype, len(values)))
            with self._spool.naming(each, "write"), open(self._spool / each, "ab") as file:
                file.write(np.ascontiguousarray(values).data)
        return list(columns)

    def _numbers(self, name: str, labels: Sequence[str]) -> np.ndarray:
        """The number of each label, and then `NO_LABEL`."""
        known = self._labels.setdefault(name, {})
        return np.array([*(known.setdefault(label, len(known)) for label in labels), NO_LABEL], np.int32)

    def _of_parent(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """A whole column, and where each record's values begin if it has several."""
        parent = self._parent
        assert parent is not None
        index = parent.index
        if name == "id.bytes":
            return index[name], index["id.offset"]
        if name in self._of_group:
            group, kind = self._of_group[name]
            if kind == "size":
                return np.diff(index[group.column("offset")].astype(np.int64)), None
            edges = np.arange(parent.record_count + 1) + index[group.column("extra_pieces")].astype(np.int64)
            return entry_digests(index, group, 0, parent.record_count), edges
        return self._per_record_of_parent(parent, name), None

    def _per_record_of_parent(self, parent: Snapshot, name: str) -> np.ndarray:
        if name == "id.size":
            return np.diff(parent.index["id.offset"].astype(np.int64))
        if name == "id.hash":
            return parent.id_hashes(np.arange(parent.record_count))
        if name == "group":
            return parent.group_hashes(np.arange(parent.record_count))
        if name == "split":
            split = parent.index[name]
            numbers = self._numbers(name, list(parent.manifest.splits))
            return np.where(split == REFERENCE_ONLY, NO_LABEL, numbers.take(split, mode="clip"))
        if name in self._unused:
            group, place = self._unused[name]
            before = next(each for each in parent.manifest.column_groups if each.number == group.number).fields[place]
            if before is not None:
                return parent.column(before).astype(np.int64) * parent.fields[before].unit_bytes
        if name in self._of_field:
            field_name, aspect = self._of_field[name]
            field, values = parent.fields[field_name], parent.column(field_name, aspect)
            if field.kind == "category":
                return self._numbers(name, field.classes or ())[values]
            return values.astype(np.int64) if aspect in ("length", "samples") else values
        return parent.index[name]


def _runs(location: Location, shards: Sequence[ShardInfo]) -> Iterator[tuple[list[ShardInfo], pa.Table]]:
    """The shards with the columns that they bring. Small neighbours with the same columns are joined."""
    run: list[ShardInfo] = []
    tables: list[pa.Table] = []
    size = 0
    for shard in shards:
        key = shard.table if shard.inherits is None else shard.update
        table = pa.table({}) if key is None else read_arrow(location, shard, key)
        if shard.inherits is not None and "id" in table.column_names:
            table = table.drop_columns("id")
        if run and (size + table.nbytes > _HELD_BYTES or table.schema != tables[0].schema):
            yield run, pa.concat_tables(tables)
            run, tables, size = [], [], 0
        run.append(shard)
        tables.append(table)
        size += table.nbytes
    if run:
        yield run, pa.concat_tables(tables)


def _put_exactly(whole: np.ndarray, first: int, values: np.ndarray) -> None:
    target = whole[first : first + len(values)]
    with np.errstate(invalid="ignore"):
        target[:] = values
        if target.dtype == values.dtype:
            return
        wrong = np.flatnonzero(target.astype(values.dtype) != values)
    if len(wrong):
        raise InexactError(first + int(wrong[0]), values[wrong[0]], whole.dtype)
