"""Writes one array of a batch. It sorts the instructions of all spans into a few passes, each with one kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine import floats
from jaxdata.layouts.engine.instructions import CopyDelayed, CopyFloats, CopyUnits, FieldInstruction, Fill, Instruction

_BYTE = np.dtype(np.uint8)
_GroupKey = tuple[int, Any, np.dtype]
_Groups = dict[_GroupKey, list[list[Any]]]


class SpanInstructions(NamedTuple):
    """What one span writes into the array, either with loss or without."""

    layer: int
    """It is written over the spans of all lower layers."""
    instructions: Sequence[Instruction]


class _Pass(NamedTuple):
    """One call of a kernel."""

    kernel: Callable[..., Any]
    tables: tuple[Any, ...]
    stored: np.dtype
    """The type as which the kernel reads the data."""
    arguments: tuple[Any, ...]
    """What the kernel takes after the array and its stride."""


class ArrayWriter:
    """`variants[2 * span + loss]` tells what a copy of that span writes. A position has `stride` columns.

    `scale` has the mean and the deviation with which floats are normalised.
    """

    def __init__(
        self, variants: Sequence[SpanInstructions], dtype: np.dtype, stride: int, scale: np.ndarray = floats.UNSCALED
    ) -> None:
        groups, padding = _grouped(variants, stride), _padding(variants[0].instructions)
        leader = None if padding is None else _leave_padding_to_one_pass(groups, padding)

        self._dtype, self._stride = _kernel_type(dtype), stride
        self._padding = _cell(padding, dtype) if leader and padding is not None else None
        self._passes = []
        for key in sorted(groups, key=lambda key: (key != leader, key[0])):
            _, kind, stored = key
            if kind is CopyFloats:
                _check_floats(groups[key], dtype)
                tables = floats.FloatTable.of(groups[key]), scale
                self._passes.append(_Pass(floats.write_floats, tables, _BYTE, (dtype,)))
            else:
                no_padding = (math.nan,) if kind.pads else ()
                self._passes.append(_Pass(kind.kernel, _tables(groups[key], dtype), _kernel_type(stored), no_padding))

    def write(self, placed: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
        """Fills the flat array `out` from the placed copies and the bytes that were read."""
        if out.dtype is not self._dtype:
            out = out.view(self._dtype)
        padding = self._padding
        for kernel, tables, stored, arguments in self._passes:
            source = data if stored is _BYTE else data.view(stored)
            if padding is None:
                kernel(placed, *tables, source, out, self._stride, *arguments)
            else:
                done = kernel(placed, *tables, source, out, self._stride, padding)
                if done < len(out):
                    out[done:] = padding
                padding = None


def _grouped(variants: Sequence[SpanInstructions], stride: int) -> _Groups:
    """Each variant's instructions, by their layer, their kind and the type of their field.

    The padding span comes first, and so does the group that writes it.
    """
    has_floats = any(isinstance(each, CopyFloats) for _, instructions in variants for each in instructions)
    groups: _Groups = {}
    for number, (layer, instructions) in enumerate(variants):
        for each in instructions:
            assert each.column + each.width <= stride, "An instruction reaches beyond its array."
            if isinstance(each, CopyFloats) or (has_floats and each == Fill(0, width=stride)):
                key: _GroupKey = layer, CopyFloats, _BYTE
            else:
                key = layer, type(each), each.stored.dtype if isinstance(each, FieldInstruction) else _BYTE
            if key not in groups:
                groups[key] = [[] for _ in variants]
            groups[key][number].append(each)
    return groups


def _leave_padding_to_one_pass(groups: _Groups, padding: float) -> _GroupKey | None:
    """Chooses the group whose kernel also writes the padding, if any, and drops the other fills of padding."""
    fills = 0, Fill, _BYTE
    if fills not in groups:
        return None
    needed = [[each for each in own if each.value != padding] for own in groups[fills]]
    copies = (key for kind in (CopyDelayed, CopyUnits) for key in groups if key[:2] == (0, kind))
    leader = next(copies, fills if any(needed) else None)
    if any(needed):
        groups[fills] = needed
    elif leader:
        del groups[fills]
    return leader


def _check_floats(variants: Sequence[Sequence[Instruction]], dtype: np.dtype) -> None:
    stored = {each.stored.dtype for own in variants for each in own if isinstance(each, CopyFloats)}
    if dtype.name not in ("float32", "bfloat16") and stored - {dtype}:
        raise ConfigError(f"A part copies a field of floats into a channel of {dtype}. Declare the channel as float32.")


def _padding(instructions: Sequence[Instruction]) -> float | None:
    """The value that the instructions of padding write into the most columns."""
    widest = max(instructions, key=lambda each: each.width, default=None)
    return widest.value if isinstance(widest, Fill) else None


def _cell(value: float, dtype: np.dtype) -> float:
    """What a kernel must write, so that an array of this type holds the value."""
    return float(np.array(value).astype(dtype).view(_kernel_type(dtype)))


def _kernel_type(dtype: np.dtype) -> np.dtype:
    """Kernels get booleans as bytes, and floats of 16 bits, which numba lacks, as their bits."""
    if dtype.kind == "b":
        return _BYTE
    return np.dtype(np.uint16) if dtype.itemsize == 2 and dtype.kind not in "iu" else dtype


def _tables(variants: Sequence[Sequence[Instruction]], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Instructions of one kind, for an array of this type, as the `edges`, `instructions` and `lists` of a kernel."""
    records: list[dict[str, float]] = []
    lists: list[float] = []
    for instruction in (each for instructions in variants for each in instructions):
        record: dict[str, float] = {}
        for field in dataclasses.fields(instruction):
            value = getattr(instruction, field.name)
            if field.name == "stored":
                record |= {"gap": value.gap, "first": value.first}
            elif isinstance(value, tuple):
                record[field.name] = len(lists)
                lists += value
            elif field.type is float:
                record[field.name] = _cell(value, dtype)
            else:
                record[field.name] = int(value)
        records.append(record)
    record_type = np.dtype([(name, type(value)) for name, value in records[0].items()])
    instructions = np.array([tuple(record.values()) for record in records], record_type)
    holds_floats = any(isinstance(value, float) for value in lists)
    return np.cumsum([0, *map(len, variants)]), instructions, np.array(lists, float if holds_floats else int)
