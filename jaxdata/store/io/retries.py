"""Waits out a server that fails for a while, as a bucket does for minutes while it scales up.

A request is tried again until its time is up. Meanwhile fewer requests go to that server at once, and the log says
what is going on. All of this runs on the one event loop of `transfers`.
"""

import asyncio
import collections
import contextlib
import contextvars
import logging
import math
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from jaxdata.errors import ConfigError, DataError

T = TypeVar("T")

IN_FLIGHT = 96
"""Requests of one process at a time. Each holds a socket, and a process may be limited to 256 open files."""
_FEWEST_IN_FLIGHT = 4
_RETRY_SECONDS = 600.0
_UNKNOWN_SERVER_SECONDS = 15.0
"""The limit for a server that has never answered this process, since its address is probably wrong."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 8.0
_LONG_WAIT = 5.0
_LOG_SECONDS_WHILE_WAITING, _LOG_SECONDS = 30.0, 600.0
"""The least time between two lines of the log: once a request has had a long wait, and otherwise."""

_log = logging.getLogger("jaxdata")


class RequestError(DataError):
    """A request has failed."""

    status: int | None = None
    """The HTTP status, if the server gave one."""
    cause: str = ""
    """What went wrong, in a few words."""
    transient: bool = False
    """The same request may succeed later. A caller sees such an error only after the time for retries is up."""


class Traffic:
    """Counts the requests of the threads that have put it into `counted_traffic`."""

    def __init__(self) -> None:
        self.requests = self.retries = 0
        self.latencies: collections.deque[float] = collections.deque(maxlen=1000)
        """The seconds that each of the latest successful requests took."""


counted_traffic: contextvars.ContextVar[Traffic | None] = contextvars.ContextVar("counted_traffic", default=None)


class Server:
    """A bucket or an HTTP host, with what the latest requests have shown about it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._limit, self._in_flight = float(IN_FLIGHT), 0
        self._queue, self._slot_freed = asyncio.Lock(), asyncio.Event()
        self._has_answered = False
        self._failing_since: float | None = None
        self._failures, self._logged_at = 0, -math.inf
        self._logged_a_wait = False

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Awaits `attempt()` until it succeeds, fails with a lasting `RequestError`, or runs out of time."""
        began, pause, traffic = time.monotonic(), _FIRST_PAUSE, counted_traffic.get() or Traffic()
        while True:
            async with self._slot():
                sent = time.monotonic()
                traffic.requests += 1
                try:
                    result = await attempt()
                except RequestError as error:
                    self._has_answered |= error.status is not None
                    if not error.transient:
                        raise
                    # The slot stays taken during the pause, so that no other request presses on in its place.
                    await asyncio.sleep(self._note_failure(error, began, pause))
                else:
                    traffic.latencies.append(time.monotonic() - sent)
                    self._note_success()
                    return result
            traffic.retries += 1
            pause = min(2 * pause, _LONGEST_PAUSE)

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        async with self._queue:  # only the first in the queue watches for room
            while self._in_flight >= self._limit:
                self._slot_freed.clear()
                await self._slot_freed.wait()
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._slot_freed.set()

    def _note_success(self) -> None:
        # With the factor in `_note_failure`, the limit stays at its top while at most one request in twenty fails.
        self._limit = min(self._limit + 0.5, IN_FLIGHT)
        if self._logged_a_wait and self._limit == IN_FLIGHT:
            _log.warning("%s answers as usual again.", self._name)
            self._logged_a_wait = False
        self._has_answered, self._failing_since = True, None

    def _note_failure(self, error: RequestError, began: float, pause: float) -> float:
        """Returns how long to pause. Raises if the request, which `began` then, has no time left."""
        now, allowed = time.monotonic(), _retry_seconds()
        if not self._has_answered:
            allowed = min(allowed, _UNKNOWN_SERVER_SECONDS)
        waited = now - began
        if waited >= allowed:
            error.args = (f"{error} It was tried for {waited:.0f} s (see JAXDATA_RETRY_SECONDS).",)
            raise error
        self._limit = max(0.9 * self._limit, _FEWEST_IN_FLIGHT)
        self._failing_since = self._failing_since or now
        self._failures += 1
        if now - self._logged_at >= (_LOG_SECONDS_WHILE_WAITING if waited > _LONG_WAIT else _LOG_SECONDS):
            _log.warning(
                "A request to %s has failed (%d so far): %s. It has waited %.0f s, and is retried for up to %.0f s, "
                "with at most %d requests in flight.",
                *(self._name, self._failures, error.cause, waited, allowed, self._limit),
            )
            self._logged_at = now
            self._logged_a_wait |= waited > _LONG_WAIT
        pause = min(max(pause, (now - self._failing_since) / 2), _LONGEST_PAUSE)
        return min(pause * random.uniform(0.5, 1), allowed - waited)


def _retry_seconds() -> float:
    given = os.environ.get("JAXDATA_RETRY_SECONDS") or _RETRY_SECONDS
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given)
    raise ConfigError(f"JAXDATA_RETRY_SECONDS: expected a number of seconds from 0, found {given!r}.")
