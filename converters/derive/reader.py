"""The parent's shards as units of source rows, with the joined table's columns beside its own."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.derive.join import Matches
from converters.derive.parent import FORMAT
from converters.derive.stored_columns import StoredColumn, StoredColumns, StoredShard
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import BATCH_BYTES, Column, Rows, cells, take
from jaxdata.store.format.manifest import ShardInfo
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import read_examples

REMOVED = "removed by the filter"
_SAMPLED_ROWS = 1000


class ShardSelection(NamedTuple):
    """The `detail` of a unit."""

    first_record: int
    kept: np.ndarray | None
    """A mask of the shard's rows that pass the filter, or None if all do."""
    joined: Mapping[str, Column]
    """The table's columns, for those rows."""


@dataclasses.dataclass(frozen=True)
class Supply:
    """Where one column comes from. With both, the parent fills the table's gaps."""

    joined: str | None
    stored: StoredColumn | None


class ShardRows(Rows):
    """A batch that knows where in the parent it lies."""

    shard: StoredShard
    shard_rows: np.ndarray


class DatasetReader(Reader):
    name = FORMAT

    def __init__(self, source: Source, parent: Snapshot, stored: StoredColumns) -> None:
        super().__init__(source)
        self.parent, self._stored = parent, stored
        self.supplies: dict[str, Supply] = {}
        """Where each column that the recipe reads comes from."""
        self.untyped = False
        self.summary: dict[str, Any] = {}
        self.remarks: list[str] = []

    def defaults(self) -> dict[str, Any]:
        return {"max_rejected": 0.0}  # a rejected example takes its encoded audio with it

    def notes(self) -> list[str]:
        return self.remarks

    def summarise(self, accounting: dict[str, Any]) -> dict[str, Any]:
        removed = self.summary.get(REMOVED, 0) + accounting.get(REMOVED, 0)
        return self.summary | ({REMOVED: removed} if removed else {})

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return self._batches(unit, columns, _SAMPLED_ROWS)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[ShardRows]:
        return self._batches(unit, columns, None)

    def _batches(self, unit: Unit, columns: Collection[str] | None, most_rows: int | None) -> Iterator[ShardRows]:
        selection: ShardSelection = unit.detail
        info = self.parent.manifest.shards[unit.piece]
        rows = np.arange(info.count) if selection.kept is None else np.flatnonzero(selection.kept)
        if not len(rows):
            return
        (labels,) = read_examples(self.parent, unit.piece, fields=[])
        shard = StoredShard(self.parent, unit.piece, selection.first_record, labels)
        supplies = {name: each for name, each in self.supplies.items() if columns is None or name in columns}
        reads_fields = any(each.stored and each.stored.field for each in supplies.values())
        step = rows_per_batch(info) if reads_fields else len(rows)
        step = min(step, most_rows or step)
        for first in range(0, len(rows), step):
            some = range(len(rows))[first : first + step]
            joined = {name: take(column, some) for name, column in selection.joined.items()}
            yield self._batch(shard, rows[first : first + step], supplies, joined, unit.size * len(some) // len(rows))

    def _batch(
        self,
        shard: StoredShard,
        rows: np.ndarray,
        supplies: Mapping[str, Supply],
        joined: Mapping[str, Column],
        size: int,
    ) -> ShardRows:
        columns = {}
        for name, supply in supplies.items():
            new = None if supply.joined is None else joined[supply.joined]
            old = None if supply.stored is None else self._stored.read(supply.stored, shard, rows)
            columns[name] = _filled(new, old)
        batch = ShardRows(
            columns,
            range(len(rows)),
            place=lambda row: f"record {shard.first_record + rows[row]}",
            reference_only=shard.labels.splits.is_null().to_numpy(zero_copy_only=False)[rows],
            size=size,
            untyped=self.untyped,
        )
        batch.shard, batch.shard_rows = shard, rows
        return batch


def units_of(parent: Snapshot, kept: np.ndarray, joined: Matches | None) -> Sequence[Unit]:
    """A unit for each shard. `kept` marks the records that pass the filter."""
    units, first = [], 0
    for number, shard in enumerate(parent.manifest.shards):
        own = kept[first : first + shard.count]
        columns = {} if joined is None else joined.of(first + np.flatnonzero(own))
        selection = ShardSelection(first, None if own.all() else own, columns)
        units.append(Unit(shard.name, (str(parent),), shard.size or shard.count, number, selection))
        first += shard.count
    return units


def rows_per_batch(shard: ShardInfo) -> int:
    """The number of a shard's rows whose fields take a few megabytes."""
    return max(1, 2 * BATCH_BYTES * shard.count // max(shard.size, 1))


def _filled(new: Column | None, old: Column | None) -> Column:
    """The new values, and the old ones where those are null."""
    if new is None or old is None:
        column = old if new is None else new
        assert column is not None
        return column
    if isinstance(new, pa.Array) and isinstance(old, pa.Array) and new.type == old.type:
        return pc.coalesce(new, old)
    return [stored if joined is None else joined for joined, stored in zip(cells(new), cells(old), strict=True)]
