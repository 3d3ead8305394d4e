"""Plans the steps that follow a cursor, a window at a time."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata.errors import ConfigError, Error
from jaxdata.plan import hashing
from jaxdata.plan.balance import balanced_order
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Cursor, Place, Shapes, Tally, WindowStart
from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.mixture import Mixture, for_each
from jaxdata.plan.modes import MODES, RowLimits
from jaxdata.plan.order import Stream, streams_of
from jaxdata.plan.row_order import Grid, RowOrder
from jaxdata.plan.rows import PackedRows
from jaxdata.plan.source import BoundSource
from jaxdata.plan.threads import plan_threads
from jaxdata.plan.window import Step, Window

DEFAULT_MAX_SEGMENTS = 64
_LARGE_WINDOW = 1 << 16
"""After a window of so many examples, the next one is planned ahead on a thread."""
_STEPS_BEFORE_PLANNING_AHEAD = 6


class Planner:
    """Plans one phase of a run. It is thread-safe, and every result follows from its arguments.

    A source whose dataset is gone is None, and its stream must not be drawn from. `shapes` are those that an earlier
    planner of this phase chose.
    """

    def __init__(
        self,
        config: PipelineConfig,
        sources: Sequence[BoundSource | None],
        streams: Sequence[Stream],
        shapes: Shapes | None = None,
    ) -> None:
        self.config, self.sources, self.streams = config, sources, streams
        first, self.max_segments = next(filter(None, sources)), config.batch.max_segments
        if self.max_segments is None and (first.layout.values or config.random_key):
            self.max_segments = DEFAULT_MAX_SEGMENTS
        self.shapes = shapes or self._choose_shapes()
        limits = RowLimits(first.capacity, self.max_segments, first.layout.layout.shifted)
        self.mode = MODES[config.batch.mode](config, limits, self.shapes)
        self.cells_per_step = self.mode.cells_per_step
        gone = [number for number, source in enumerate(sources) if source is None and config.mixed]
        self.mixture = Mixture(config, streams, self.mode, gone)
        self._recent: tuple[WindowStart, Window | None] | None = None

    def check(self) -> None:
        """Refuses keys that have no effect, and opens each source's first pool to refuse what is wrong there."""
        config = self.config
        if config.mix.temperature is not None and len(config.sources) == 1:
            raise ConfigError("`mix.temperature` sets the shares of two sources or more, and there is one. Remove it.")
        if config.batch.max_segments and not self.mode.packed:
            raise ConfigError(f"`batch.max_segments` is for `mode: pack`, found `mode: {config.batch.mode}`.")
        for_each(lambda stream: stream.check(), self._present_streams())

    def padded(self) -> "Planner":
        """A planner for the same sources, with one example to a row."""
        config = self.config.with_batch(mode="pad")
        return Planner(config, self.sources, streams_of(config, list(filter(None, self.sources))))

    @property
    def first(self) -> Cursor:
        return Cursor(0, WindowStart(0, 0, (Place(),) * len(self.streams), (Tally(),) * len(self.sources)))

    def window(self, start: WindowStart) -> Window | None:
        """The window that begins here, or None after the last. The latest one is kept."""
        recent = self._recent
        if recent is None or recent[0] != start:
            self._recent = recent = None  # a large window need not outlive the planning of the next
            self._recent = recent = start, self.plan_window(start)
        return recent[1]

    def plan_window(self, start: WindowStart) -> Window | None:
        """Draws the examples of the window that begins here, and plans it. None means that the run is over."""
        filled = self.mixture.fill(*divmod(start.first_cell, self.cells_per_step), start.places)
        return None if filled is None else self.window_of(start, *filled)

    def window_of(self, start: WindowStart, drawn: Sequence[DrawnExamples], after: tuple[Place, ...]) -> Window:
        """Forms a window's examples into rows, and puts the rows in order."""
        if not drawn:
            return Window(start, after, None, RowOrder(np.empty(0, np.int64)))
        rows = self.mode.form_rows(drawn, self.shapes[-1][0], self.rows_key(start))
        column = start.first_cell % self.cells_per_step
        order = self.mode.order_rows(self.grid(start, rows), np.arange(rows.size), self.shapes, column)
        return Window(start, after, rows, order)

    def rows_key(self, start: WindowStart) -> np.uint64:
        """Seeds the choices that are made as a window's rows are formed."""
        return hashing.key(self.config.seed, "pools", start.number)

    def grid(self, start: WindowStart, rows: PackedRows) -> Grid:
        """The grid that deals a window's rows out to its steps."""
        return Grid(rows, self.config.shuffle.order == "random", hashing.key(self.config.seed, "rows", start.number))

    def windows(self, start: WindowStart) -> Iterator[Window]:
        """The window that begins here, and all that follow it."""
        while (window := self.window(start)) is not None:
            yield window
            start = window.following()

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """The cursor's step and all that follow. A long run plans its large windows ahead, so that none waits."""
        number, pieces, shape = cursor.step, [], self.shapes[0]
        after = cursor.window
        with plan_threads(1) as submit:
            window = self.window(after)
            while window is not None:
                after, ahead = window.following(), None
                is_large = window.rows is not None and window.rows.examples.size >= _LARGE_WINDOW
                while True:
                    if is_large and ahead is None and number >= cursor.step + _STEPS_BEFORE_PLANNING_AHEAD:
                        ahead = submit(self._plan_ahead, after)
                    first = max(number * self.cells_per_step - window.start.first_cell, 0)
                    wanted_end = (number + 1) * self.cells_per_step - window.start.first_cell
                    if first < (end := min(wanted_end, window.order.cells)):
                        pieces.append((window, window.order.between(first, end)))
                        shape = self.shapes[window.order.shape_at(first)]
                    if end < wanted_end:
                        break  # the step goes on in the next window
                    yield self._step(number, shape, pieces, window.start if end < window.order.cells else after)
                    number, pieces = number + 1, []
                window = self.window(after) if ahead is None else ahead.result()
        if pieces:
            yield self._step(number, shape, pieces, after)

    def cells_into_window(self, cursor: Cursor) -> int:
        """How many of its window's cells lie before the cursor's step."""
        return cursor.step * self.cells_per_step - cursor.window.first_cell

    def tallies(self, cursor: Cursor) -> tuple[Tally, ...]:
        """What each source gave to the steps before the cursor's."""
        cells = self.cells_into_window(cursor)
        window = self.window(cursor.window) if cells else None
        return cursor.window.tallies if window is None else window.tallies(cells)

    def _step(
        self, number: int, shape: tuple[int, int], pieces: list[tuple[Window, np.ndarray]], after: WindowStart
    ) -> Step:
        step = Step(number, *shape, tuple(pieces), Cursor(number + 1, after))
        if self.config.batch.balance:
            return step._replace(placement=balanced_order(step.attention_costs()))
        return step

    def _plan_ahead(self, start: WindowStart) -> Window | None:
        """Also opens the pool that follows the window, since the window may be a short one at the end of a pool."""
        window = self.window(start)
        if window is not None and len(self.streams) == 1:
            with contextlib.suppress(Error):  # it is raised again at its own step
                self.streams[0].places_left(window.after[0], True, 1)
        return window

    def _present_streams(self) -> list[Stream]:
        return [
            stream
            for stream, source in zip(self.streams, self.sources, strict=False)
            if source or not self.config.mixed
        ]

    def _choose_shapes(self) -> Shapes:
        def samples(count: int) -> list[np.ndarray]:
            return for_each(lambda stream: stream.sample(count), self._present_streams())

        longest = max(source.longest for source in self.sources if source)
        return MODES[self.config.batch.mode].choose_shapes(self.config, samples, longest)
