"""Cuts the run's steps into tasks for the prefetch threads, and decides what is read together."""

import collections
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxdata.layouts.renderer import Allocate
from jaxdata.pipeline.batcher import Batch, Batcher, Loaded, concatenate
from jaxdata.pipeline.prefetch import THREAD_PREFIX, Tasks, in_worker
from jaxdata.plan.cursor import Cursor
from jaxdata.plan.window import Step, Window

RAMP_STEPS = 32
"""A task grows by one step per so many delivered, so that a short run reads little that it never uses."""
_TASK_BYTES = 8 << 20
_TASK_STEPS = 16
_SPAN_BYTES = 512 << 20
_SPANS_AHEAD = 3


class Delivery(NamedTuple):
    batch: Any
    after: Cursor
    filled: int
    capacity: int
    bytes_read: int


class Maker(NamedTuple):
    batcher: Batcher
    host_rows: Callable[[int], np.ndarray]
    """This host's ascending rows of a global batch with so many."""
    allocate: Allocate
    finish: Callable[[Batch, int], Any]
    """Takes the host's batch and the global number of rows."""

    def deliver(self, step: Step, batch: Batch, bytes_read: int) -> Delivery:
        segments = batch["segment_ids"]
        return Delivery(
            self.finish(batch, step.rows), step.after, int(np.count_nonzero(segments)), segments.size, bytes_read
        )

    def steps_per_task(self, step: Step, done: int) -> int:
        """Small batches share a task, and with it the cost of Python."""
        size = len(self.host_rows(step.rows)) * step.length * self.batcher.position_bytes
        return max(min(_TASK_BYTES // size, _TASK_STEPS, done // RAMP_STEPS), 1)


def by_step(maker: Maker, steps: Iterator[Step]) -> Tasks[list[Delivery]]:
    """Each task reads the records of its own steps."""

    def make(group: list[Step]) -> list[Delivery]:
        rows = [maker.host_rows(step.rows) for step in group]
        loaded, first, deliveries = maker.batcher.load(group, rows), 0, []
        for step, own in zip(group, rows, strict=True):
            batch = maker.batcher.render(loaded, first, len(own), step.length, maker.allocate)
            deliveries.append(maker.deliver(step, batch, 0 if first else len(loaded.placed.data)))
            first += len(own)
        return deliveries

    for group in _groups(maker, steps, lambda step: step):
        yield functools.partial(make, group)


class _Share(NamedTuple):
    """The host's rows of a step that come from one window."""

    step: Step
    rows: np.ndarray
    ends_step: bool


class _Read(NamedTuple):
    share: _Share
    loaded: Future[Loaded]
    first_row: int


def by_window(maker: Maker, steps: Iterator[Step], record_bytes: float) -> Tasks[list[Delivery]]:
    """Under block shuffle: the host's blocks of a window are read at once, ahead of the tasks that use them."""

    def make(group: list[list[_Read]]) -> list[Delivery]:
        deliveries = []
        for reads in group:
            step = reads[0].share.step
            batches = [
                maker.batcher.render(
                    read.loaded.result(), read.first_row, len(read.share.rows), step.length, maker.allocate
                )
                for read in reads
            ]
            size = sum(
                len(read.loaded.result().placed.data) for read in reads if not read.first_row and len(read.share.rows)
            )
            deliveries.append(maker.deliver(step, concatenate(batches), size))
        return deliveries

    executor = ThreadPoolExecutor(_SPANS_AHEAD, f"{THREAD_PREFIX}-read")
    try:
        reads = _read_ahead(maker.batcher, _spans(maker, steps, record_bytes), executor)
        for group in _groups(maker, reads, lambda each: each[0].share.step):
            yield functools.partial(make, group)
    finally:
        # When the steps run out, this runs on a worker, and the last reads are still wanted.
        executor.shutdown(wait=not in_worker(), cancel_futures=not in_worker())


def _groups(maker: Maker, items: Iterator[Any], step_of: Callable[[Any], Step]) -> Iterator[list[Any]]:
    group = []
    for done, item in enumerate(items):
        group.append(item)
        if len(group) >= maker.steps_per_task(step_of(item), done):
            yield group
            group = []
    if group:
        yield group


def _spans(maker: Maker, steps: Iterator[Step], record_bytes: float) -> Iterator[list[_Share]]:
    """The shares of one window, or of as much of it as `_SPAN_BYTES` holds."""
    span: list[_Share] = []
    current: Window | None = None
    size = 0.0
    for step in steps:
        rows, first = maker.host_rows(step.rows), 0
        for number, (window, order) in enumerate(step.pieces, 1):
            if span and (window is not current or size > _SPAN_BYTES):
                yield span
                span, size = [], 0.0
            last, current = number == len(step.pieces), window
            own = rows if len(step.pieces) == 1 else rows[(rows >= first) & (last | (rows < first + len(order)))]
            span.append(_Share(step, own, last))
            size += len(own) * window.examples_per_row * record_bytes
            first += len(order)
    if span:
        yield span


def _read_ahead(batcher: Batcher, spans: Iterator[list[_Share]], executor: ThreadPoolExecutor) -> Iterator[list[_Read]]:
    """Each step's reads. The longer the run has been, the further ahead they start."""
    waiting: collections.deque[_Read] = collections.deque()
    reads: list[_Read] = []
    done = longest = 0
    while True:
        while len(waiting) <= min(done // 16, (_SPANS_AHEAD - 1) * longest) and (span := next(spans, None)):
            loaded = executor.submit(batcher.load, [share.step for share in span], [share.rows for share in span])
            firsts = np.cumsum([0, *(len(share.rows) for share in span)]).tolist()
            waiting.extend(_Read(share, loaded, first) for share, first in zip(span, firsts, strict=False))
            longest = max(longest, len(span))
        if not waiting:
            return
        reads.append(waiting.popleft())
        if reads[-1].share.ends_step:
            yield reads
            reads, done = [], done + 1
