"""The trials themselves, which are the same for JAX and torch."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxdata.checkup.workload import RANKS, TrialSize, Workload
from jaxdata.pipeline.pipeline import Pipeline

_WAIT_TARGET = 0.005
_WARM_UP_STEPS = 3
_HELD_BATCHES = 12
"""More than are made ahead, so that later batches are written while these are still in use."""


class Framework(Protocol):
    """What the trials need of JAX or of torch."""

    name: str
    device: str
    """The devices in words, such as "4 x TPU v5"."""
    accelerated: bool

    def batches(self, pipeline: Pipeline) -> Iterable[dict[str, Any]]:
        """The pipeline's batches on the device."""

    def to_numpy(self, array: Any) -> np.ndarray: ...

    def training_step(self, pipeline: Pipeline, size: TrialSize) -> Callable[[dict[str, Any]], float]:
        """A function that updates a transformer on a batch, and returns when the device has finished."""

    def attention(self, rows: int, length: int) -> Callable[[np.ndarray], None]:
        """A function that attends within the documents of these segment ids, skipping the work between them."""


class Result(NamedTuple):
    """One line of the report."""

    trial: str
    found: str
    verdict: str = ""
    """One of "ok", "slow" or "FAILED", or nothing for a plain measurement."""


def run_trials(framework: Framework, workload: Workload) -> Iterator[Result]:
    yield compare_with_host(framework, workload)
    yield time_waiting(framework, workload)
    yield time_balancing(framework, workload)


def compare_with_host(framework: Framework, workload: Workload) -> Result:
    """Odd batches are dropped at once, which frees their buffers. Even ones are kept, and read only much later."""
    pipeline, steps = workload.long_rows(), 2 * workload.size.steps
    kept: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
    wrong = []

    def compare(step: int, batch: dict[str, Any]) -> None:
        expected = pipeline.batch_at(step)
        if not all(np.array_equal(framework.to_numpy(batch[name]), expected[name]) for name in expected):
            wrong.append(step)

    for step, batch in enumerate(itertools.islice(framework.batches(pipeline), steps)):
        if step % 2:
            compare(step, batch)
        else:
            kept.append((step, batch))
        if len(kept) > _HELD_BATCHES:
            compare(*kept.popleft())
    while kept:
        compare(*kept.popleft())
    found = f"{steps - len(wrong)} of {steps} batches"
    return Result("Device batches equal host batches", found, "FAILED" if wrong else "ok")


def time_waiting(framework: Framework, workload: Workload) -> Result:
    """The device is idle during each `next` here, so a loop that runs ahead of its device waits less."""
    pipeline = workload.training()
    batches, train = iter(framework.batches(pipeline)), framework.training_step(pipeline, workload.size)
    for _ in range(_WARM_UP_STEPS):
        train(next(batches))
    waited, began = 0.0, time.perf_counter()
    for _ in range(workload.size.steps):
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        train(batch)
    elapsed = time.perf_counter() - began
    share, step_ms = waited / elapsed, 1000 * elapsed / workload.size.steps
    return Result(
        "Waiting for data", f"{share:.2%} of a {step_ms:.0f} ms step", "ok" if share < _WAIT_TARGET else "slow"
    )


def time_balancing(framework: Framework, workload: Workload) -> Result:
    """A step takes as long as its slowest rank. One device does each rank's rows in turn."""
    size = workload.size
    attend = framework.attention(size.long_rows // RANKS, size.long_length)

    def seconds(segment_ids: np.ndarray) -> float:
        """The best time of three calls, since the first may compile."""
        times = []
        for _ in range(3):
            began = time.perf_counter()
            attend(segment_ids)
            times.append(time.perf_counter() - began)
        return min(times)

    def step_ms(pipeline: Pipeline) -> float:
        steps = [np.split(pipeline.batch_at(step)["segment_ids"], RANKS) for step in range(max(size.steps // 10, 1))]
        return 1000 * float(np.mean([max(map(seconds, ranks)) for ranks in steps]))

    plain, balanced = step_ms(workload.long_rows()), step_ms(workload.long_rows(balanced=True))
    return Result(f"Attention on the slowest of {RANKS} ranks", f"{plain:.1f} ms, and {balanced:.1f} ms when balanced")
