"""A window's examples, formed into batch rows."""

from typing import NamedTuple

import numpy as np

from jaxdata.plan.examples import PlannedExamples
from jaxdata.store.format.records import ranges


class PackedRows(NamedTuple):
    """A row is a list of segments. A segment is an example, or in stream mode a cut from one."""

    examples: PlannedExamples
    segments: np.ndarray
    """Row by row, the number in `examples` of each segment's example."""
    starts: np.ndarray
    """Where each row's segments begin, and the last row's end."""
    cuts: np.ndarray | None = None
    """In stream mode, `[segments, 2]`: the first and the end token of its example that each segment holds."""
    lanes: np.ndarray | None = None
    """Under block shuffle, each row's lane. The rows of a lane come from the same few blocks."""

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def positions(self, segments: np.ndarray | slice) -> np.ndarray:
        if self.cuts is None:
            return self.examples.lengths[self.segments[segments], 0].astype(np.int64, copy=False)
        return self.cuts[segments, 1] - self.cuts[segments, 0]

    def segments_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The segments of these rows, and how many each has."""
        counts = self.starts[rows + 1] - self.starts[rows]
        return ranges(self.starts[rows], counts), counts


def interleaved(counts: list[int]) -> np.ndarray:
    """An order of several lists, laid end to end, in which each is spread evenly and keeps its own order."""
    return np.argsort(np.concatenate([(np.arange(count) + 0.5) / count for count in counts]), kind="stable")
