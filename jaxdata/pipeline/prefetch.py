"""Runs an iterator of tasks ahead of its consumer, on threads, and gives their results in order."""

import collections
import contextvars
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from jaxdata.pipeline.stats import timed
from jaxdata.store.io.transfers import stop_reading

Result = TypeVar("Result")
Tasks = Iterator[Callable[[], Result]]
Submit = Callable[..., Callable[[], Any]]
"""Starts a function with some arguments, and gives a function that waits for its result."""

READ_THREADS = 3
_NAME = "jaxdata"
_CLOSING_SECONDS = 5.0


class _Threads:
    """Like a `ThreadPoolExecutor`, but a thread that waits for a dead disk or server cannot keep Python alive."""

    def __init__(self, most: int, stop: threading.Event, context: contextvars.Context) -> None:
        self._most, self._stop, self._context = most, stop, context
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._calls = queue.SimpleQueue()
        self.started: list[threading.Thread] = []

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        if len(self.started) < self._most and not self._stop.is_set():
            thread = threading.Thread(target=self._context.copy().run, args=[self._serve], name=_NAME, daemon=True)
            thread.start()
            self.started.append(thread)
        if self._stop.is_set():
            future.cancel()
        return future

    def dismiss(self) -> None:
        """After `stop` is set. Calls that have not begun are cancelled."""
        self._calls.put(None)

    def _serve(self) -> None:
        stop_reading.set(self._stop)
        while call := self._calls.get():
            future, function, arguments = call
            if self._stop.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)
            del call, future, function, arguments  # an idle thread must not hold on to a batch
        self.dismiss()


class Demand:
    """How hard the consumer presses. `level` rises to 1 while it waits for results, and sinks while it does not."""

    _LEAST = 1 / 16

    def __init__(self) -> None:
        self.level = self._LEAST

    def note(self, waited: bool) -> None:
        self.level = min(self.level * 1.5, 1.0) if waited else max(self.level * 0.95, self._LEAST)


class Prefetch(Generic[Result]):
    """Keeps `depth` tasks under way on `threads` threads, and gives their results in order.

    The threads also take turns at making the next task, so that planning never holds the consumer up.

    `tasks` is given a way to start reads, which run on threads of their own, and the consumer's `Demand`. All
    work runs in `context`.
    """

    def __init__(
        self, tasks: Callable[[Submit, Demand], Tasks[Result]], threads: int, depth: int, context: contextvars.Context
    ) -> None:
        self._lock, self._process, self._threaded = threading.Lock(), os.getpid(), threads > 0
        self._results: collections.deque[Future[Result | None]] = collections.deque()
        self._unclaimed: collections.deque[Future[Result | None]] = collections.deque()
        self._stop = threading.Event()
        self._context = context
        self._readers = _Threads(READ_THREADS, self._stop, context)
        self._workers = _Threads(threads, self._stop, context)
        self._demand = Demand()
        self._tasks = tasks(functools.partial(_read_on, self._readers) if threads else _read_when_asked, self._demand)
        for _ in range(depth if threads else 0):
            self._request()

    def get(self) -> Result | None:
        """The next result, or None after the last. After an exception, close it."""
        self._demand.note(waited=not self._threaded or not self._results[0].done())
        if not self._threaded:
            task = self._context.run(self._next_task)
            return task and self._context.run(task)
        result = self._results[0].result()
        self._results.popleft()
        self._request()
        return result

    def finished(self) -> list[Result]:
        """The results that `get` would give without waiting."""
        done = itertools.takewhile(lambda each: each.done() and not each.exception(), self._results.copy())
        return [result for each in done if (result := each.result()) is not None]

    @property
    def inherited(self) -> bool:
        """This is a forked child, which has none of the threads."""
        return self._process != os.getpid()

    def close(self) -> None:
        """Ends the threads. One that is stuck in a read is left behind after a few seconds."""
        if self.inherited:
            return
        self._stop.set()
        self._readers.dismiss()
        self._workers.dismiss()
        self._results.clear()
        self._tasks = iter(())  # which lets go of the plan, and so ends its thread
        # A garbage collection may call this on one of the threads, which must not wait for itself.
        if threading.current_thread().name != _NAME:
            deadline = time.monotonic() + _CLOSING_SECONDS
            for pool in (self._workers, self._readers):
                for thread in pool.started:
                    thread.join(max(deadline - time.monotonic(), 0))

    def _next_task(self) -> Callable[[], Result] | None:
        with timed("plan"):
            return next(self._tasks, None)

    def _request(self) -> None:
        self._results.append(Future())
        self._unclaimed.append(self._results[-1])
        self._workers.submit(self._work)

    def _work(self) -> None:
        try:
            with self._lock:
                future = self._unclaimed.popleft()
                task = self._next_task()
            future.set_result(task and task())
        except BaseException as error:
            future.set_exception(error)


def _read_when_asked(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A `Submit` without a thread."""
    return functools.cache(functools.partial(function, *arguments))


def _read_on(threads: _Threads, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    return threads.submit(function, *arguments).result
