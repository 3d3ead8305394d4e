"""Waiting for the disk or the bucket on a thread, so that converting goes on meanwhile."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_BACKLOG = 8
"""Steps that may wait. Their parts lie in scratch folders, not in memory."""


class Saver:
    """Does steps in the order given. After one has failed, the later ones fail alike. Use it in a `with`."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._steps: collections.deque[Future[Any]] = collections.deque()
        self._failure: BaseException | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def submit(self, step: Callable[[], T], then: Callable[[], object] = lambda: None) -> Future[T]:
        """Waits while the backlog is full. `then` follows the step, whatever becomes of it."""

        def do() -> T:
            try:
                if self._failure:
                    raise self._failure
                return step()
            except BaseException as error:
                self._failure = error
                raise
            finally:
                then()

        future = self._thread.submit(do)
        self._steps.append(future)
        while self._steps and (self._steps[0].done() or len(self._steps) > _BACKLOG):
            self._steps.popleft().result()
        return future
