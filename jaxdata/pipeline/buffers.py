"""Reuses the memory of batches that nothing refers to any more. Fresh pages cost more than writing a batch does."""

import collections
import weakref
from collections.abc import Callable

import numpy as np

_SMALL_BYTES = 32 << 10
_KEPT_BYTES, _KEPT_AT_LEAST = 256 << 20, 32
"""So much free memory of each size is kept, and at least so many pieces."""
_ALIGNMENT = 64

_FreeList = collections.deque[memoryview]
_lent: dict[int, tuple[weakref.ref[np.ndarray], memoryview, _FreeList]] = {}
"""The memory that is in use, by the id of a weak reference to the array that uses it."""


def aligned_bytes(size: int) -> np.ndarray:
    """Fresh memory that is aligned, so that JAX on the CPU takes the memory without a copy."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


class Buffers:
    """A thread-safe allocator. Memory comes back when the last array, tensor or transfer that uses it is gone."""

    def __init__(self, fresh: Callable[[int], np.ndarray] = aligned_bytes) -> None:
        self._fresh = fresh
        self._free: dict[int, _FreeList] = {}

    def __call__(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        if size < _SMALL_BYTES:
            return np.empty(count, dtype)
        step = 1 << (size.bit_length() - 3)  # a few sizes serve all the shapes of bucket mode
        size += -size % step
        if (free := self._free.get(size)) is None:
            free = self._free.setdefault(size, collections.deque(maxlen=max(_KEPT_BYTES // size, _KEPT_AT_LEAST)))
        try:
            memory = free.pop()
        except IndexError:
            memory = self._fresh(size).data
        return _lend(memory, count, dtype, free)


class ReadBuffers:
    """An allocator for the few reads in flight. Their sizes vary, so any memory that is large enough serves."""

    def __init__(self) -> None:
        self._free: _FreeList = collections.deque()

    def __call__(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = memoryview(b"")
        return _lend(memory if len(memory) > size else aligned_bytes(size + size // 4).data, count, dtype, self._free)


def _lend(memory: memoryview, count: int, dtype: np.dtype, free: _FreeList) -> np.ndarray:
    # Every view of `owner` keeps it alive: numpy follows `base` only as far as the first array on foreign memory.
    owner = np.frombuffer(memory, dtype, count)
    reference = weakref.ref(owner, _take_back)  # `weakref.finalize` costs several times as much
    _lent[id(reference)] = reference, memory, free
    return owner


def _take_back(reference: weakref.ref[np.ndarray], lent: dict = _lent) -> None:
    """`lent` is bound here, since the module's names are cleared before the last arrays go at exit."""
    _, memory, free = lent.pop(id(reference))
    free.append(memory)
