"""A table whose columns are joined to a dataset's examples by id."""

import dataclasses
import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from converters.config import JoinSpec
from converters.fields.scalars import labels, plain
from converters.fields.spec import Keys
from converters.formats.shards import Shards
from converters.reading.keyring import admit
from converters.reading.reader import Source
from converters.reading.rows import KEY, Column, Rows, cells, take
from converters.recipes.kinds import LeftOut, kind_of
from converters.recipes.sample import Sample, batches_of, first_batches, require_readable_row
from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.fields.ragged import hash_texts
from jaxdata.store.reading.snapshot import Snapshot

_SHOWN = 5


class JoinedTable:
    """The files of a `join`, in any format that holds rows."""

    def __init__(self, spec: JoinSpec, folder: Path) -> None:
        self.source = Source(admit(spec.source), folder, spec.options)
        self._id = spec.id
        try:
            self._reader = Shards(self.source, spec.format)
        except ConfigError as error:
            raise ConfigError(f"join: {error}") from None
        self.files = self._reader.files()

    def __str__(self) -> str:
        return self.files[0] + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @functools.cached_property
    def _sample(self) -> Sample:
        units = self._reader.units()
        if not first_batches(batches_of(self._reader, units, None), 1):
            raise DataError(f"join: {self} has no rows.")
        sample = Sample(self._reader, units)
        require_readable_row(sample.batches, sample.where)
        return sample

    @functools.cached_property
    def id_column(self) -> str:
        known = self._sample.columns
        name = self._id or next((each for each in known if each.lower() == "id"), "id")
        if name != KEY and name not in known:
            raise ConfigError(
                f"join: {self} has no column {name!r}. {suggest(name, known)} "
                "Name the column of ids with `join: {source: FILE, id: COLUMN}`."
            )
        return name

    @property
    def columns(self) -> list[str]:
        """All but the ids, and the index that pandas saves with a table."""
        return [name for name in self._sample.columns if name != self.id_column and not name.startswith("__index_")]

    def has(self, column: str) -> bool:
        return column != self.id_column and any(rows.find(column) is not None for rows in self._sample.batches)

    def infer(self, column: str) -> Keys | LeftOut:
        return kind_of(column, self._sample)

    def match(self, parent: Snapshot, columns: Collection[str]) -> "Matches":
        """Reads the ids and these columns whole."""
        ids, pieces, untyped = list[Column](), {name: list[Column]() for name in columns}, False
        for unit in self._reader.units():
            for rows in self._reader.read(unit, [self.id_column, *columns]):
                ids.append(self._ids_of(rows, unit.files[0]))
                untyped |= rows.untyped
                for name in columns:
                    pieces[name].append(plain(rows.column(name)))
        all_ids = _concatenated(ids)
        if not isinstance(all_ids, pa.Array):
            all_ids = pa.array(all_ids, pa.large_string())
        records = parent.find(hash_texts(all_ids))
        matched = np.flatnonzero(records >= 0)
        if not len(matched):
            raise DataError(
                f"join: no id of {self} is in {parent}. The table has ids such as {all_ids[0].as_py()!r}, and the "
                f"dataset such as {parent.ids(np.array([0]))[0]!r}."
            )
        table_rows = np.full(parent.record_count, -1, np.int64)
        table_rows[records[matched]] = matched
        if len(repeats := matched[table_rows[records[matched]] != matched]):
            raise DataError(
                f"join: the id {all_ids[repeats[0]].as_py()!r} is in {self} more than once. Keep one row for each id."
            )
        whole = {name: _concatenated(each) for name, each in pieces.items()}
        return Matches(whole, untyped, table_rows, all_ids.filter(records < 0))

    def _ids_of(self, rows: Rows, file: str) -> pa.Array:
        """A row that cannot be read ends the job, since its example would pass for one that the table lacks."""
        ids = rows.column(self.id_column)
        if not (isinstance(ids, pa.Array) and ids.type in (pa.string(), pa.large_string())):
            ids = labels(ids, rows, self.id_column)
        if ids.null_count:
            rows.reject(ids.is_null().to_numpy(zero_copy_only=False), "null_value", f"{self.id_column} is null")
        if rows.rejected:
            row, (_, detail) = min(rows.rejected.items())
            raise DataError(f"join: cannot read {file}, {rows.place(row)}: {detail}. Mend or delete that row.")
        return ids


@dataclasses.dataclass
class Matches:
    """The columns of a joined table, and which of its rows belongs to which record."""

    columns: dict[str, Column]
    untyped: bool
    table_rows: np.ndarray
    """For each record of the dataset, its row in the table, or -1."""
    left_over: pa.Array
    """The table's ids that the dataset does not have."""

    def of(self, records: np.ndarray) -> dict[str, Column]:
        """The columns for these records, with nulls where the table has no row."""
        rows = self.table_rows[records]
        indices = pa.array(rows, mask=rows < 0)
        return {
            name: column.take(indices)
            if isinstance(column, pa.Array)
            else [None if row < 0 else column[row] for row in rows.tolist()]
            for name, column in self.columns.items()
        }

    def unmatched(self, table: str, parent: Snapshot, expected: np.ndarray) -> "Unmatched":
        """`expected` marks the records that the table should have rows for."""
        missing = np.flatnonzero(expected & (self.table_rows < 0))
        return Unmatched(table, parent.ids(missing) if len(missing) else [], self.left_over.to_pylist())

    def has_gaps(self, column: str, kept: np.ndarray) -> bool:
        """Whether the table lacks a value for any of the records that `kept` marks."""
        rows, values = self.table_rows[kept], self.columns[column]
        if (rows < 0).any():
            return True
        if isinstance(values, pa.Array):
            return bool(values.null_count and values.take(rows).null_count)
        return any(cell is None for cell in take(values, rows.tolist()))


@dataclasses.dataclass
class Unmatched:
    """The ids that only one side of a join has."""

    table: str
    missing: list[str]
    """The ids of the examples that the table has no row for."""
    left_over: list[str]

    def lines(self) -> bytes:
        """The file in which the dataset lists them."""
        named = [("missing", self.missing), ("left_over", self.left_over)]
        return "".join(json.dumps({"id": id, "reason": why}) + "\n" for why, ids in named for id in ids).encode()

    def warnings(self, listed_in: str) -> list[str]:
        found = [
            (self.missing, f"missing from {self.table}", "They keep their stored values, and a new field is null."),
            (self.left_over, f"left over in {self.table}", "The dataset has no such examples."),
        ]
        return [
            f"{len(ids):,} {'id is' if len(ids) == 1 else 'ids are'} {where}: {_some(ids)}. {effect} See {listed_in}."
            for ids, where, effect in found
            if ids
        ]


def _some(ids: Sequence[str]) -> str:
    return ", ".join(f"{id!r:.80}" for id in ids[:_SHOWN]) + (" and others" if len(ids) > _SHOWN else "")


def _concatenated(pieces: list[Column]) -> Column:
    """In Arrow where the pieces have one type. Otherwise as Python values, so that no number is rounded."""
    types = {piece.type if isinstance(piece, pa.Array) else None for piece in pieces} - {pa.null()}
    if len(types) != 1 or None in types:
        return [cell for piece in pieces for cell in cells(piece)]
    kind: pa.DataType = types.pop()
    large = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, kind)
    large = pa.large_list(kind.value_type) if pa.types.is_list(kind) else large
    arrays = [piece if piece.type == kind else piece.cast(kind) for piece in pieces if isinstance(piece, pa.Array)]
    return pa.chunked_array(arrays).cast(large).combine_chunks()
