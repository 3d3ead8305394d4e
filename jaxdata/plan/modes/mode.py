"""What the planner asks of a batch mode, with the answers that most modes give."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.draw import Draw, Portion
from jaxdata.plan.examples import PlannedExamples
from jaxdata.plan.row_order import Grid, RowOrder
from jaxdata.plan.rows import PackedRows

WINDOW_STEPS = 32
_BLOCKS_PER_COLUMN = 4

Sample = Callable[[int], np.ndarray]
"""The lengths of a fixed random sample of so many examples."""
TakeOver = Callable[[PlannedExamples], tuple[PlannedExamples, np.ndarray]]
"""Those of some examples that survive a change of the run, planned anew, and their numbers among the old ones."""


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
    def choose_shapes(cls, config: PipelineConfig, samples: Sequence[Sample], longest: int) -> Shapes:
        """`samples` has one for each stream, and no example is longer than `longest`."""
        return ((config.batch.rows, config.batch.length),)

    @property
    def ticks_per_step(self) -> int:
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

    def trim(self, draw: Draw, skip: int, most_positions: int | None, is_last: bool) -> tuple[Draw, int]:
        """What a window can use of a stream's examples, and how many positions that is."""
        return draw, int(draw.lengths.sum())

    @abc.abstractmethod
    def form_rows(self, portions: Sequence[Portion], columns: int, key: np.uint64) -> PackedRows:
        """`columns` is the number of rows in a batch, and `key` seeds any random choice."""

    def order_rows(self, grid: Grid, which: np.ndarray, shapes: Shapes, first_column: int) -> RowOrder:
        """The order in which these rows of a window are delivered."""
        return RowOrder(grid.fill(which, shapes[0][0], first_column))

    def carry_over(
        self, rows: PackedRows, which: np.ndarray, take_over: TakeOver, columns: int, key: np.uint64
    ) -> PackedRows | None:
        """New rows for what these rows still hold after examples were removed. None: nothing."""
        segments, _ = rows.segments_of(which)
        examples, _ = take_over(rows.examples.take(np.sort(rows.segments[segments])))
        if not examples.size:
            return None
        sources = np.unique(examples.source) if self.config.mixed else ()
        by_stream = [examples.take(np.flatnonzero(examples.source == source)) for source in sources] or [examples]
        return self.form_rows([Portion(each) for each in by_stream], columns, key)
