"""Replays the beginning of a run's plan, and adds up what its steps hold."""

import bisect
import itertools
import math

import numpy as np

from jaxdata.pipeline.pipeline import Pipeline
from jaxdata.pipeline.preview.outline import label_counts
from jaxdata.plan.balance import imbalance
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.window import Segments, Window

MAX_SEGMENTS, MAX_WINDOWS = 5_000_000, 1000
"""Unless a number of steps is asked for, the replay ends with the window that passes either."""
MAX_RENDERED = 1 << 24
"""Labels are counted in so many positions, and from then on in a sample of each window."""
_RENDERED_PER_WINDOW = 1 << 15
_ENDLESS_STEPS = 100
_STEPS_FOR_IMBALANCE = 100


class Replay:
    """Totals over the first steps of a run, taken window by window."""

    def __init__(self, pipeline: Pipeline, steps: int | None) -> None:
        self._pipeline = pipeline
        self._planner = planner = pipeline.run.planner
        self.positions = self.payload = self._segments = 0
        self.supervised = self.labels = 0.0
        self.sampled = False
        self.shape_steps = np.zeros(len(planner.shapes), np.int64)
        self.epoch_steps: list[int | None] = [None] * len(planner.streams)
        """Per stream, the steps that hold its first epoch."""
        self._last_step, self._last_positions, self._last_shape = -1, 0, 0
        self._unit_bytes = [
            np.array([source.snapshot.fields[slot.field].unit_bytes for slot in source.layout.slots])
            for source in planner.sources
        ]
        self.ended, self.cursor = self._replay(steps)

    @property
    def fill(self) -> float:
        """Without a finished run's last batch."""
        capacities = np.prod(self._planner.shapes, axis=1)
        positions, capacity = self.positions, int(capacities @ self.shape_steps)
        if self.ended and self.cursor.step > 1:
            positions, capacity = positions - self._last_positions, capacity - int(capacities[self._last_shape])
        return positions / capacity

    def imbalance(self) -> dict[int, float]:
        """For each power of two of ranks: the attention cost of a step's slowest, over the mean. Of the first steps."""
        planner = self._planner
        whole_steps = max(self.cursor.step - self.ended, 1)
        steps = itertools.islice(planner.steps(planner.first), min(whole_steps, _STEPS_FOR_IMBALANCE))
        costs, rows = [step.attention_costs() for step in steps], planner.config.batch.rows
        ranks = [2**power for power in range(1, rows.bit_length()) if rows % 2**power == 0]
        return {count: float(np.mean([imbalance(each, count) for each in costs])) for count in ranks}

    def _replay(self, steps: int | None) -> tuple[bool, Cursor]:
        """Returns whether the run has ended, and where the replay stops."""
        planner, cursor = self._planner, self._planner.first
        for window in planner.windows(cursor.window):
            self._note_epochs(window)
            if steps is None and (enough := self._enough(window)):
                steps = max(enough, self._steps_until(window.start.first_cell))
            if steps is not None and window.end > steps * planner.cells_per_step:
                self._add(window, steps * planner.cells_per_step - window.start.first_cell)
                return False, Cursor(steps, window.start)
            self._add(window, window.order.cells)
            cursor = Cursor(self._steps_until(window.end), window.following())
        return True, cursor

    def _steps_until(self, cell: int) -> int:
        return -(-cell // self._planner.cells_per_step)

    def _enough(self, window: Window) -> int | None:
        """The step at which to stop, once that is known."""
        planner = self._planner
        segments = self._segments + (len(window.rows.segments) if window.rows else 0)
        if segments >= MAX_SEGMENTS or window.start.number >= MAX_WINDOWS:
            return max(self._steps_until(window.end), 1)
        wanted = [
            steps
            for steps, source in zip(self.epoch_steps, planner.config.sources, strict=False)
            if source.weight_at(2**63) != 0
        ]
        if planner.endless and None not in wanted:
            return max(_ENDLESS_STEPS, *filter(None, wanted))
        return None

    def _note_epochs(self, window: Window) -> None:
        planner = self._planner
        for number, place in enumerate(window.after):
            if place.epoch and self.epoch_steps[number] is None:
                cells, count = window.order.cells, planner.sources[number].count
                if len(planner.streams) > 1:
                    cells = bisect.bisect_left(range(cells), count, key=lambda n: window.tallies(n)[number].examples)
                self.epoch_steps[number] = self._steps_until(window.start.first_cell + cells)

    def _add(self, window: Window, cells: int) -> None:
        """The first so many cells of a window."""
        planner, rows, order = self._planner, window.rows, window.order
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
        for number, unit_bytes in enumerate(self._unit_bytes):
            own = sizes[sources == number, : len(unit_bytes)]
            self.payload += int(own.sum(axis=0) @ unit_bytes[: own.shape[1]])

        step = (window.start.first_cell + cells - 1) // planner.cells_per_step
        if order.batch_shapes is None:
            self.shape_steps[0] = step + 1
        else:
            self.shape_steps += np.bincount(order.batch_shapes[:cells], minlength=len(planner.shapes))
        rows_before = len(order.between(0, max(step * planner.cells_per_step - window.start.first_cell, 0)))
        from_last_window = self._last_positions if self._last_step == step else 0
        self._last_step, self._last_shape = step, order.shape_at(cells - 1)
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
        for labels in label_counts(self._pipeline, sampled, int(filled.max())):
            self.supervised += np.count_nonzero(labels) * scale
            self.labels += labels.sum() * scale
        self.sampled |= count < len(delivered)
