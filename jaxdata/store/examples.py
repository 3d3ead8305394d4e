"""A batch of examples in columns, as a converter hands it to the store."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxdata.jit import kernel

if TYPE_CHECKING:
    import pyarrow as pa


class Ragged(NamedTuple):
    """The values of many examples end to end: `[total]`, or `[total, width]` for a field with a width."""

    values: np.ndarray
    lengths: np.ndarray
    """A vector has length 1, and a null has length 0."""
    present: np.ndarray | None = None
    """False where an optional field is null. None: nowhere."""


@dataclasses.dataclass(frozen=True)
class Examples:
    """Checked examples: the store trusts their values and refuses only a wrong dtype or shape."""

    ids: "pa.Array"
    splits: "pa.Array"
    """Strings. A null marks a record that is only a reference."""
    columns: "dict[str, Ragged | pa.Array]"
    """Arrow arrays for strings, categories (as strings) and numbers (int64 or float64); else `Ragged`."""
    groups: "pa.Array | None" = None


@kernel
def count_changes(codes: np.ndarray, lengths: np.ndarray, compared: int) -> np.ndarray:
    """Per example, the frames left once those whose first `compared` codes repeat are dropped."""
    counts = np.zeros(len(lengths), np.int64)
    first = 0
    for example, length in enumerate(lengths):
        for frame in range(first, first + length):
            changed = frame == first
            k = 0
            while not changed and k < compared:
                changed = codes[frame, k] != codes[frame - 1, k]
                k += 1
            counts[example] += changed
        first += length
    return counts
