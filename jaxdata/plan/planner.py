"""From a cursor to the steps that follow it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxdata.errors import DataError
from jaxdata.plan import hashing
from jaxdata.plan.balance import balanced_order
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Cursor, Interruption, Place, Shapes, Take, Tally, WindowStart
from jaxdata.plan.examples import Picks, PlannedExamples, joined_in_order
from jaxdata.plan.mixture import Mixture
from jaxdata.plan.modes import MODES, RowLimits
from jaxdata.plan.order import EpochStream, SourceVersion
from jaxdata.plan.row_order import Grid, RowOrder
from jaxdata.plan.rows import PackedRows
from jaxdata.plan.window import Step, Window

DEFAULT_MAX_SEGMENTS = 64

History = Sequence[SourceVersion]
"""The versions of one source, oldest first."""


@dataclasses.dataclass(frozen=True)
class Past:
    """What a saved run's plan depends on, beyond its config and its sources."""

    shapes: Shapes | None = None
    """Bucket shapes, as they were chosen."""
    order_number: int = 0
    """Keys the order of concatenated sources."""
    deleted: Mapping[int, DataError] = dataclasses.field(default_factory=dict)
    """Sources whose dataset is gone, with the error that says so. Another stands in for each, and is never drawn."""
    before_phase: Callable[[int], tuple["Planner", Cursor]] | None = None
    """The plan that a phase took over from, and where it stood."""


