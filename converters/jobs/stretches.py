"""Reading a stretch of a unit that has no places to seek to, such as a compressed tar or one parquet row group."""

import math
from collections.abc import Callable, Iterator

from converters.jobs.tasks import UnitStretch
from converters.reading.reader import Unit
from converters.reading.rows import Rows


class UnitCursor:
    """Reads one unit from its start, and gives out stretches of it in ascending order.

    A worker keeps its cursor from task to task. It so reads the unit once, however many of the stretches are its own.
    The rows of a batch are taken to be of equal size, which gives every worker the same borders.
    """

    def __init__(self, unit: Unit, batches: Iterator[Rows], audio_files: Callable[[Rows], list[str]]) -> None:
        self._unit = unit.files, unit.name, unit.piece
        self._batches, self._audio_files = batches, audio_files
        self._batch = next(batches, None)
        self._batch_start = 0
        self._passed: float = 0

    def reaches(self, unit: Unit, stretch: UnitStretch) -> bool:
        return self._unit == (unit.files, unit.name, unit.piece) and self._passed <= stretch.start

    def read(self, stretch: UnitStretch) -> Iterator[Rows]:
        stop = self._passed = math.inf if stretch.stop is None else stretch.stop
        while self._batch is not None and self._batch_start < stop:
            rows = self._batch
            first, end = self._rows_before(rows, stretch.start), self._rows_before(rows, stop)
            if first < end:
                yield rows.slice(first, end)
            if end < len(rows):
                return
            self._batch_start += rows.size
            self._batch = next(self._batches, None)

    def _rows_before(self, rows: Rows, byte: float) -> int:
        """How many of the batch's rows begin before this byte. The segments of one recording stay together."""
        if byte <= self._batch_start:
            return 0
        if byte >= self._batch_start + rows.size:
            return len(rows)
        count = math.ceil((byte - self._batch_start) * len(rows) / rows.size)
        recording = self._audio_files(rows.slice(count - 1, count))
        while recording and count < len(rows) and self._audio_files(rows.slice(count, count + 1)) == recording:
            count += 1
        return count
