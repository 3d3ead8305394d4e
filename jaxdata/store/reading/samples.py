"""Reading stretches of many stored clips at once, for the threads that fill batches."""

from collections.abc import Sequence

import numpy as np

from jaxdata.audio import stored
from jaxdata.errors import DataError
from jaxdata.store.format.records import FieldRanges, Read
from jaxdata.store.index.columns import look_up
from jaxdata.store.reading.snapshot import Snapshot

_SAMPLE_BYTES = 4
_READ_WHOLE_BYTES = 256 << 10
"""Up to this size, one read of a whole record costs less than finding its stretch first."""


def locate_samples(snapshot: Snapshot, wanted: FieldRanges) -> Read:
    """As `Snapshot.locate` for a mono audio field, but in samples: the read fills its buffer with float32.

    Of a long recording, only its header, a stretch of its table and the blocks of the crop are read.
    """
    field, records = wanted.field, wanted.records
    first = np.zeros(len(records), np.int64) if wanted.first is None else wanted.first
    count = look_up(snapshot.column(field, "samples"), records) - first if wanted.count is None else wanted.count
    places = np.cumsum(count) - count

    def read_into(buffer: np.ndarray) -> None:
        some, samples = count > 0, buffer.view(np.float32)
        outputs = [samples[None, place : place + size] for place, size in zip(places[some], count[some], strict=True)]
        try:
            _decode(snapshot, field, records[some], first[some], count[some], outputs)
        except stored.UndecodableError as error:
            raise DataError(f"{snapshot}, field {field}: {error}") from None

    return Read(_SAMPLE_BYTES * int(count.sum()), [_SAMPLE_BYTES * places], read_into)


def _decode(
    snapshot: Snapshot, field: str, records: np.ndarray, first: np.ndarray, count: np.ndarray, outputs: list[np.ndarray]
) -> None:
    rate = snapshot.fields[field].sample_rate
    assert rate is not None
    sizes = snapshot.column(field)[records].astype(np.int64)
    is_whole = (sizes <= _READ_WHOLE_BYTES) | (2 * count > snapshot.column(field, "samples")[records])
    heads = _read(snapshot, field, records, np.zeros_like(sizes), np.where(is_whole, sizes, stored.HEAD_BYTES))

    def fetch(ranges: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """A range of each record, read only where its head does not hold it."""
        found = [head[start:stop] for head, (start, stop) in zip(heads, ranges, strict=True)]
        starts, stops = np.array(ranges, np.int64).reshape(-1, 2).T
        beyond = np.flatnonzero(~is_whole & (stops > stored.HEAD_BYTES) & (starts < stops) & (stops <= sizes))
        for crop, data in zip(
            beyond, _read(snapshot, field, records[beyond], starts[beyond], stops[beyond]), strict=True
        ):
            found[crop] = data
        return found

    spans = zip(heads, first.tolist(), (first + count).tolist(), strict=True)
    stretches = [stored.Stretch(stored.Header.parse(head), start, stop, rate) for head, start, stop in spans]
    tables = fetch([stretch.table_range() for stretch in stretches])
    blocks = fetch([stretch.data_range(table) for stretch, table in zip(stretches, tables, strict=True)])
    for stretch, table, data, output in zip(stretches, tables, blocks, outputs, strict=True):
        stretch.decode(table, data, output)


def _read(
    snapshot: Snapshot, field: str, records: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> list[np.ndarray]:
    if not len(records):
        return []
    located = snapshot.locate([FieldRanges(field, records, starts, stops - starts)])
    buffer = located.read()
    return [
        buffer[at : at + size] for at, size in zip(located.starts[0].tolist(), (stops - starts).tolist(), strict=True)
    ]
