"""Cuts the run's steps into reads, and into tasks for the prefetch threads.

A task reads the examples of a few steps and then lays them out, while their bytes are still in the processor's cache.
Under block shuffle a block is spread over all steps of a window, so there the host's share of a whole window is one
read, which runs ahead on a thread of its own. Tasks and read-ahead grow with the run, so the first batch is quick and a
short run reads little that it never uses.

A planned step refers to its window, which has the rows of all hosts. The host's own are taken out of it at once, so
that memory follows the host's rows.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdata.pipeline.batcher import Batch, Batcher, Loaded, concatenate
from jaxdata.pipeline.buffers import ReadBuffers
from jaxdata.pipeline.damage import DamagedExample
from jaxdata.pipeline.prefetch import READ_THREADS, Demand, Submit, Tasks
from jaxdata.pipeline.stats import timed
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.window import Segments, Step, gather

_TASK_BYTES, _TASK_STEPS = 80 << 20, 48
"""Steps share a task, and with it the cost of Python and of passing between threads. These are the limits under full
demand. For a consumer that never waits they are a sixteenth, so that few batches take up host or device memory."""
_WINDOW_BYTES = 512 << 20
_SMALL_WINDOW_ROWS = 128

SHARED_STEPS = _TASK_STEPS
"""Without block shuffle, a fault fails no step that lies further than this before its own."""


class Delivery(NamedTuple):
    """A finished batch, with what the iterator counts of it."""

    batch: Any
    after: Cursor
    """Where the run stands once this batch is taken."""
    filled: int
    capacity: int
    bytes_read: int
    damaged: list[DamagedExample]


class _StepRows(NamedTuple):
    """Some of the host's rows of a step: all of them, except under block shuffle where a step spans windows."""

    step: Step
    rows: np.ndarray
    ends_step: bool


class _LoadedRows(NamedTuple):
    """A share whose step no longer has its pieces, and the read in which its rows begin at `first_row`."""

    share: _StepRows
    loaded: Callable[[], Loaded]
    first_row: int


