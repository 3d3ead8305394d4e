"""Examples of one source as the parts of a layout see them: the sizes of their fields, and where their bytes lie."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdata.fields.codes import repeats

REFERENCE = "reference"
REFERENCE_TEXT = "reference_text"

NO_DATA = np.frombuffer(b"", np.uint8)

Allocate = Callable[[int, np.dtype], np.ndarray]
"""Gives a flat array of this size and type, whose contents do not matter."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """A field as a layout reads it. Each slot is a column of the tables in `ExampleSizes`."""

    field: str
    role: str = "other"
    """One of `target`, `transcript`, `reference`, `reference_text`, `words`, `value`, `along` and `other`."""
    column: str = "length"
    """The index column that holds its size in the layout."""
    foreign: bool = False
    """It is read from the reference's record."""
    follows: int | None = None
    """A slot of the role `along` has one unit for each unit of this other slot."""

    @property
    def is_reference(self) -> bool:
        """Whether it holds the reference's audio or text, from whichever record."""
        return self.role in (REFERENCE, REFERENCE_TEXT)

    @property
    def drops_repeats(self) -> bool:
        """Whether the layout leaves out the frames that repeat the one before."""
        return self.column in ("changes", "coarse_changes")

    def dropped_frames(self, values: np.ndarray) -> np.ndarray:
        """The numbers of the repeated frames that the layout leaves out of these values."""
        if not self.drops_repeats:
            return np.empty(0, np.int64)
        return repeats(values, values.shape[1] if self.column == "changes" else 1)


class Turns(NamedTuple):
    """The earlier turns that the plan has given to some examples."""

    counts: np.ndarray
    """The number of earlier turns that each example has."""
    records: np.ndarray
    """The records of all those turns, example by example, and the oldest first."""
    loss: np.ndarray
    """Whether each of them has loss."""
    own_loss: np.ndarray
    """Whether each example's own turn has loss."""


class Computed:
    """Tokens that parts work out as they expand. They will follow the bytes that were read, for the kernels to copy."""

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
    """Random bits for each example, new in each epoch. Without them, a choice counts as its longest option."""
    loss: np.ndarray | None = None
    """False for the examples that have no loss at all. With None, all have loss."""
    first_frames: np.ndarray | None = None
    """Where in its recording each example's crop or chunk begins. None stands for 0."""
    computed: Computed | None = None
    earlier: "ExampleSizes | None" = None
    """The earlier turns of all the examples, in order."""
    earlier_counts: np.ndarray | None = None
    """The number of earlier turns that each example has."""
    made_up: bool = False
    """The data only stands in for values that were not read, so a part must not check it."""

    @classmethod
    def unread(cls, sizes: np.ndarray, noise: np.ndarray | None = None) -> "ExampleSizes":
        sizes = np.ascontiguousarray(sizes, np.int64)
        return cls(sizes, sizes, noise=noise)

    def with_data(self, data: np.ndarray, made_up: bool = False) -> "ExampleSizes":
        changes: dict[str, Any] = {"data": data, "made_up": made_up}
        return self._replace(earlier=self.earlier and self.earlier._replace(**changes), **changes)

    def with_computed(self, computed: Computed) -> "ExampleSizes":
        return self._replace(computed=computed, earlier=self.earlier and self.earlier._replace(computed=computed))

    def select(self, which: np.ndarray) -> "ExampleSizes":
        """Some of the examples, without their earlier turns."""
        columns = (self.noise, self.loss, self.first_frames)
        noise, loss, first_frames = (None if column is None else column[which] for column in columns)
        sizes, starts = self.sizes[which], self.starts[which]
        return ExampleSizes(sizes, starts, self.data, noise, loss, first_frames, self.computed, made_up=self.made_up)

    def uniform(self, salt: int) -> np.ndarray:
        """For each example, a number from 0 up to 1 that follows from its noise. Each `salt` gives independent ones."""
        assert self.noise is not None
        # This is SplitMix64's step and mix.
        bits = self.noise.view(np.uint64) + np.uint64(salt * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return (bits >> np.uint64(11)) / 2**53
