"""Costs of the interpreter that a conversion need not pay."""

import contextlib
import gc
import sys
from collections.abc import Iterator

import pyarrow as pa

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
_LARGEST_REUSED_BYTES = 31 << 20


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Parsed rows are many small lists and dicts with no cycles. Walking them can take longer than parsing them."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _OBJECTS_BETWEEN_COLLECTIONS), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


def reuse_buffers() -> None:
    """glibc maps every large buffer afresh, at a fault for each page, until it has once freed a larger one."""
    bytes(_LARGEST_REUSED_BYTES)


def spare_pandas() -> None:
    """pyarrow imports pandas at its first array, only to see whether it was given a Series: a third of a worker's
    start. Once it has looked in vain, it looks again only where it needs pandas. Only for a process that is ours.
    """

    class Absent:
        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Absent)
    pa.array([0])
    sys.meta_path.remove(Absent)
