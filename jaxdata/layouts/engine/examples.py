"""Examples of one source as the parts of a layout see them: the sizes of their fields, and where their bytes lie."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

REFERENCE = "reference"
REFERENCE_TEXT = "reference_text"

NO_DATA = np.frombuffer(b"", np.uint8)

Allocate = Callable[[int, np.dtype], np.ndarray]
"""Gives a flat array of this size and type, whose contents do not matter."""


class Slot(NamedTuple):
    """A field that a layout reads. Each slot is a column of the tables in `ExampleSizes`."""

    field: str
    role: str
    """`target`, `transcript`, `reference`, `reference_text`, `words`, `value` or `other`."""
    aspect: str = "length"
    """The index column that holds its size in the layout."""
    foreign: bool = False
    """It is read from the reference's record."""


class Turns(NamedTuple):
    """The earlier turns that the plan has given to some examples."""

    counts: np.ndarray
    """How many each example has."""
    records: np.ndarray
    """Of all those turns, example by example, and the oldest first."""
    loss: np.ndarray
    """Whether each of them has loss."""
    own_loss: np.ndarray
    """Whether each example's own turn has."""


class Computed:
    """Tokens that parts work out as they expand. They will follow the bytes that were read, for runs to copy."""

    def __init__(self, data: np.ndarray) -> None:
        self._pieces, self._end = [data], len(data)

    def add(self, tokens: np.ndarray) -> int:
        """Takes int32 tokens, and returns the byte at which they will begin."""
        self._pieces.append(tokens.view(np.uint8))
        self._end += tokens.nbytes
        return self._end - tokens.nbytes

    def data(self, allocate: Allocate = np.empty) -> np.ndarray:
        if len(self._pieces) == 1:
            return self._pieces[0]
        data = np.concatenate(self._pieces, out=allocate(self._end, NO_DATA.dtype))
        data.flags.writeable = False
        return data


class ExampleSizes(NamedTuple):
    """Lengths follow from `sizes` and `noise` alone. The rest is there once the fields have been read."""

    sizes: np.ndarray
    """`[examples, slots]`: the tokens or frames that are used of each field."""
    starts: np.ndarray
    """`[examples, slots]`: the byte of `data` at which they begin."""
    data: np.ndarray = NO_DATA
    noise: np.ndarray | None = None
    """Random bits for each example, new in each epoch. None: a choice counts as its longest option."""
    loss: np.ndarray | None = None
    """False for the examples that have no loss at all. None: all have."""
    first_frames: np.ndarray | None = None
    """Where in its recording each example's crop or window begins. None: at 0."""
    computed: Computed | None = None
    earlier: "ExampleSizes | None" = None
    """The earlier turns of all the examples, in order."""
    earlier_counts: np.ndarray | None = None

    @classmethod
    def unread(cls, sizes: np.ndarray, noise: np.ndarray | None = None) -> "ExampleSizes":
        sizes = np.ascontiguousarray(sizes, np.int64)
        return cls(sizes, sizes, noise=noise)

    def with_data(self, data: np.ndarray) -> "ExampleSizes":
        return self._replace(data=data, earlier=self.earlier and self.earlier._replace(data=data))

    def with_computed(self, computed: Computed) -> "ExampleSizes":
        return self._replace(computed=computed, earlier=self.earlier and self.earlier._replace(computed=computed))

    def take(self, which: np.ndarray) -> "ExampleSizes":
        """Some of the examples, without their earlier turns."""
        columns = (self.noise, self.loss, self.first_frames)
        noise, loss, first_frames = (None if column is None else column[which] for column in columns)
        return ExampleSizes(self.sizes[which], self.starts[which], self.data, noise, loss, first_frames, self.computed)
