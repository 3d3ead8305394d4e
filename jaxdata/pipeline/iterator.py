"""A run's batches as a Grain dataset, and its iterator."""

import collections
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdata.errors import ConfigError, Error
from jaxdata.history.resuming import restored
from jaxdata.history.run import Run
from jaxdata.hosts.job import Job
from jaxdata.layouts import LatentStats
from jaxdata.machine import cores
from jaxdata.pipeline import reports, tasks
from jaxdata.pipeline.batcher import Batch
from jaxdata.pipeline.batchers import batcher_of
from jaxdata.pipeline.buffers import Buffers, aligned_bytes
from jaxdata.pipeline.checkpointable import CheckpointableDataset, CheckpointableIterator
from jaxdata.pipeline.damage import SkippedExamples
from jaxdata.pipeline.prefetch import Prefetch
from jaxdata.pipeline.stats import ActivityMeter, Stats
from jaxdata.plan.cursor import Cursor
from jaxdata.store.io.retries import RequestError


@dataclasses.dataclass(frozen=True)
class Options:
    """How a host gets its batches. None of this changes their values."""

    host_rows: Callable[[int], np.ndarray]
    """Gives this host's ascending rows of a global batch with so many."""
    threads: int | None = None
    """The default is one more than there are cores, up to four. With 0, all work happens inside `next`."""
    prefetch: int | None = None
    """The tasks that are made ahead, each a batch or a few. The default is one more than `threads`."""
    finish: Callable[[Batch, int], Any] | None = None
    """Runs on the threads, with the host's batch and the global number of rows."""
    integers: Any = np.int32
    """The type of the arrays of ids."""
    memory: Callable[[int], np.ndarray] = aligned_bytes
    """Allocates so many bytes for batches."""
    job: Job = dataclasses.field(default_factory=Job)
    """The other hosts, which must plan the same batches."""

    def __post_init__(self) -> None:
        if (self.threads or 0) < 0 or (self.prefetch is not None and self.prefetch < 1):
            raise ConfigError(f"Expected threads >= 0 and prefetch >= 1, found {self.threads} and {self.prefetch}.")


class Batches(CheckpointableDataset):
    """One host's rows of each step from `start` on, as a `grain.IterDataset`. `iter` gives a `BatchIterator`."""

    def __init__(self, run: Run, start: Cursor, options: Options, on_run: Callable[[Run], None] | None = None) -> None:
        """`on_run` is told which run an iterator follows: before its first batch, and whenever it is given a state."""
        super().__init__()
        self._on_run = on_run
        self._run, self._start, self._options, self._stride = run, start, options, (0, 1)
        options.job.join(run.state(start))

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Keeps every n-th batch. Grain's `mp_prefetch` calls this in each of its workers."""
        if sequential_slice or sl.stop is not None:
            raise ConfigError("Workers can share a pipeline's batches only in turns. Leave `sequential_slice` off.")
        self._stride = self._stride[0] + (sl.start or 0) * self._stride[1], self._stride[1] * (sl.step or 1)

    def __iter__(self) -> "BatchIterator":
        return BatchIterator(self._run, self._start, self._options, self._stride, self._on_run)


