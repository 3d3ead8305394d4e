"""How every loop of the package is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles on first use, caches on disk, and runs without the GIL.

    Numba checks only a kernel's own file for changes, so a kernel calls kernels of its own file alone.
    """
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))
