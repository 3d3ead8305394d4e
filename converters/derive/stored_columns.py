"""What the parent holds, as source columns from which fields can be made."""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converters.derive.parent import is_tokenised, stored_specs
from converters.derive.recovery import InexactTextError, TextRecovery
from converters.fields.kinds import field_spec
from converters.fields.plain_arrays import length_column
from converters.reading.rows import SPLIT, Column, cells
from converters.reading.splits import TRAIN
from jaxdata.errors import ConfigError
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing.derive import read_columns

ID, GROUP = "__id__", "__group__"
"""With `SPLIT`, the names under which the parent's ids, groups and splits are never hidden by a field."""
KEPT_SPLIT = "__kept_split__"
"""Like `SPLIT`, with `train` for the examples whose split is to be drawn anew."""
_LENGTH = "__length__"


class StoredColumn(NamedTuple):
    """Where a column's values are: in a field, in the raw text of one, or with no field among the labels."""

    field: str | None
    column: str | None = None
    """A column of the raw text, or `_LENGTH`. With no field, the attribute of `ExampleColumns`, or `KEPT_SPLIT`."""


class StoredShard:
    """One shard of the parent. Its raw text is read once, however many batches take from it."""

    def __init__(self, parent: Snapshot, number: int, first_record: int, labels: ExampleColumns) -> None:
        self.first_record, self.labels = first_record, labels
        shard = parent.manifest.shards[number]
        self.raw_text = functools.cache(lambda field: read_raw_text(parent.location, shard, field))


class StoredColumns:
    """A field is a column under its own name, and also under that of the source column that it was made from.

    A config that names `json.speaker`, as the first conversion's did, so goes on working.
    """

    def __init__(self, parent: Snapshot, remade: Collection[str] = (), redrawn: Collection[str] = ()) -> None:
        self._redrawn = sorted(redrawn)
        self._parent, specs = parent, stored_specs(parent.manifest)
        self._specs = {name: field_spec(name, keys) for name, keys in specs.items() if is_tokenised(keys)}
        self._recoveries: dict[str, TextRecovery] = {}
        self._origins: dict[str, list[StoredColumn]] = {}
        """For each name of a column, the places that hold it, with the best first."""
        self._add_raw_text(name for name in self._specs if name in remade)
        for name in parent.fields:
            if name not in self._specs:
                self._add(name, StoredColumn(name))
            elif column := self.only_column(name):
                self._add(name, StoredColumn(name, column))
        for name, keys in specs.items():
            field = parent.fields[name]
            if (field.key_column or not field.in_record) and isinstance(keys.get("from"), str):
                self._add(keys["from"], StoredColumn(name))
            if field.holds_tokens or field.holds_frames:
                self._add(length_column(name), StoredColumn(name, _LENGTH))
        self._add(KEPT_SPLIT, StoredColumn(None, KEPT_SPLIT))
        self._add_raw_text(self._specs)
        used = parent.manifest.conversion.config
        for key, reserved in (("id", ID), ("group", GROUP), ("split", SPLIT)):
            for alias in (reserved, key, used.get(key)):
                if isinstance(alias, str):
                    self._add(alias, StoredColumn(None, f"{key}s"))

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_recoveries": {}}

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    @property
    def names(self) -> list[str]:
        return [name for name in self._origins if not name.startswith("__")]

    def only_column(self, field: str) -> str | None:
        """The source column of a tokenised field that has just one."""
        spec = self._specs.get(field)
        columns = (
            [each for each in spec.raw_columns(field) if each != getattr(spec, "language_from", None)] if spec else []
        )
        return columns[0] if len(columns) == 1 else None

    def origin(self, name: str) -> StoredColumn:
        """The first place that can be read. Refuses text that is neither stored nor exactly recoverable."""
        problems = []
        for origin in self._origins[name]:
            try:
                if origin.field and origin.column not in (None, _LENGTH) and not self._has_raw_text(origin.field):
                    self._recovery(origin.field)
                return origin
            except InexactTextError as problem:
                problems.append(f"only the tokens of {origin.field}, and {problem}")
        raise ConfigError(
            f"The text of {name!r} cannot be recovered exactly: {self._parent} holds {problems[0]}. "
            f"Supply the text with `join`, from a table with the columns id and {name}. Or convert the original "
            "source again with `overwrite: true`, which keeps the encoded audio."
        )

    def read(self, origin: StoredColumn, shard: StoredShard, rows: np.ndarray) -> Column:
        """The values of some of a shard's rows."""
        if origin.column == KEPT_SPLIT:
            splits = shard.labels.splits.take(rows)
            return pc.if_else(pc.is_in(splits, pa.array(self._redrawn, splits.type)), TRAIN, splits)
        if origin.field is None:
            return getattr(shard.labels, str(origin.column)).take(rows)
        records = shard.first_record + rows
        if origin.column == _LENGTH:
            return pa.array(self._parent.column(origin.field)[records].astype(np.int64))
        if origin.column is None:
            column = read_columns(self._parent, [origin.field], records)[origin.field]
            if self._parent.fields[origin.field].is_waveform:
                return [None if record is None else record.tobytes() for record in cells(column)]
            return column
        table: pa.Table | None = shard.raw_text(origin.field)
        if table is None:
            return self._recovery(origin.field).read(records)
        if origin.column not in table.column_names:  # an optional column, which earlier releases did not keep
            return pa.nulls(len(rows), pa.string())
        return table[origin.column].take(rows).combine_chunks()

    def _add(self, name: str, origin: StoredColumn) -> None:
        self._origins.setdefault(name, []).append(origin)

    def _add_raw_text(self, fields: Iterable[str]) -> None:
        for field in fields:
            for column in self._specs[field].raw_columns(field):
                self._add(column, StoredColumn(field, column))

    def _has_raw_text(self, field: str) -> bool:
        return all(field in shard.raw_text for shard in self._parent.manifest.shards)

    def _recovery(self, field: str) -> TextRecovery:
        if field not in self._recoveries:
            self._recoveries[field] = TextRecovery(self._parent, field, self._specs[field])
        return self._recoveries[field]