class BatchIterator(CheckpointableIterator):
    """Gives a run's batches, which it makes ahead on threads.

    ```python
    batches = iter(pipeline.host_batches())
    batch = next(batches)
    state = batches.get_state()
    ```

    Its state is that after the last batch taken, whatever has been made ahead. After an error, the next `next` tries
    the same batch again.
    """

    def __init__(
        self,
        run: Run,
        start: Cursor,
        options: Options,
        stride: tuple[int, int],
        on_run: Callable[[Run], None] | None = None,
    ) -> None:
        super().__init__()
        self._on_run = on_run
        self._prefetch: Prefetch[list[tasks.Delivery]] | None = None
        self.run, self._cursor, self._options = run, start, options
        self._offset, self._stride = start.step + stride[0], stride[1]
        self._buffers = Buffers(options.memory)
        self._ready: collections.deque[tasks.Delivery] = collections.deque()
        self._meter, self._totals, self._last = ActivityMeter(), Stats(), (0, 0)
        self._skipped = SkippedExamples(run.config.damaged.skip if run.config.damaged else 0)
        self._starting = True
        """No batch has been taken since the iterator was made or given a state."""
        self._singly_until = 0
        """After a failed read, each step before this one is read by itself, so that only the faulty one fails."""
        self._checked = False
        """The hosts have compared the state that the iterator began at."""

    def __next__(self) -> Any:
        self._assert_not_closed()
        began = time.perf_counter()
        if not self._totals.batches and self._on_run:
            self._on_run(self.run)
        if not self._checked:
            self._checked = self._options.job.check(self.get_state)
        while not self._ready:
            self._refill()
        if self._ready[0].damaged:
            self._skip_damaged(self._ready[0])
        delivery, totals = self._ready.popleft(), self._totals
        totals.batches += 1
        totals.bytes_read += delivery.bytes_read
        totals.positions += delivery.filled
        totals.capacity += delivery.capacity
        if self._starting:
            totals.startup_seconds += time.perf_counter() - began
            self._starting = False
        else:
            totals.wait_seconds += time.perf_counter() - began
        self._last, self._cursor = (delivery.filled, delivery.capacity), delivery.after
        return delivery.batch

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._cursor.step

    def get_state(self) -> dict[str, Any]:
        """Says where the run stands, as JSON for a checkpoint. It is equal on all hosts."""
        return self.run.state(self._cursor)

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from a state, at the cost of planning one window. A state of another run raises `StateError`."""
        run, cursor = restored(self.run, state)
        self._stop()
        self.run, self._cursor = run, cursor
        self._singly_until, self._checked, self._starting = 0, False, True
        if self._on_run:
            self._on_run(run)

    @property
    def statistics(self) -> LatentStats | None:
        """What this run's latents are normalised with."""
        return self.run.statistics

    def stats(self) -> Stats:
        """What this iterator has done and waited for on this host, as flat numbers."""
        totals, made_ahead = self._totals, self._prefetch.finished() if self._prefetch else []
        queued, fill = len(self._ready) + sum(map(len, made_ahead)), totals.positions / max(totals.capacity, 1)
        return dataclasses.replace(totals, queued_batches=queued, fill=fill, **self._meter.totals())

    def shares(self) -> list[reports.Share]:
        """What each source has given to the whole run so far. It costs the planning of one window at most."""
        return reports.shares(self.run.planner, self._cursor)

    def start_prefetch(self) -> None:
        """Begins to make batches before the first `next`, such as while the model compiles."""
        if self._prefetch is not None and not self._prefetch.inherited:
            return
        self._stop()
        options, planner, offset, stride = self._options, self.run.planner, self._offset, self._stride
        maker = tasks.ReadScheduler(
            batcher=batcher_of(self.run, options.integers),
            host_rows=options.host_rows,
            allocate=self._buffers,
            finish=options.finish,
            record_bytes=max(source.bytes_per_example for source in planner.sources if source),
            blocks=self.run.config.shuffle.block is not None,
            singly_until=self._singly_until,
        )
        steps = (step for step in self.run.steps(self._cursor) if (step.number - offset) % stride == 0)
        threads = min(cores() + 1, 4) if options.threads is None else options.threads
        depth = options.prefetch or threads + 1
        self._prefetch = Prefetch(functools.partial(maker.tasks, steps), threads, depth, self._meter.context())
        self._close_prefetch = weakref.finalize(self, self._prefetch.close)

    def close(self) -> None:
        """Ends the threads now. They also end when the iterator is dropped."""
        self._stop()
        super().close()

    def _refill(self) -> None:
        self.start_prefetch()
        assert self._prefetch is not None
        try:
            deliveries = self._prefetch.get()
        except BaseException as error:
            self._stop()
            # The fault may lie in a later step that shares this one's read. Take the next ones singly.
            has_waited = isinstance(error, RequestError) and error.transient
            if isinstance(error, Error) and not has_waited and self.step >= self._singly_until:
                self._singly_until = self.step + tasks.SHARED_STEPS * self._stride
                return
            if isinstance(error, Exception):
                self._options.job.report(error)
            raise
        self._options.job.report(None)
        if deliveries is None:
            self._stop()
            if next_stage := self.run.following(self._cursor):
                self.run, self._cursor = next_stage
                return
            if self._totals.capacity > self._last[1]:
                self._totals.positions -= self._last[0]
                self._totals.capacity -= self._last[1]
                self._last = 0, 0
            raise StopIteration
        self._ready.extend(deliveries)

    def _skip_damaged(self, delivery: tasks.Delivery) -> None:
        try:
            self._skipped.add(delivery.damaged, delivery.after.step - 1)
        except Error as error:
            self._stop()  # so that the next `next` reads the record again
            self._options.job.report(error)
            raise
        self._totals.damaged_examples = len(self._skipped)

    def _stop(self) -> None:
        if self._prefetch is not None:
            self._prefetch = None
            self._close_prefetch()
            self._ready.clear()
