"""One publisher at a time: a file lock for a folder, and a lease for a bucket."""

import contextlib
import fcntl
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from converters.reading.files import MARKER
from jaxdata.errors import DataError
from jaxdata.store.io.location import Location
from jaxdata.store.io.remote import Version
from jaxdata.store.writing.commit import fence

LEASE_SECONDS = 30.0
"""A lease that is not renewed for this long belongs to a dead job."""


class Lock(Protocol):
    """The right to publish and delete in an output."""

    lost: bool
    """It is known to be lost, so further work is in vain."""

    def confirm(self) -> None:
        """Raises unless the lock is still held. Call it just before each step that another job could suffer from."""


@contextlib.contextmanager
def locked(location: Location) -> Iterator[Lock]:
    """Waits until no other job has the output."""
    if location.folder is not None:
        with _flock(location, fcntl.LOCK_EX) as file:
            yield _FileLock(location, file)
    else:
        with contextlib.closing(_Lease(location)) as lease:
            yield lease


@contextlib.contextmanager
def shared(location: Location) -> Iterator[None]:
    """For the tasks of a job array, which write shards side by side. In a bucket, it only marks the output as ours."""
    if location.folder is not None:
        with _flock(location, fcntl.LOCK_SH):
            yield
    else:
        if location.size_of(MARKER) is None:
            location.write_if(MARKER, b"", None)
        yield


@contextlib.contextmanager
def _flock(location: Location, mode: int) -> Iterator[BinaryIO]:
    assert location.folder is not None
    with contextlib.ExitStack() as stack:
        with location.naming(MARKER, "write"):
            location.folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((location.folder / MARKER).open("a+b"))
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                _say_waiting(location)
                fcntl.flock(file, mode)
        yield file


class _FileLock:
    """It is lost only if someone deletes the locked file, since another job can then lock a new one."""

    lost = False

    def __init__(self, location: Location, file: BinaryIO) -> None:
        self._location, self._file = location, file

    def confirm(self) -> None:
        path = self._location / MARKER
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(self._file.fileno()))):
            raise DataError(f"{path} was deleted while this job held it, so the job stopped. Run again.")


class _Lease:
    """The marker is empty while the output is free. Its holder keeps rewriting it, with its name and a count.

    A job that waits takes the lease over once the marker has not changed for `LEASE_SECONDS`. Every write is
    conditional on the version that the writer last saw, so two jobs never both succeed.
    """

    def __init__(self, location: Location) -> None:
        self.lost = False
        self._location = location
        self._name = secrets.token_hex().encode()
        self._writes = 0
        self._renewed_at = 0.0
        self._turn = threading.Lock()
        self._closing = threading.Event()
        self._acquire()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        with self._turn:
            if time.monotonic() - self._renewed_at > LEASE_SECONDS / 2:
                self._renew()
            else:
                self._own_version()
        if self.lost:
            raise DataError(
                f"Another job took over {self._location} while this one was cut off, so this one stopped. Run again."
            )

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(DataError):  # the lease then runs out by itself
            if (version := self._own_version()) is not None:
                self._location.write_if(MARKER, b"", version)

    def _acquire(self) -> None:
        seen, since, told = None, time.monotonic(), False
        while True:
            holder, version = self._location.read_versioned(MARKER) or (b"", None)
            if holder and not told:
                _say_waiting(self._location)
                told = True
            if version != seen:
                seen, since = version, time.monotonic()
            if (not holder or time.monotonic() - since > LEASE_SECONDS) and self._write(version):
                if holder:
                    fence(self._location)  # its holder may only be stalled, just before it publishes
                return
            time.sleep(LEASE_SECONDS / 30)

    def _keep_renewing(self) -> None:
        while not self.lost and not self._closing.wait(LEASE_SECONDS / 6):
            with self._turn, contextlib.suppress(DataError):  # the next renewal may get through
                self._renew()

    def _renew(self) -> None:
        """It reads the marker first, since an earlier write may have been made and only its reply lost."""
        while (version := self._own_version()) is not None and not self._write(version):
            pass

    def _own_version(self) -> Version | None:
        """The marker's version, or None once the lease is lost."""
        holder, version = self._location.read_versioned(MARKER) or (b"", None)
        self.lost = self.lost or not holder.startswith(self._name)
        return None if self.lost else version

    def _write(self, version: Version | None) -> bool:
        began = time.monotonic()
        self._writes += 1
        if self._location.write_if(MARKER, b"%s %d" % (self._name, self._writes), version) is None:
            return False
        self._renewed_at = began
        return True


def _say_waiting(location: Location) -> None:
    print(f"Waiting for another job on {location}.", file=sys.stderr)
