"""Threads on which the plan waits for pages of the index."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxdata.store.io.transfers import stop_reading


@contextlib.contextmanager
def plan_threads(most: int) -> Iterator[Callable[..., Future[Any]]]:
    """Yields a function that starts a call on a thread, in the caller's context.

    Leaving the block, by Ctrl-C for example, ends the calls' waits for a server. Within an iterator, closing it does.
    """
    stop, threads = threading.Event(), ThreadPoolExecutor(most, "jaxdata-plan")

    def submit(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        context = contextvars.copy_context()
        context.run(stop_reading.set, stop_reading.get() or stop)
        return threads.submit(context.run, function, *arguments)

    try:
        yield submit
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
