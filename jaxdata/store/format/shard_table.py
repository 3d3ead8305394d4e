"""A shard's table: the ids, splits and groups of its records as text, which the index has only as numbers."""

import bisect
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from jaxdata.store.format.manifest import ShardInfo
from jaxdata.store.format.moments import Moments
from jaxdata.store.format.raw_text import read_arrow
from jaxdata.store.io.location import Location

LABELS = ("id", "split", "group")


def read_table(location: Location, shard: ShardInfo) -> pa.Table:
    return read_arrow(location, shard, shard.table)


def with_notes(table: pa.Table, moments: Mapping[str, Moments], sources: Mapping[str, int]) -> pa.Table:
    """The table with the moments of its latents, and the number of its rows from each source."""
    notes = {"moments": json.dumps({name: each.model_dump() for name, each in moments.items()})}
    if len(sources) > 1:
        notes["sources"] = json.dumps(sources)
    return table.replace_schema_metadata(notes)


def moments_of(table: pa.Table) -> dict[str, Moments]:
    return {name: Moments(**each) for name, each in json.loads(table.schema.metadata[b"moments"]).items()}


def sources_of(table: pa.Table, shard: ShardInfo) -> dict[str, int]:
    return json.loads(table.schema.metadata.get(b"sources", "{}")) or {shard.source: shard.count}


def read_row(location: Location, shards: Sequence[ShardInfo], record: int) -> tuple[dict[str, Any], str]:
    """A record's id, split and group, and its source."""
    shard, row = shard_of(shards, record)
    table = read_table(location, shard)
    sources = sources_of(table, shard)
    ends = list(itertools.accumulate(sources.values()))
    return table.select(LABELS).slice(row, 1).to_pylist()[0], list(sources)[bisect.bisect_right(ends, row)]


def shard_of(shards: Sequence[ShardInfo], record: int) -> tuple[ShardInfo, int]:
    """The shard that holds a record, and the record's row in it."""
    for shard in shards:
        if record < shard.count:
            return shard, record
        record -= shard.count
    raise IndexError(record)
