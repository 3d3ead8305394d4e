"""Measures where an iterator's time goes, for `stats()` and for the profilers of JAX and torch."""

import collections
import contextlib
import contextvars
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from jaxdata.store.io.retries import Traffic, counted_traffic

Activity = Literal["plan", "read", "transform", "layout", "transfer"]

_PROFILERS = {"jax.profiler": "TraceAnnotation", "torch.profiler": "record_function"}
_current: contextvars.ContextVar["ActivityMeter | None"] = contextvars.ContextVar("meter", default=None)


@dataclasses.dataclass
class Stats(dict[str, float]):
    """What one iterator has done on this host since it was made. It is also a flat dict of numbers.

    ```python
    stats = batches.stats()
    print(stats.wait_seconds, stats.read_seconds)
    wandb.log({f"data/{name}": value for name, value in stats.items()})
    ```

    The seconds of planning, reading, transforming, layout and transfer are summed over the threads.
    """

    batches: int = 0
    """The batches that were taken."""
    startup_seconds: float = 0.0
    """Spent inside `next` for the first batch, and for the first after each `set_state`."""
    wait_seconds: float = 0.0
    """Spent inside `next` for all other batches. If this grows, the input holds training up."""
    plan_seconds: float = 0.0
    """Spent on deciding which examples go where, which includes reading the index."""
    read_seconds: float = 0.0
    """Spent on reading records and decoding audio."""
    transform_seconds: float = 0.0
    """Spent on `augment` and in your `transform`."""
    layout_seconds: float = 0.0
    """Spent on writing the arrays."""
    transfer_seconds: float = 0.0
    """Spent on a torch loader's convention, and on copying to the devices."""
    queued_batches: int = 0
    """The batches that are ready now. It stays near 0 where the input is too slow."""
    bytes_read: int = 0
    """The bytes of records and decoded audio in the batches that were taken."""
    requests: int = 0
    """The requests to buckets and HTTP servers, retries included."""
    retries: int = 0
    """The requests that repeated a failed one."""
    request_seconds_median: float = 0.0
    """The median latency of the latest 1,000 successful requests."""
    request_seconds_p99: float = 0.0
    """The 99th percentile of the same."""
    damaged_examples: int = 0
    """The examples that became padding under `damaged: {skip: N}`."""
    positions: int = 0
    """The positions that hold an example. A run's last batch does not count."""
    capacity: int = 0
    """The positions with the padding."""
    fill: float = 0.0
    """`positions / capacity`."""

    def __post_init__(self) -> None:
        self.update(vars(self))


class ActivityMeter:
    """Collects the times and the requests of the work that is done for one iterator, on any thread."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._traffic, self._lock = Traffic(), threading.Lock()
        self._annotations: list[Callable[[str], Any]] = []

    def context(self) -> contextvars.Context:
        """A context whose work counts here. It shows in the profilers of the libraries that are imported by now."""
        self._annotations = [getattr(sys.modules[at], name) for at, name in _PROFILERS.items() if at in sys.modules]
        self._lock = threading.Lock()  # a forked worker may have inherited one that is held
        context = contextvars.copy_context()
        context.run(_current.set, self)
        context.run(counted_traffic.set, self._traffic)
        return context

    def totals(self) -> dict[str, Any]:
        """Some of the fields of `Stats`."""
        with self._lock:
            seconds = {f"{activity}_seconds": total for activity, total in self._seconds.items()}
        median, p99 = np.percentile(self._traffic.latencies.copy() or [0.0], [50, 99]).tolist()
        counts = {"requests": self._traffic.requests, "retries": self._traffic.retries}
        return seconds | counts | {"request_seconds_median": median, "request_seconds_p99": p99}


@contextlib.contextmanager
def timed(activity: Activity) -> Iterator[None]:
    """Counts the block's time for the iterator that it works for, if any, and names it in the profilers."""
    meter = _current.get()
    if meter is None:
        yield
        return
    with contextlib.ExitStack() as annotations:
        for annotation in meter._annotations:
            annotations.enter_context(annotation(f"jaxdata.{activity}"))
        began = time.perf_counter()
        yield
        with meter._lock:
            meter._seconds[activity] += time.perf_counter() - began
