"""What a span can write into a channel. Each kind of instruction has one kernel that follows it.

A part needs only the functions at the end, which choose among the kinds.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxdata.layouts.engine import kernels
from jaxdata.layouts.engine.channels import IGNORED

ALL_COLUMNS = 0
"""As the `width` of an instruction, this stands for the width of its channel."""


class Stored(NamedTuple):
    """How a field's values lie in the bytes that were read."""

    dtype: np.dtype
    gap: int = 1
    """The values from one unit, such as a frame, to the next."""
    first: int = 0
    """The first value of each unit that is used."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Instruction:
    """Writes `width` columns of a channel, from `column` on. Its fields become the record that its kernel reads."""

    kernel: ClassVar[Callable[..., int | None]]
    pads: ClassVar[bool] = False
    """Its kernel takes a `padding`."""
    column: int = 0
    width: int = ALL_COLUMNS


@dataclasses.dataclass(frozen=True)
class Fill(Instruction):
    """Writes `value` on the span's positions from `begin` up to `end`. Either can count from the end of its units."""

    kernel = kernels.fill
    pads = True
    value: float
    begin: int = 0
    end: int = 1 << 62
    begin_after_units: bool = False
    end_after_units: bool = False


@dataclasses.dataclass(frozen=True)
class Spell(Instruction):
    """Writes one of the `values` on each position."""

    kernel = kernels.spell
    values: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Count(Instruction):
    """Writes 0, 1, 2 and so on. With a `step` of 0, it writes the number that each copy holds in its `start`."""

    kernel = kernels.count
    step: int


@dataclasses.dataclass(frozen=True)
class FieldInstruction(Instruction):
    """An instruction that reads the span's field."""

    stored: Stored


@dataclasses.dataclass(frozen=True)
class CopyUnits(FieldInstruction):
    """Writes a unit of the field on each position, from the span's position `delay` on."""

    kernel = kernels.copy_units
    pads = True
    delay: int = 0


@dataclasses.dataclass(frozen=True)
class CopyDelayed(FieldInstruction):
    """Writes in each column its `delay` positions of `before`, a value of each unit, `end` once, and then `after`."""

    kernel = kernels.copy_delayed
    pads = True
    delays: tuple[int, ...]
    shifts: tuple[int, ...]
    """At position p, column k holds the field's value number `p * gap + shifts[k] + k`."""
    before: int
    end: int
    after: int
    masks: tuple[int, ...] = kernels.LANE_MASKS


@dataclasses.dataclass(frozen=True)
class CopyRepeated(FieldInstruction):
    """Writes each unit of the field on so many positions in a row."""

    kernel = kernels.copy_repeated
    times: int


@dataclasses.dataclass(frozen=True)
class CopyAsTokens(FieldInstruction):
    """Writes a token for each of the first `codebooks` codes of each frame: the code plus its codebook's offset."""

    kernel = kernels.copy_as_tokens
    codebooks: int
    offsets: tuple[int, ...]
    compared: int = 0
    """A frame is left out if so many of its first codes equal those of the frame before."""


@dataclasses.dataclass(frozen=True)
class CopyChat(FieldInstruction):
    """Writes the tokens or the labels of a field that stores which tokens have loss."""

    kernel = kernels.copy_chat
    as_labels: bool
    ignored: int = IGNORED


@dataclasses.dataclass(frozen=True)
class CopyFloats(FieldInstruction):
    """Writes the field's floats end to end, and zeros where they run out. `floats.py` has its kernels."""


def fill(value: float) -> list[Instruction]:
    """Writes one value on every position of a span.

    ```python
    binder.span({IMAGE_MASK: fill(True)}, Size(image.slot))
    ```
    """
    return [Fill(value)]


def literal(values: Sequence[float]) -> list[Instruction]:
    """Writes these values, one to a position.

    ```python
    binder.span({CORNER: literal([1, 0, 2])}, Size(extra=3))
    ```
    """
    return fill(values[0]) if len(set(values)) == 1 else [Spell(tuple(values))]


def copy(stored: Stored) -> list[Instruction]:
    """Writes the units of the span's field, one to a position. Integers become the channel's type, floats too.

    ```python
    image = binder.read("image", ArrayField)
    binder.span({PATCHES: copy(image.stored)}, Size(image.slot))
    ```
    """
    return [CopyFloats(stored) if stored.dtype.kind == "f" else CopyUnits(stored, width=stored.gap)]


def fill_units(value: float, tail: float) -> list[Instruction]:
    """Writes `value` on as many positions as the span's field has units, and `tail` on the rest."""
    if value == tail:
        return fill(value)
    return [Fill(value, end=0, end_after_units=True), Fill(tail, begin_after_units=True)]


def framed(
    stored: Stored, column: int, width: int, delay: int, before: float, end: float, after: float
) -> list[Instruction]:
    """Writes `delay` positions of `before`, a unit of the field on each position, `end` once, and then `after`."""
    columns: dict[str, Any] = {"column": column, "width": width}
    return [
        *[Fill(before, end=delay, **columns)] * bool(delay),
        CopyUnits(stored, delay, **columns),
        Fill(end, delay, delay + 1, begin_after_units=True, end_after_units=True, **columns),
        Fill(after, delay + 1, begin_after_units=True, **columns),
    ]


def codes(
    stored: Stored, column: int, order: Sequence[int], delays: Sequence[int], before: int, end: int | None, after: int
) -> list[Instruction]:
    """Column k gets `delays[k]` positions of `before`, the codebook `order[k]`, `end` once if given, and `after`."""
    end, width = after if end is None else end, len(delays)
    if len(set(delays)) == 1 and list(order) == list(range(width)):
        return framed(stored, column, width, delays[0], before, end, after)
    shifts = tuple(stored.first + order[k] - k - delays[k] * stored.gap for k in range(width))
    return [CopyDelayed(stored, tuple(delays), shifts, before, end, after, column=column, width=width)]
