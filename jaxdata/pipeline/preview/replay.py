"""Replays the beginning of a run's plan, and adds up what its steps hold."""

import bisect
import collections
import functools
import itertools
import math

import numpy as np

from jaxdata.history.run import Run
from jaxdata.pipeline.preview.outline import label_counts
from jaxdata.plan.balance import imbalance
from jaxdata.plan.cursor import NEVER, Cursor
from jaxdata.plan.window import Segments, Window

MAX_SEGMENTS, MAX_WINDOWS = 5_000_000, 1000
"""Unless a number of steps is asked for, the replay ends with the window that passes either."""
MAX_RENDERED = 1 << 24
"""Labels are counted in so many positions, and from then on in a sample of each window."""
_RENDERED_PER_WINDOW = 1 << 15
_ENDLESS_STEPS = 100
_STEPS_FOR_IMBALANCE = 100


class Replay:
    """Totals over the first steps of a run, taken window by window. `run` and `cursor` say where it has stopped."""

    def __init__(self, run: Run, steps: int | None) -> None:
        self._first = self.run = run
        self.cursor, self._steps = run.planner.first, steps
        self.positions = self.payload = self._segments = 0
        self.supervised = self.labels = 0.0
        self.sampled = False
        self.shape_steps: collections.Counter[tuple[int, int]] = collections.Counter()
        self.epoch_steps: list[int | None] = [None] * len(run.streams)
        """Per stream, the steps that hold its first epoch."""
        self._last_step, self._last_positions, self._last_shape = -1, 0, (0, 0)
        self.ended = False
        while not self._replay_stage():
            following = self.run.following(self.cursor)
            if following is None:
                self.ended = True
                break
            self.run, self.cursor = following

    @property
    def fill(self) -> float:
        """The share of positions that are not padding. A finished run's last batch does not count."""
        positions = self.positions
        capacity = sum(rows * length * steps for (rows, length), steps in self.shape_steps.items())
        if self.ended and self.cursor.step > 1:
            positions, capacity = positions - self._last_positions, capacity - math.prod(self._last_shape)
        return positions / capacity

    def imbalance(self) -> dict[int, float]:
        """By the number of ranks, the attention cost of the slowest rank over the mean, in the run's first steps."""
        run, whole_steps = self._first, max(self.cursor.step - self.ended, 1)
        steps = itertools.islice(run.steps(run.planner.first), min(whole_steps, _STEPS_FOR_IMBALANCE))
        costs, rows = [step.attention_costs() for step in steps], run.config.batch.rows
        ranks = [2**power for power in range(1, rows.bit_length()) if rows % 2**power == 0]
        return {count: float(np.mean([imbalance(each, count) for each in costs])) for count in ranks}

    def _replay_stage(self) -> bool:
        """Moves the cursor to the end of the stage, or returns True if the replay stops before that."""
        per_step = self.run.planner.cells_per_step
        for window in self.run.planner.windows(self.cursor.window):
            end_of_stage = self.run.next_stage_at(window)
            self._note_epochs(window, end_of_stage)
            if self._steps is None and (enough := self._enough(window)):
                self._steps = max(enough, self._steps_until(window.start.first_cell))
            stop = max(min(self._steps or end_of_stage, end_of_stage), self.cursor.step)
            if window.end > stop * per_step:
                self._add(window, stop * per_step - window.start.first_cell)
                self.cursor = Cursor(stop, window.start)
                return stop == self._steps
            self._add(window, window.order.cells)
            self.cursor = Cursor(self._steps_until(window.end), window.following())
        return False

    def _steps_until(self, cell: int) -> int:
        return -(-cell // self.run.planner.cells_per_step)

    def _enough(self, window: Window) -> int | None:
        """The step at which to stop, once that is known."""
        segments = self._segments + (len(window.rows.segments) if window.rows else 0)
        if segments >= MAX_SEGMENTS or window.start.number >= MAX_WINDOWS:
            return max(self._steps_until(window.end), 1)
        sources = zip(self.epoch_steps, self.run.config.sources, strict=False)
        wanted = [steps for steps, source in sources if source.weight_at(NEVER) != 0]
        if self.run.endless and None not in wanted and not self.run.has_next_stage:
            return max(_ENDLESS_STEPS, *filter(None, wanted))
        return None

    def _note_epochs(self, window: Window, end_of_stage: int) -> None:
        planner = self.run.planner
        for number, place in enumerate(window.after):
            if place.epoch and self.epoch_steps[number] is None and not (place.carried and place.epoch == 1):
                cells = window.order.cells
                if len(planner.streams) > 1:
                    epochs = functools.partial(self._epochs_given, window, number)
                    cells = bisect.bisect_left(range(cells), 1 - 1e-12, key=epochs)
                if (steps := self._steps_until(window.start.first_cell + cells)) <= end_of_stage:
                    self.epoch_steps[number] = steps

    def _epochs_given(self, window: Window, number: int, cells: int) -> float:
        return self.run.epochs_given(window.start, number, window.tallies(cells)[number])

    def _add(self, window: Window, cells: int) -> None:
        """Adds the first so many cells of a window to the totals."""
        planner, rows, order = self.run.planner, window.rows, window.order
        if rows is None or cells <= 0:
            return
        delivered = order.between(0, cells)
        segments, counts = rows.segments_of(delivered)
        positions = rows.positions(segments)
        filled = np.minimum(np.add.reduceat(positions, np.cumsum(counts) - counts), planner.config.batch.length)
        self._segments += len(segments)
        self.positions += int(filled.sum())

        examples = rows.segments[segments]
        sizes, sources = rows.examples.sizes[examples], rows.examples.source[examples]
        sizes = sizes if rows.cuts is None else np.minimum(sizes, positions[:, None])
        for source in filter(None, planner.sources):
            unit_bytes = np.array([source.snapshot.fields[slot.field].unit_bytes for slot in source.layout.slots])
            own = sizes[sources == source.number, : len(unit_bytes)]
            self.payload += int(own.sum(axis=0) @ unit_bytes[: own.shape[1]])

        step = (window.start.first_cell + cells - 1) // planner.cells_per_step
        if order.batch_shapes is None:
            self.shape_steps[planner.shapes[0]] += step - self._last_step
        else:
            self.shape_steps.update(planner.shapes[number] for number in order.batch_shapes[:cells].tolist())
        rows_before = len(order.between(0, max(step * planner.cells_per_step - window.start.first_cell, 0)))
        from_last_window = self._last_positions if self._last_step == step else 0
        self._last_step, self._last_shape = step, planner.shapes[order.shape_at(cells - 1)]
        self._last_positions = from_last_window + int(filled[rows_before:].sum())
        self._count_labels(window, delivered, filled)

    def _count_labels(self, window: Window, delivered: np.ndarray, filled: np.ndarray) -> None:
        rows = window.rows
        assert rows is not None
        budget = max(MAX_RENDERED - (self.positions - int(filled.sum())), _RENDERED_PER_WINDOW)
        count = min(math.ceil(budget / filled.mean()), len(delivered))
        sample = np.linspace(0, len(delivered), count, endpoint=False, dtype=np.int64)
        segments, counts = rows.segments_of(delivered[sample])
        examples = rows.examples.take(rows.segments[segments]).widened()
        sampled = Segments(examples, counts, None if rows.cuts is None else rows.cuts[segments])
        scale = filled.sum() / filled[sample].sum()
        for labels in label_counts(self.run, sampled, int(filled.max())):
            self.supervised += np.count_nonzero(labels) * scale
            self.labels += labels.sum() * scale
        self.sampled |= count < len(delivered)
