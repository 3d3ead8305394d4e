"""What `verify` checks of the index and of single records."""

from collections.abc import Callable

import numpy as np

from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot, open_index

_BYTES_AT_ONCE = 64 << 20


def index_checks(location: Location, manifest: Manifest, deep: bool) -> list[Callable[[], object]]:
    """Functions that each raise a `DataError` if some files of the index are missing or cut, or with `deep` changed."""
    return open_index(location, manifest).checks(deep)


def damaged_records(snapshot: Snapshot, shard_number: int) -> list[int]:
    """Reads a shard's records, and returns those that do not match their digests. A missing or cut file raises."""
    first, shard = snapshot.shard_starts[shard_number], snapshot.manifest.shards[shard_number]
    fields = [name for name, field in snapshot.fields.items() if field.in_record]
    damaged = []
    for records in np.array_split(first + np.arange(shard.count), min(shard.size // _BYTES_AT_ONCE + 1, shard.count)):
        try:
            snapshot.locate([FieldRanges(name, records) for name in fields]).read()
        except DamagedRecordsError as error:
            damaged += error.records.tolist()
    return damaged
