"""The key `batch`: the shape of a global batch, and how examples fill it."""

from typing import Annotated, Literal

import pydantic
from pydantic import PositiveInt

from jaxdata.configuration import Strict

MAX_LENGTH = 1 << 24
MAX_ROWS = 1 << 20

Length = Annotated[int, pydantic.Field(ge=1, le=MAX_LENGTH)]
RowCount = Annotated[int, pydantic.Field(ge=1, le=MAX_ROWS)]


class Batch(Strict):
    """The shape of a global batch, and how examples fill it: `batch: {rows: 64, length: 2048}`."""

    mode: Literal["pack", "pad", "bucket", "stream"] = "pack"
    """What a row holds. The presets of models that cannot keep packed examples apart default to `pad`.

    - `pack`: whole examples, chosen so that the row is full.
    - `pad`: one example.
    - `bucket`: one example, in the shortest of a few batch shapes that holds it. The lengths are the multiples of 8
      that waste least on a sample of the index.
    - `stream`: the next `length + 1` tokens of all documents end to end, or `length` where labels are not shifted.
      Labels run on across documents, and the tail of an epoch or of a large pool is one more, padded row.
    """
    rows: RowCount
    """The rows of the global batch. The number of hosts must divide it. In bucket mode these are the rows of the
    longest shape, and the other shapes have multiples of it."""
    length: Length
    """The positions in a row."""
    max_segments: PositiveInt | None = None
    """In pack mode, the most examples in a row. There is no limit by default, or one of 64 if examples have values."""
    side_lengths: dict[str, Length] = {}
    """The length of each side of the layout, such as `{encoder: 256}`. The default is the layout's, or `length`."""
    buckets: Annotated[int, pydantic.Field(ge=1, le=64)] = 8
    """In bucket mode, the most shapes."""
    positions: PositiveInt | None = None
    """In bucket mode, the most positions in a batch. The default is `rows * length`."""
    balance: Literal["attention"] | None = None
    """`attention` orders each step's rows so that every rank gets about the same sum of squared segment lengths. One
    order serves every power-of-two number of ranks. With block shuffle, each host then reads from more blocks."""

    @pydantic.model_validator(mode="after")
    def _budget_holds_the_longest(self) -> "Batch":
        if self.mode != "bucket" and (self.positions or self.buckets != 8):
            raise ValueError(f"`buckets` and `positions` are for `mode: bucket`, found `mode: {self.mode}`")
        if self.positions is not None and self.positions < self.rows * self.length:
            raise ValueError(f"`positions` must be at least rows * length = {self.rows * self.length}")
        return self
