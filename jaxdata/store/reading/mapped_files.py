"""Record files that are mapped into memory, where a copy takes a third of the time of a `pread`.

Touching a mapped file that has been cut, or whose disk or mount has failed, raises SIGBUS, which would end the process.
So copies happen only inside `guard`. Its handler puts zeros in the place of such a file and lets the copy go on. The
record then fails its digest and is read again with `pread`, which reports the cause as an ordinary error.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import signal
import sys
import threading
import weakref
from collections.abc import Iterator

import numpy as np

_MOST_MAPPED = 30_000
"""The most files that the whole process maps. Linux allows 65,530 mappings by default."""
_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_KNOWN_SYSTEM = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
"""The systems whose constants and structures this file has."""

_libc = ctypes.PyDLL(None)  # these calls are shorter than the wait to get the GIL back
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_sizes: dict[int, int] = {}
"""The size of every mapping, by its address."""


def worth_mapping(size: int) -> bool:
    """Whether files of this total size can stay in memory. Mapping others would only hinder their eviction."""
    return _KNOWN_SYSTEM and size <= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2


class MappedFiles:
    def __init__(self, count: int) -> None:
        self.addresses = np.zeros(count, np.int64)
        """The address of each file, or 0 if it is not read from memory. It stays valid as long as this object."""
        self._own: list[int] = []
        weakref.finalize(self, _unmap_all, self._own).atexit = False

    def add(self, file: int, descriptor: int, size: int) -> None:
        """A file that cannot be mapped keeps the address 0. The descriptor may be closed afterwards."""
        if len(_sizes) >= _MOST_MAPPED:
            return
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            return
        _libc.madvise(address, size, mmap.MADV_RANDOM)  # or each miss would read half a megabyte round it
        _sizes[address] = size
        self._own.append(address)
        self.addresses[file] = address


def _unmap_all(addresses: list[int]) -> None:
    for address in addresses:
        _libc.munmap(address, _sizes.pop(address))


class _SignalAction(ctypes.Structure):
    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    ]


class _SignalInfo(ctypes.Structure):
    _fields_ = [("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t)]


class _Guard:
    """Handles SIGBUS for as long as any thread copies, and then puts the program's own handler back.

    The signal arrives on the thread that copies, in the middle of `memcpy`. No lock is held there, so the handler may
    be Python.
    """

    def __init__(self) -> None:
        kind = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)
        self._callback = kind(self._handle)
        self._ours = _SignalAction(handler=ctypes.cast(self._callback, ctypes.c_void_p), flags=_SA_SIGINFO)
        self._theirs = _SignalAction()
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            self._copying += 1
            if (replaced := _install(self._ours)).handler != self._ours.handler:
                self._theirs = replaced
        try:
            yield
        finally:
            with self._lock:
                self._copying -= 1
                if not self._copying:
                    self._step_back()

    def _step_back(self) -> None:
        if (replaced := _install(self._theirs)).handler != self._ours.handler:
            _install(replaced)  # the program has set another in the meantime

    def _reset(self) -> None:
        self._lock, self._copying = threading.Lock(), 0

    def _after_fork(self) -> None:
        if self._copying:
            self._step_back()
        self._reset()

    def _handle(self, _number: int, info: "ctypes._Pointer[_SignalInfo]", _context: int) -> None:
        is_fault, address = info.contents.code > 0, info.contents.address
        for start, size in list(_sizes.items()):
            if is_fault and start <= address < start + size:
                zeros = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                if _libc.mmap(start, size, mmap.PROT_READ, zeros, -1, 0) == start:
                    return
        # It is someone else's. Should their handler pass it back here, the default action follows.
        theirs, self._theirs = self._theirs, _SignalAction()
        _install(theirs)
        if not is_fault:  # a fault comes again by itself
            signal.pthread_kill(threading.get_ident(), signal.SIGBUS)


def _install(action: _SignalAction) -> _SignalAction:
    """Returns the action that it replaces."""
    replaced = _SignalAction()
    _libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(replaced))
    return replaced


guard = _Guard() if _KNOWN_SYSTEM else contextlib.nullcontext
