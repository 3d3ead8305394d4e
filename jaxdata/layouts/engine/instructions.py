"""What a span can write into a channel. Parts make instructions with these functions, and the kernels follow them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.layouts.engine import kernels

FLOATS = -1
"""The operation of `jaxdata.layouts.engine.floats`."""


class Stored(NamedTuple):
    """How a field's values lie in the bytes that were read."""

    item: int
    """The bytes of one value."""
    gap: int = 1
    """The values from one unit, such as a frame, to the next."""
    first: int = 0
    """The first value of each unit that is used."""


class Instruction(NamedTuple):
    op: int
    column: int = 0
    width: int = 1
    stored: Stored = Stored(4)
    constants: tuple[int, ...] = ()
    compared: int = 0
    delay: int = 0
    before: int = 0
    end: int = 0
    after: int = 0


def fill(value: int, tail: int | None = None, column: int = 0, width: int = 1) -> Instruction:
    """`value` on as many positions as the span's field has units, and `tail`, by default the same, on the rest."""
    tail = value if tail is None else tail
    return Instruction(kernels.FILL, column, width, before=value, end=tail, after=tail)


def number() -> Instruction:
    """The number that each run holds in its `start`."""
    return Instruction(kernels.NUMBER)


def count() -> Instruction:
    """0, 1, 2, and so on."""
    return Instruction(kernels.COUNT)


def literal(tokens: Sequence[int]) -> Instruction:
    return Instruction(kernels.LITERAL, constants=tuple(tokens))


def tokens(stored: Stored, offsets: Sequence[int] = (0,), compared: int = 0) -> Instruction:
    """For each unit of the field, one token per offset: the value plus the offset.

    A unit is left out if its first `compared` values equal those of the unit before.
    """
    return Instruction(kernels.TOKENS, width=len(offsets), stored=stored, constants=tuple(offsets), compared=compared)


def chat(stored: Stored, labels: bool) -> Instruction:
    """The tokens or the labels of a field that stores each token without loss as `~id`."""
    return Instruction(kernels.CHAT_LABELS if labels else kernels.CHAT_TOKENS, stored=stored, constants=(0,))


def codes(
    stored: Stored, column: int, delays: Sequence[int], before: int, end: int | None, after: int
) -> list[Instruction]:
    """In a column per codebook: `delays[k]` positions of `before`, the codes, `end` once if given, and `after`."""
    end = after if end is None else end
    copy = Instruction(kernels.CODES, column, len(delays), stored, (0,), 0, max(delays), before, end, after)
    if len(set(delays)) == 1:
        return [copy]
    if stored.item == 2:
        return [copy._replace(op=kernels.DELAYED, constants=tuple(delays))]
    return [
        copy._replace(column=column + k, width=1, stored=stored._replace(first=stored.first + k), delay=delay)
        for k, delay in enumerate(delays)
    ]


def floats(stored: Stored) -> Instruction:
    """The field's values end to end, and zeros where they run out."""
    return Instruction(FLOATS, stored=stored)


class Table(NamedTuple):
    """Lists of instructions in the form that the kernels take."""

    instructions: np.ndarray
    edges: np.ndarray
    """Where each list begins, and where the last ends."""
    constants: np.ndarray

    @classmethod
    def of(cls, lists: Sequence[Sequence[Instruction]]) -> "Table":
        records = []
        constants: list[int] = []
        for each in (each for instructions in lists for each in instructions):
            values = each._asdict() | each.stored._asdict() | {"constants": len(constants)}
            records.append(tuple(values[name] for name in kernels.INSTRUCTION.names or ()))
            constants += each.constants
        edges = np.cumsum([0, *map(len, lists)])
        return cls(np.array(records, kernels.INSTRUCTION), edges, np.array(constants, np.int64))
