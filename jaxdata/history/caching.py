"""A cached property for objects that planning threads share."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached(Generic[Value]):
    """Like `functools.cached_property`, with a lock for each object.

    Python 3.11's has one lock for all objects of a class, on which a phase would wait for the phase before it forever.
    Later versions have none, so that every thread would plan the same window.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        name, known = self._compute.__name__, vars(owner)
        with known.setdefault(f"{name} lock", threading.RLock()):
            if name not in known:
                known[name] = self._compute(owner)
            value: Value = known[name]
        return value
