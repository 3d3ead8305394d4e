"""Keeps the levels that were measured while audio was decoded, so that codes can be audited without their audio.

They lie beside each shard's records as the raw text of a text field does. Derivations so carry them along, and the
fingerprint does not cover them.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import pyarrow as pa

from converters.audio.levels import Levels
from jaxdata.fields import Ragged
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.manifest import ShardInfo
from jaxdata.store.format.raw_text import read_raw_text
from jaxdata.store.io.location import Location

_SCHEMA = pa.schema({name: pa.uint64() if name == "digest" else pa.float32() for name in Levels._fields})


def with_levels(examples: ExampleColumns, levels: Mapping[str, Sequence[Levels | None]]) -> ExampleColumns:
    """`levels` has an entry for each example, by the name of the field. It is None for a clip that was not decoded."""
    columns = dict(examples.columns)
    for name, measured in levels.items():
        column = columns[name]
        assert isinstance(column, Ragged)
        table = pa.Table.from_pylist([{} if each is None else each._asdict() for each in measured], _SCHEMA)
        columns[name] = column._replace(raw_text=table)
    return dataclasses.replace(examples, columns=columns)


def levels_table(location: Location, shard: ShardInfo, field: str) -> pa.Table:
    """A row for each record of the shard, which is null where nothing was measured."""
    table = read_raw_text(location, shard, field)
    return pa.table([pa.nulls(shard.count, each.type) for each in _SCHEMA], _SCHEMA) if table is None else table


def read_levels(location: Location, shard: ShardInfo, field: str) -> list[Levels | None]:
    columns = [column.to_pylist() for column in levels_table(location, shard, field).columns]
    return [None if row[0] is None else Levels(*row) for row in zip(*columns, strict=True)]
