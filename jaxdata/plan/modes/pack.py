"""Pack mode: as many whole examples to a row as fill it."""

import math
from collections.abc import Sequence

import numpy as np

from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.modes.blending import blend
from jaxdata.plan.modes.mode import Mode
from jaxdata.plan.modes.packing import pack
from jaxdata.plan.rows import PackedRows


class PackMode(Mode):
    packed = True

    def examples_per_step(self, mean_length: float) -> float:
        batch = self.config.batch
        return batch.rows * min(batch.length / mean_length, self.limits.max_segments or math.inf)

    def form_rows(self, streams: Sequence[DrawnExamples], columns: int, key: np.uint64) -> PackedRows:
        shuffle, capacity = self.config.shuffle, self.limits.capacity
        blended = blend([each.examples for each in streams], shuffle, int(capacity[0]), columns, key)
        lengths = blended.examples.lengths
        lengths = np.ascontiguousarray(
            lengths if blended.order is None else lengths.take(blended.order, axis=0), np.int32
        )
        max_segments = self.limits.max_segments or len(lengths)
        segments, starts = pack(lengths, blended.lane_starts, capacity, max_segments, shuffle.order != "random")
        return blended.rows(segments, starts.astype(np.int64))
