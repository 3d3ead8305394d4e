"""How every loop of the package is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "cache": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compiles on first use, caches on disk, and runs without the GIL.

    Numba checks only a kernel's own file for changes, so a kernel calls kernels of its own file alone.
    """
    return cast(Function, numba.njit(**_OPTIONS)(function))


def bare_kernel(function: Function) -> Function:
    """A `kernel` that allocates nothing, and so can do without counting references to its arrays.

    Each slice and call otherwise costs atomic operations, which outweigh the work on short runs of values.
    """
    return cast(Function, numba.njit(**_OPTIONS, _nrt=False)(function))