class ReadScheduler(NamedTuple):
    """Makes the tasks that deliver one host's batches."""

    batcher: Batcher
    host_rows: Callable[[int], np.ndarray]
    """This host's ascending rows of a global batch with so many."""
    allocate: Callable[[int, np.dtype], np.ndarray]
    finish: Callable[[Batch, int], Any] | None
    """Takes the host's batch and the global number of rows."""
    record_bytes: float
    """About what an example reads."""
    blocks: bool
    """Whether the run uses block shuffle."""
    singly_until: int
    """Steps before this one share no task, and without block shuffle no read."""

    def tasks(self, steps: Iterator[Step], submit: Submit, demand: Demand) -> Tasks[list[Delivery]]:
        return self._tasks_after_reads(steps, submit, demand) if self.blocks else self._tasks_that_read(steps, demand)

    def _tasks_that_read(self, steps: Iterator[Step], demand: Demand) -> Tasks[list[Delivery]]:
        buffers = ReadBuffers()
        for shares in self._neighbouring_steps(steps, demand):
            load = functools.partial(self.batcher.load_examples, *_take_rows(shares), buffers)
            reads = _sharing(functools.cache(load), shares)
            yield functools.partial(self._deliver_all, [[each] for each in reads])

    def _neighbouring_steps(self, steps: Iterator[Step], demand: Demand) -> Iterator[list[_StepRows]]:
        shares: list[_StepRows] = []
        size = 0.0
        for done, step in enumerate(steps):
            rows = self.host_rows(step.rows)
            shares.append(_StepRows(step, rows, True))
            size += self._batch_bytes(step) + len(rows) * step.pieces[0][0].examples_per_row * self.record_bytes
            full = len(shares) >= min(done // 4, _most_steps(size / len(shares), demand))
            # A task holds on to its steps' windows, and only those of a small dataset take next to no memory.
            leaves_a_window = step.pieces[-1][0] is not shares[0].step.pieces[0][0]
            is_small = all(window.rows and window.rows.size <= _SMALL_WINDOW_ROWS for window, _ in step.pieces)
            if full or (leaves_a_window and not is_small) or step.number < self.singly_until:
                yield shares
                shares, size = [], 0.0
        if shares:
            yield shares

    def _tasks_after_reads(self, steps: Iterator[Step], submit: Submit, demand: Demand) -> Tasks[list[Delivery]]:
        task: list[list[_LoadedRows]] = []
        for done, reads in enumerate(self._read_ahead(self._windows(steps), submit)):
            task.append(reads)
            step = reads[0].share.step
            most = min(done // 32, _most_steps(self._batch_bytes(step), demand))
            if len(task) >= most or step.number < self.singly_until:
                yield functools.partial(self._deliver_all, task)
                task = []
        if task:
            yield functools.partial(self._deliver_all, task)

    def _windows(self, steps: Iterator[Step]) -> Iterator[list[_StepRows]]:
        """The host's rows, a window at a time."""
        shares: list[_StepRows] = []
        current, size = None, 0.0
        for step in steps:
            rows, first = self.host_rows(step.rows), 0
            for number, (window, order) in enumerate(step.pieces, 1):
                if shares and (window is not current or size > _WINDOW_BYTES):
                    yield shares
                    shares, size = [], 0.0
                last, current = number == len(step.pieces), window
                own = rows if len(step.pieces) == 1 else rows[(rows >= first) & (last | (rows < first + len(order)))]
                shares.append(_StepRows(step, own, last))
                size += len(own) * window.examples_per_row * self.record_bytes
                first += len(order)
        if shares:
            yield shares

    def _read_ahead(self, windows: Iterator[list[_StepRows]], submit: Submit) -> Iterator[list[_LoadedRows]]:
        """Each step's shares, with their reads begun."""
        waiting: collections.deque[_LoadedRows] = collections.deque()
        of_step: list[_LoadedRows] = []
        buffers, done, longest = ReadBuffers(), 0, 0
        while True:
            ahead = min(done // 16, (READ_THREADS - 1) * longest)
            while len(waiting) <= ahead and (shares := next(windows, None)):
                read = submit(self.batcher.load_examples, *_take_rows(shares), buffers)
                waiting += _sharing(read, shares)
                longest = max(longest, len(shares))
            if not waiting:
                return
            of_step.append(waiting.popleft())
            if of_step[-1].share.ends_step:
                yield of_step
                of_step, done = [], done + 1

    def _batch_bytes(self, step: Step) -> int:
        return len(self.host_rows(step.rows)) * self.batcher.row_bytes(step.length)

    def _deliver_all(self, steps: list[list[_LoadedRows]]) -> list[Delivery]:
        for shares in steps:
            for each in shares:
                each.loaded()  # so that reading does not count as layout
        with timed("layout"):
            deliveries = [self._deliver(shares) for shares in steps]
        if self.finish is None:
            return deliveries
        with timed("transfer"):
            return [
                each._replace(batch=self.finish(each.batch, shares[0].share.step.rows))
                for each, shares in zip(deliveries, steps, strict=True)
            ]

    def _deliver(self, shares: list[_LoadedRows]) -> Delivery:
        step, pieces, damaged = shares[0].share.step, [], []
        filled = rows = bytes_read = 0
        for share, load, first_row in shares:
            loaded, count = load(), len(share.rows)
            pieces.append(self.batcher.render(loaded, first_row, count, step.length, self.allocate, check_damage=False))
            filled, rows = filled + loaded.filled(first_row, count), rows + count
            damaged += loaded.damaged_in(first_row, count)
            if first_row == 0 and count:
                bytes_read += loaded.size
        return Delivery(concatenate(pieces), step.after, filled, rows * step.length, bytes_read, damaged)


def _most_steps(step_bytes: float, demand: Demand) -> int:
    """How many steps of this size one task may have."""
    return int(demand.level * min(_TASK_BYTES / step_bytes, _TASK_STEPS))


def _take_rows(shares: list[_StepRows]) -> Segments:
    """The shares' examples. Each share then lets go of its windows."""
    segments = gather([share.step for share in shares], [share.rows for share in shares])
    shares[:] = [share._replace(step=share.step._replace(pieces=())) for share in shares]
    return segments


def _sharing(load: Callable[[], Loaded], shares: list[_StepRows]) -> list[_LoadedRows]:
    """Tells each share where its rows begin, in a read that holds them end to end."""
    reads, first_row = [], 0
    for share in shares:
        reads.append(_LoadedRows(share, load, first_row))
        first_row += len(share.rows)
    return reads
