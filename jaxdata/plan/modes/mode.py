"""What the planner asks of a batch mode, with the answers that most modes give."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.row_order import Grid, RowOrder
from jaxdata.plan.rows import PackedRows

WINDOW_STEPS = 32
_BLOCKS_PER_COLUMN = 4

Samples = Callable[[int], list[np.ndarray]]
"""For each stream, the lengths of a fixed random sample of so many examples."""


class RowLimits(NamedTuple):
    capacity: np.ndarray
    """A row's length in the main sequence, and then in each side."""
    max_segments: int | None
    shifted: bool
    """The layout's labels are shifted."""


class Mode(abc.ABC):
    packed: ClassVar[bool] = False
    """A row can hold several examples."""
    cuts_examples: ClassVar[bool] = False
    """An example can run on from one row into the next."""
    shapes_follow_data: ClassVar[bool] = False

    def __init__(self, config: PipelineConfig, limits: RowLimits, shapes: Shapes) -> None:
        self.config, self.limits, self.shapes = config, limits, shapes

    @classmethod
    def choose_shapes(cls, config: PipelineConfig, samples: Samples, longest: int) -> Shapes:
        """The shapes that batches can have. No example is longer than `longest`."""
        return ((config.batch.rows, config.batch.length),)

    @property
    def cells_per_step(self) -> int:
        return self.config.batch.rows

    @abc.abstractmethod
    def examples_per_step(self, mean_length: float) -> float:
        """An estimate, by which windows are sized."""

    def window_steps(self, mean_length: float) -> float:
        """About how many steps a window should have."""
        per_step, block = self.examples_per_step(mean_length), self.config.shuffle.block
        steps = self._steps_to_fill_well(per_step)
        if block:
            return max(steps, 2 * WINDOW_STEPS, self.config.batch.rows * _BLOCKS_PER_COLUMN * block / per_step)
        return steps

    def _steps_to_fill_well(self, examples_per_step: float) -> float:
        """A window's last row is not full, so it needs many. A mixture's windows are short, to follow its weights."""
        rows = 256 if self.config.mixed else 1024
        steps = max(WINDOW_STEPS, rows / self.config.batch.rows)
        return max(min(steps, 2**21 / examples_per_step), 1)

    def trim(
        self, drawn: DrawnExamples, skip: int, most_positions: int | None, is_last: bool
    ) -> tuple[DrawnExamples, int]:
        """What a window can use of a stream's examples, and how many positions that is."""
        return drawn, int(drawn.lengths.sum())

    @abc.abstractmethod
    def form_rows(self, streams: Sequence[DrawnExamples], columns: int, key: np.uint64) -> PackedRows:
        """`columns` is the number of rows in a batch, and `key` seeds any random choice."""

    def order_rows(self, grid: Grid, which: np.ndarray, shapes: Shapes, first_column: int) -> RowOrder:
        """The order in which these rows of a window are delivered."""
        return RowOrder(grid.fill(which, shapes[0][0], first_column))
