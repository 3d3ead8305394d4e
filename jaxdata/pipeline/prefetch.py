"""Runs an iterator of tasks ahead of its consumer, on threads, and gives their results in order."""

import collections
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
Tasks = Iterator[Callable[[], Result]]
Submit = Callable[..., Future[Any]]

READ_THREADS = 3
_NAME = "jaxdata"


class Prefetch(Generic[Result]):
    """The workers also advance the tasks, one at a time, so that planning never holds the consumer up.

    `tasks` is given a way to start reads, which run on threads of their own.
    """

    def __init__(self, tasks: Callable[[Submit], Tasks[Result]], threads: int, depth: int) -> None:
        self._lock, self._process, self._threaded = threading.Lock(), os.getpid(), threads > 0
        self._results: collections.deque[Future[Result | None]] = collections.deque()
        self._unclaimed: collections.deque[Future[Result | None]] = collections.deque()
        self._readers, self._workers = ThreadPoolExecutor(READ_THREADS, _NAME), ThreadPoolExecutor(threads or 1, _NAME)
        self._tasks = tasks(self._readers.submit if threads else _at_once)
        for _ in range(depth if threads else 0):
            self._request()

    def get(self) -> Result | None:
        """The next result, or None after the last. After an exception, close it."""
        if not self._threaded:
            task = next(self._tasks, None)
            return task and task()
        result = self._results[0].result()
        self._results.popleft()
        self._request()
        return result

    @property
    def inherited(self) -> bool:
        """This is a forked child, which has none of the threads."""
        return self._process != os.getpid()

    def close(self) -> None:
        if not self.inherited:
            # A garbage collection may call this on one of the threads, which must not wait for itself.
            outside = not threading.current_thread().name.startswith(_NAME)
            for executor in (self._readers, self._workers):
                executor.shutdown(wait=outside, cancel_futures=True)
            self._results.clear()

    def _request(self) -> None:
        self._results.append(Future())
        self._unclaimed.append(self._results[-1])
        self._workers.submit(self._work)

    def _work(self) -> None:
        try:
            with self._lock:
                future = self._unclaimed.popleft()
                task = next(self._tasks, None)
            future.set_result(task and task())
        except BaseException as error:
            future.set_exception(error)


def _at_once(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """`submit` without a thread. An error waits for whoever asks for the result."""
    future: Future[Any] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
