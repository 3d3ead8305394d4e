"""Keeps the pieces of all open indexes within one budget of memory.

Each time that `GENERATION_BYTES` more have been loaded, every holder drops what has not been used since the time
before. So what a run keeps using stays, however large it is, and the rest takes twice that size at most.
"""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

GENERATION_BYTES = 96 << 20

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Holder:
    """Something that keeps pieces of an index in memory. It changes them only under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        with _budget.lock:
            _budget.holders.add(self)

    def drop_unused(self) -> None:
        """Drops what has not been used since the last call."""
        raise NotImplementedError


class _Budget:
    def __init__(self) -> None:
        self.lock, self.holders, self.loaded = threading.Lock(), weakref.WeakSet[Holder](), 0
        os.register_at_fork(after_in_child=self._after_fork)

    def spend(self, size: int) -> None:
        with self.lock:
            self.loaded += size
            if self.loaded < GENERATION_BYTES:
                return
            self.loaded, holders = 0, list(self.holders)
        for holder in holders:
            if holder.lock.acquire(blocking=False):  # one that is loading is in use
                try:
                    holder.drop_unused()
                finally:
                    holder.lock.release()

    def _after_fork(self) -> None:
        self.lock = threading.Lock()
        for holder in self.holders:
            holder.lock = threading.Lock()


_budget = _Budget()
count_loaded = _budget.spend


class Recent(Holder, Generic[Key, Value]):
    """Values by key, which are loaded when they are missing. Any thread may use it.

    `load` takes some keys, and returns their values and the bytes that these take in all.
    """

    def __init__(self, load: Callable[[list[Key]], tuple[Sequence[Value], int]]) -> None:
        self._load = load
        self._used: dict[Key, Value] = {}
        self._older: dict[Key, Value] = {}
        super().__init__()

    def __getitem__(self, key: Key) -> Value:
        try:
            return self._used[key]
        except KeyError:
            return self.get([key])[0]

    def get(self, keys: Sequence[Key]) -> list[Value]:
        """The values of these keys. All that are missing are loaded in one call."""
        used, size = self._used, 0
        if all(key in used for key in keys):
            return [used[key] for key in keys]
        with self.lock:
            used = self._used
            used.update((key, self._older.pop(key)) for key in keys if key in self._older)
            if missing := [key for key in dict.fromkeys(keys) if key not in used]:
                values, size = self._load(missing)
                used.update(zip(missing, values, strict=True))
        count_loaded(size)
        return [used[key] for key in keys]

    def drop_unused(self) -> None:
        self._older, self._used = dict(self._used), {}
