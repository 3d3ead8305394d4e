"""What a pipeline's batches hold, for code that places, converts or models them without knowing the layout."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class ArrayDescription:
    """One array of a batch.

    ```python
    pipeline.description.arrays["labels"].shape  # (8,) for eight codebooks
    ```
    """

    kind: Literal["sequence", "side", "value"]
    """A sequence is `[rows, length, *shape]`, and a side the same with a length of its own.

    A value belongs to an example. It is `[rows, max_segments, *shape]` in pack mode, and otherwise `[rows, *shape]`.
    """
    channel: str
    """For a sequence or a side, one of the layout's channels, or `segment_ids`, `positions` or `source_ids`.

    A `+` joins several. For a value, this is `number`, `category`, `vector`, `present` or `random_key`.
    """
    shape: tuple[int, ...]
    """The shape of one position, or of one example's value."""
    dtype: np.dtype
    side: str = ""
    """The name of the side that it belongs to, or "" for the main sequence."""
    label: bool = False
    """Whether it holds labels, or values that go with them."""


@dataclasses.dataclass(frozen=True)
class BatchDescription:
    """The arrays of every batch of a pipeline.

    ```python
    labels = batch[pipeline.description.name_of("token_labels")]
    ```
    """

    arrays: Mapping[str, ArrayDescription]
    """Each array by its name."""
    shifted: bool
    """The label at a position is what the next position holds."""
    packed: bool
    """A row can hold several examples, as in pack and stream mode."""
    max_segments: int | None
    """The length of the second axis of values. None where they have no such axis."""
    side_lengths: Mapping[str, int]
    """The positions that each side has in a row."""
    vocab_size: int | None
    """One more than the largest token. None if a `tokens` field was stored without its vocabulary's size."""
    code_vocab_size: int
    """One more than the largest value in a code channel, with the layout's start, end and pad codes, or 0."""

    @property
    def sequences(self) -> list[str]:
        """The arrays whose second axis is the row's length."""
        return self._names("sequence")

    @property
    def sides(self) -> list[str]:
        """The arrays whose second axis is a side's length."""
        return self._names("side")

    @property
    def values(self) -> list[str]:
        """The arrays that have one entry for each example."""
        return self._names("value")

    def name_of(self, channel: str, side: str = "") -> str | None:
        """The array that holds exactly this channel, in the main sequence or in a side."""
        names = (name for name, array in self.arrays.items() if (array.channel, array.side) == (channel, side))
        return next(names, None)

    def shapes(self, rows: int, length: int) -> dict[str, tuple[int, ...]]:
        """The whole shape of each array, in a batch of so many rows of this length."""
        shapes = {}
        for name, array in self.arrays.items():
            if array.kind == "value":
                leading = (rows, self.max_segments) if self.max_segments else (rows,)
            else:
                leading = (rows, self.side_lengths[array.side] if array.side else length)
            shapes[name] = (*leading, *array.shape)
        return shapes

    def _names(self, kind: str) -> list[str]:
        return [name for name, array in self.arrays.items() if array.kind == kind]
