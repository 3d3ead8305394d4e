"""Pad mode: one example to a row."""

from collections.abc import Sequence

import numpy as np

from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.modes.blending import blend
from jaxdata.plan.modes.mode import Mode
from jaxdata.plan.rows import PackedRows


class PadMode(Mode):
    def examples_per_step(self, mean_length: float) -> float:
        return self.config.batch.rows

    def form_rows(self, streams: Sequence[DrawnExamples], columns: int, key: np.uint64) -> PackedRows:
        blended = blend([each.examples for each in streams], self.config.shuffle, None, columns, key)
        count = blended.examples.size
        return blended.rows(np.arange(count), np.arange(count + 1))
