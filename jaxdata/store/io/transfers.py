"""Runs obstore's requests on one background event loop, and turns their failures into errors that a user can act on.

obstore's blocking calls ignore Ctrl-C. A thread that waits for the loop does not, and its requests are then cancelled.
"""

import asyncio
import atexit
import concurrent.futures
import contextvars
import functools
import os
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store

from jaxdata.errors import Error
from jaxdata.store.io import clients
from jaxdata.store.io.clients import Client
from jaxdata.store.io.retries import IN_FLIGHT, RequestError, Server
from jaxdata.urls import is_http, scrub, without_secrets

T = TypeVar("T")
Item = TypeVar("Item")

stop_reading: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop_reading", default=None)
"""A thread may put an event here. Setting the event ends the thread's waits for a server."""

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, *range(520, 530))
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "InternalError", "SlowDown")
"""S3 sends these with other statuses too."""
_BROKEN_CONNECTION = re.compile(r"HTTP error|TransportError|Connection\w*Error|TimeoutError|IncompleteRead")


class RangesIgnoredError(RequestError):
    """The server answered a request for a range with the whole file."""


class _Loop:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.slots = asyncio.Semaphore(IN_FLIGHT)
        self.server = functools.cache(Server)
        self.events = asyncio.new_event_loop()
        threading.Thread(target=self.events.run_forever, name="jaxdata-remote", daemon=True).start()
        atexit.register(self._cancel_all)

    def _cancel_all(self) -> None:
        """A request that ended later would call into an interpreter that is gone."""

        async def cancel() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        if self.process == os.getpid():
            concurrent.futures.wait([asyncio.run_coroutine_threadsafe(cancel(), self.events)], timeout=2)


_loop: _Loop | None = None
_starting = threading.Lock()


def _shared_loop() -> _Loop:
    global _loop
    if _loop is None:
        with _starting:
            _loop = _loop or _Loop()
    if _loop.process != os.getpid():
        raise Error(
            "A URL cannot be read in a process that was forked after its parent had read one. Use no worker "
            "processes (num_workers=0), or start them with multiprocessing_context='spawn'."
        )
    return _loop


def begin(start: Callable[[], Coroutine[Any, Any, T]]) -> concurrent.futures.Future[T]:
    """Runs the coroutine that `start` makes, in the background."""
    events = _shared_loop().events
    return asyncio.run_coroutine_threadsafe(start(), events)


def wait(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """The result of the coroutine that `start` makes. Once `stop_reading` is set, raises `CancelledError` instead."""
    stop = stop_reading.get()
    future = begin(start)
    try:
        while stop is not None and not concurrent.futures.wait([future], timeout=0.1).done:
            if stop.is_set():
                future.cancel()
                break
        return future.result()
    finally:
        future.cancel()


async def for_each(items: Iterable[Item], action: Callable[[Item], Awaitable[object]]) -> None:
    """Acts on many items at once. The first failure cancels the rest."""
    listed = list(items)
    waiting = iter(listed)

    async def work() -> None:
        for item in waiting:
            await action(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(IN_FLIGHT, len(listed))):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class RemoteObject:
    """An object at a URL, to which requests are made."""

    def __init__(self, url: str, verb: str = "read") -> None:
        self._url, self._verb = url, verb
        self._server_name = "/".join(without_secrets(url).split("/")[:3])
        _shared_loop()
        try:
            self.client, self.key = clients.locate(url)
        except Exception as error:  # botocore and google-auth have many kinds
            raise self._explain(error) from None

    async def request(self, call: Callable[[Client, str], Awaitable[T]]) -> T:
        """Awaits `call(client, key)`, and calls it again after a transient failure. Raises a `RequestError`."""
        server = _shared_loop().server(self._server_name)
        return await server.retrying(lambda: self.request_once(call))

    async def request_once(self, call: Callable[[Client, str], Awaitable[T]]) -> T:
        """As `request`, for a call that cannot be repeated."""
        client = self.client
        try:
            async with _shared_loop().slots:
                return await call(client, self.key)
        except Error:
            raise
        except Exception as error:
            failure = self._explain(error)  # raised outside this block, since the cause holds the URL's secrets
        if isinstance(client, S3Store) and failure.status in (301, 400) and await self._follow_bucket(client):
            return await self.request_once(call)
        raise failure

    async def _follow_bucket(self, client: S3Store) -> bool:
        try:
            moved = await asyncio.to_thread(clients.follow_bucket, client)
        except Exception:  # the first failure is the one to report
            return False
        self.client, _ = clients.locate(self._url)
        return moved

    def _explain(self, error: Exception) -> RequestError:
        text = scrub(str(error).partition("\n\nDebug source")[0])
        status = _status_of(error, text)
        # Only the code of the answer's body is shown, since the rest may repeat a signature.
        code = "".join(re.findall(r"(?:<Code>|An error occurred \()([A-Za-z]+)", text)[:1])
        if status is None:
            cause = " ".join(text.split())[:400].rstrip(".")
            if deepest := re.findall(r'(?:message|msg): "([^"]*)"|\b(TimedOut|IncompleteBody)\b', str(error)):
                cause += f" ({scrub(''.join(deepest[-1]))})"
        else:
            cause = f"the server answered {status}" + (f" ({code})" if code else "")
        kind = RangesIgnoredError if "Range request not supported" in text else RequestError
        remedy = self._remedy(status)
        if "Content-Length Header missing" in text:
            cause, remedy = "the server does not state its size, so a cut could go unnoticed", "Download it first."
        failure = kind(f"Cannot {self._verb} {without_secrets(self._url)}: {cause}. {remedy}")
        failure.status, failure.cause = status, cause
        is_broken = status is None and _BROKEN_CONNECTION.search(f"{type(error).__name__} {error}") is not None
        failure.transient = is_broken or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
        return failure

    def _remedy(self, status: int | None) -> str:
        if status in (401, 403) and is_http(self._url):
            return "Access is denied. Check the password or token, and that a signed URL has not expired."
        if status in (401, 403):
            return "Access is denied. Check the credentials, and their permissions on this bucket."
        if status == 404:
            return "It is missing. Check the URL; if it is part of a dataset, restore it from a copy or convert again."
        if status == 416:
            return "It is shorter than expected. Restore it from a copy, or convert again."
        return "Check the URL, the credentials and the network, then run again."


def _status_of(error: Exception, text: str) -> int | None:
    """obstore gives the status only as a type or in its message. A test pins the wording."""
    if isinstance(answer := getattr(error, "response", None), dict):  # from botocore, which lists buckets
        return int(answer["ResponseMetadata"]["HTTPStatusCode"])
    if stated := re.search(r"status code: (\d{3})", text):
        return int(stated[1])
    if "redirect without LOCATION" in text:
        return 301
    if isinstance(error, FileNotFoundError) and "Object at location" in text:
        return 404
    return 412 if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError) else None
