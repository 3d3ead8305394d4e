"""Runs an iterator of tasks ahead of its consumer, on threads, and gives their results in order."""

import collections
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Result = TypeVar("Result")
Tasks = Generator[Callable[[], Result], None, None]

THREAD_PREFIX = "jaxdata"


def in_worker() -> bool:
    """A garbage collection may close an iterator from one of its own threads, which must not wait for itself."""
    return threading.current_thread().name.startswith(THREAD_PREFIX)


class Prefetch(Generic[Result]):
    """The workers also advance `tasks`, one at a time, so that planning never holds the consumer up."""

    def __init__(self, tasks: Tasks[Result], threads: int, depth: int) -> None:
        self._tasks, self._lock, self._process = tasks, threading.Lock(), os.getpid()
        self._results: collections.deque[Future[Result | None]] = collections.deque()
        self._unclaimed: collections.deque[Future[Result | None]] = collections.deque()
        self._executor = ThreadPoolExecutor(threads, THREAD_PREFIX) if threads else None
        for _ in range(depth if threads else 0):
            self._request()

    def get(self) -> Result | None:
        """The next result, or None after the last. After an exception, close it."""
        if self._executor is None:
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
        if self.inherited:
            return
        if self._executor is not None:
            self._executor.shutdown(wait=not in_worker(), cancel_futures=True)
        self._results.clear()
        if not in_worker():
            self._tasks.close()

    def _request(self) -> None:
        assert self._executor is not None
        self._results.append(Future())
        self._unclaimed.append(self._results[-1])
        self._executor.submit(self._work)

    def _work(self) -> None:
        try:
            with self._lock:
                future = self._unclaimed.popleft()
                task = next(self._tasks, None)
            future.set_result(task and task())
        except BaseException as error:
            future.set_exception(error)