class Planner:
    """Stateless and thread-safe: every result follows from its arguments."""

    def __init__(self, config: PipelineConfig, histories: Sequence[History], past: Past | None = None) -> None:
        self.config, self.histories, self._past = config, histories, past or Past()
        self.sources = [history[-1].source for history in histories]
        """The newest of each source, from which records are read."""
        self.deleted = self._past.deleted
        self.streams = self._streams()
        first, self.max_segments = self.sources[0], config.batch.max_segments
        if self.max_segments is None and (first.layout.values or config.random_key):
            self.max_segments = DEFAULT_MAX_SEGMENTS
        self.shapes = self._past.shapes or self._choose_shapes()
        limits = RowLimits(first.capacity, self.max_segments, first.layout.layout.shifted)
        self.mode = MODES[config.batch.mode](config, limits, self.shapes)
        self.ticks_per_step = self.mode.ticks_per_step
        self._mixture = Mixture(config, self.streams, self.mode)
        self._recent: tuple[WindowStart, Window | None] | None = None

    def padded(self) -> "Planner":
        """For the same sources, with one example to a row."""
        batch = self.config.batch.model_copy(update={"mode": "pad"})
        histories = [[SourceVersion(0, source)] for source in self.sources]
        return Planner(self.config.model_copy(update={"batch": batch}), histories)

    @property
    def first(self) -> Cursor:
        return Cursor(0, WindowStart(0, 0, (Place(),) * len(self.streams), (Tally(),) * len(self.sources)))

    @property
    def endless(self) -> bool:
        """Some stream without an end keeps a weight."""
        sources = zip(self.streams, self.config.sources, strict=False)
        return any(stream.epochs is None and source.weight_at(2**63) != 0 for stream, source in sources)

    def window(self, start: WindowStart) -> Window | None:
        """None after the last."""
        recent = self._recent
        if recent is None or recent[0] != start:
            self._recent = recent = None  # a large window need not outlive the planning of the next
            self._recent = recent = start, self._plan(start)
        return recent[1]

    def windows(self, start: WindowStart) -> Iterator[Window]:
        """This one and all that follow."""
        while (window := self.window(start)) is not None:
            yield window
            start = window.following()

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        number, pieces, shape = cursor.step, [], self.shapes[0]
        after = cursor.window
        for window in self.windows(cursor.window):
            after = window.following()
            while True:
                first = max(number * self.ticks_per_step - window.start.tick, 0)
                wanted_end = (number + 1) * self.ticks_per_step - window.start.tick
                if first < (end := min(wanted_end, window.order.ticks)):
                    pieces.append((window, window.order.between(first, end)))
                    shape = self.shapes[window.order.shape_at(first)]
                if end < wanted_end:
                    break  # the step goes on in the next window
                yield self._step(number, shape, pieces, window.start if end < window.order.ticks else after)
                number, pieces = number + 1, []
        if pieces:
            yield self._step(number, shape, pieces, after)

    def forward(self, cursor: Cursor, step: int) -> Iterator[Cursor]:
        """A cursor in each window from this one's on. The last is at `step`, or after the run's last step."""
        for window in self.windows(cursor.window):
            if window.end > step * self.ticks_per_step:
                yield Cursor(step, window.start)
                return
            yield Cursor(max(-(-window.end // self.ticks_per_step), cursor.step), window.following())

    def ticks_into_window(self, cursor: Cursor) -> int:
        return cursor.step * self.ticks_per_step - cursor.window.tick

    def tallies(self, cursor: Cursor) -> tuple[Tally, ...]:
        """What each source gave to the steps before the cursor's."""
        ticks = self.ticks_into_window(cursor)
        window = self.window(cursor.window) if ticks else None
        return cursor.window.tallies if window is None else window.tallies(ticks)

    def interrupted(self, cursor: Cursor) -> tuple[WindowStart, tuple[Place, ...]]:
        """What is left of the cursor's window, in a form that any config can plan again, and the streams after it."""
        start, ticks = cursor.window, self.ticks_into_window(cursor)
        window = self.window(start) if ticks or start.interruptions or start.carried else None
        if window is None:
            return start, start.places
        interruptions = (*start.interruptions, Interruption(self.shapes, start.tick % self.ticks_per_step, ticks))
        left = start._replace(tallies=window.tallies(ticks), takes=window.takes, interruptions=interruptions)
        return left, window.after

    def check_data_exists(self, start: WindowStart) -> None:
        """Refuses unless the run is done with each deleted source, from this window on."""
        step = start.tick // self.ticks_per_step
        for number, error in self.deleted.items():
            in_window = bool(start.takes) and start.takes[number].places > 0
            wanted_later = self.config.sources[number].has_weight_from(step)
            if in_window or (wanted_later and not self.streams[number].finished(start.places[number])):
                raise DataError(f"The run still draws from source {number} at step {step}. {error}")

    def _step(
        self, number: int, shape: tuple[int, int], pieces: list[tuple[Window, np.ndarray]], after: WindowStart
    ) -> Step:
        step = Step(number, *shape, tuple(pieces), Cursor(number + 1, after))
        if self.config.batch.balance:
            return step._replace(placement=balanced_order(step.attention_costs()))
        return step

    def _plan(self, start: WindowStart) -> Window | None:
        self.check_data_exists(start)
        column = start.tick % self.ticks_per_step
        # Examples and rows are as they were when the window was first planned, whatever has changed since.
        shapes = start.interruptions[0].shapes if start.interruptions else self.shapes
        key = hashing.key(self.config.seed, "pools", start.number)
        if start.carried:
            rows = self._carry_over(start.carried, shapes, key)
            return Window(start, (), start.places, rows, self._order_rows(rows, start, column))
        takes, after, rows = self._take_rows(start, shapes, key)
        return Window(start, takes, after, rows, self._order_rows(rows, start, column)) if takes else None

    def _take_rows(
        self, start: WindowStart, shapes: Shapes, key: np.uint64
    ) -> tuple[tuple[Take, ...], tuple[Place, ...], PackedRows | None]:
        """What each stream gives to a window, where each stands after it, and the rows. No take: the run is over."""
        if start.interruptions:
            taken = self._mixture.refill(start.takes, start.places, shapes)
        else:
            taken = self._mixture.fill(*divmod(start.tick, self.ticks_per_step), start.places)
        portions = [each.portion for each in taken if each.portion]
        rows = self.mode.form_rows(portions, shapes[-1][0], key) if portions else None
        return tuple(each.take for each in taken), tuple(each.after for each in taken), rows

    def _order_rows(self, rows: PackedRows | None, start: WindowStart, column: int) -> RowOrder:
        """Of the rows that were not delivered before the window's interruptions."""
        nothing = RowOrder(np.empty(0, np.int64))
        if rows is None:
            return nothing
        key = hashing.key(self.config.seed, "rows", start.number)
        grid, left = Grid(rows, self.config.shuffle.order == "random", key), np.arange(rows.size)
        for shapes, first_column, ticks in (*start.interruptions, Interruption(self.shapes, column, 0)):
            if not len(left):
                return nothing
            order = self.mode.order_rows(grid, left, shapes, first_column)
            left = order.between(ticks, order.ticks)
        return order

    def _carry_over(self, phase: int, shapes: Shapes, key: np.uint64) -> PackedRows | None:
        """The rows for what the plan before this phase had drawn and not delivered, less what has been removed."""
        assert self._past.before_phase is not None
        earlier, cursor = self._past.before_phase(phase)
        window = earlier.window(cursor.window)
        if window is None or window.rows is None:
            return None

        def take_over(examples: PlannedExamples) -> tuple[PlannedExamples, np.ndarray]:
            tables, numbers = [], []
            for number in np.unique(examples.source).tolist():
                history = self.histories[number]
                versions = np.searchsorted([each.first_epoch for each in history], examples.epoch, side="right") - 1
                for version in np.unique(versions[examples.source == number]).tolist():
                    own = np.flatnonzero((examples.source == number) & (versions == version))
                    old = examples.take(own).widened()
                    picks, snapshot = Picks(old.record, old.piece, old.turns), earlier.sources[number].snapshot
                    table, kept = history[version].source.take_over(picks, snapshot, old.epoch, shapes)
                    tables.append(table)
                    numbers.append(own[kept])
            return joined_in_order(tables, numbers), np.sort(np.concatenate(numbers))

        left = window.order.between(min(earlier.ticks_into_window(cursor), window.order.ticks), window.order.ticks)
        return self.mode.carry_over(window.rows, left, take_over, shapes[-1][0], key) if len(left) else None

    def _streams(self) -> list[EpochStream]:
        config = self.config
        if not config.mixed:
            return [EpochStream(self.histories, config.epochs, config.shuffle, config.seed, self._past.order_number)]
        return [
            EpochStream([history], config.source(number).epochs, config.shuffle, config.seed, number)
            for number, history in enumerate(self.histories)
        ]

    def _choose_shapes(self) -> Shapes:
        samples = [stream.sample for number, stream in enumerate(self.streams) if number not in self.deleted]
        longest = max(source.longest for source in self.sources)
        return MODES[self.config.batch.mode].choose_shapes(self.config, samples, longest)
