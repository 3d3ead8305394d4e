"""One publisher at a time: a file lock for a folder, and a lease for a bucket."""

import contextlib
import fcntl
import secrets
import sys
import threading
import time
from collections.abc import Iterator

from converters.reading.files import MARKER
from jaxdata.errors import DataError
from jaxdata.store.location import Location

LEASE_SECONDS = 30.0
"""A lease that is not renewed for this long belongs to a dead job."""


@contextlib.contextmanager
def locked(location: Location, shared: bool = False) -> Iterator[None]:
    """Waits for the output. The tasks of a job array share it while they write parts."""
    with _flock(location, shared) if location.folder is not None else _lease(location, shared):
        yield


@contextlib.contextmanager
def _flock(location: Location, shared: bool) -> Iterator[None]:
    assert location.folder is not None
    with contextlib.ExitStack() as stack:
        with location.naming(MARKER, "write"):
            location.folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((location.folder / MARKER).open("a+b"))
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                _say_waiting(location)
                fcntl.flock(file, mode)
        yield


@contextlib.contextmanager
def _lease(location: Location, shared: bool) -> Iterator[None]:
    """The marker is empty while free. Its holder keeps rewriting it, each time on condition that no one else has."""
    store = location.kvstore
    if shared:
        with location.naming(MARKER, "write"):
            found = store.read(MARKER).result()
            if found.state != "value":
                store.write(MARKER, b"", if_equal=found.stamp.generation).result()
        yield
        return
    generation = _acquire(location)
    done = threading.Event()

    def renew() -> None:
        nonlocal generation
        while generation and not done.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(ValueError):  # the next renewal may succeed
                generation = store.write(MARKER, secrets.token_hex(), if_equal=generation).result().generation

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if generation:
            with contextlib.suppress(ValueError):  # then the lease runs out
                store.write(MARKER, b"", if_equal=generation).result()
    if not generation:
        raise DataError(f"Another job took over {location} while this one was cut off. Run again.")


def _acquire(location: Location) -> bytes:
    seen, since = None, time.monotonic()
    with location.naming(MARKER, "write"):
        while True:
            found = location.kvstore.read(MARKER).result()
            if found.value and seen is None:
                _say_waiting(location)
            if found.stamp.generation != seen:
                seen, since = found.stamp.generation, time.monotonic()
            if not found.value or time.monotonic() - since > LEASE_SECONDS:
                taken = location.kvstore.write(MARKER, secrets.token_hex(), if_equal=seen).result().generation
                if taken:
                    return taken
            time.sleep(LEASE_SECONDS / 30)


def _say_waiting(location: Location) -> None:
    print(f"Waiting for another job on {location}.", file=sys.stderr)
