"""Writes one array of a batch. It sorts the instructions of all spans into a few passes, each with one kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.layouts.engine import floats
from jaxdata.layouts.engine.instructions import CopyFloats, FieldInstruction, Fill, Instruction

_BYTE = np.dtype(np.uint8)


class SpanInstructions(NamedTuple):
    """What one span writes into the array, either with loss or without."""

    layer: int
    """It is written over the spans of all lower layers."""
    instructions: Sequence[Instruction]


class ArrayWriter:
    """`variants[2 * span + loss]` tells what a copy of that span writes. A position has `stride` columns.

    `scale` has the mean and the deviation with which floats are normalised.
    """

    def __init__(
        self, variants: Sequence[SpanInstructions], dtype: np.dtype, stride: int, scale: np.ndarray = floats.UNSCALED
    ) -> None:
        has_floats = any(isinstance(each, CopyFloats) for _, instructions in variants for each in instructions)
        # The padding span comes first, so in each layer the pass that writes padding does too.
        passes: dict[tuple[int, type, Any], list[list[Any]]] = {}
        for number, (layer, instructions) in enumerate(variants):
            for each in instructions:
                assert each.column + each.width <= stride, "An instruction reaches beyond its array."
                if isinstance(each, CopyFloats) or (has_floats and each == Fill(0, 0, width=stride)):
                    key = layer, CopyFloats, None
                else:
                    key = layer, type(each), each.stored.dtype if isinstance(each, FieldInstruction) else _BYTE
                if key not in passes:
                    passes[key] = [[] for _ in variants]
                passes[key][number].append(each)

        self._dtype, self._stride = _kernel_type(dtype), stride
        self._passes: list[Callable[..., None]] = [
            functools.partial(_float_pass, floats.FloatTable.of(lists), scale, dtype)
            if kind is CopyFloats
            else functools.partial(_pass, kind.kernel, *_tables(lists, dtype), _kernel_type(stored))  # type: ignore[attr-defined]
            for (_, kind, stored), lists in sorted(passes.items(), key=lambda each: each[0][0])
        ]

    def write(self, placed: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
        """Fills the flat array `out` from the placed copies and the bytes that were read."""
        if out.dtype != self._dtype:
            out = out.view(self._dtype)
        for write in self._passes:
            write(placed, data, out, self._stride)


def _pass(
    kernel: Callable[..., None],
    edges: np.ndarray,
    instructions: np.ndarray,
    lists: np.ndarray,
    stored: np.dtype,
    placed: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    kernel(placed, edges, instructions, lists, data if stored is _BYTE else data.view(stored), out, stride)


def _float_pass(
    table: floats.FloatTable,
    scale: np.ndarray,
    dtype: np.dtype,
    placed: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    floats.write_floats(placed, table, data, scale, out.view(dtype), stride)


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
                record[field.name] = float(np.array(value).astype(dtype).view(_kernel_type(dtype)))
            else:
                record[field.name] = int(value)
        records.append(record)
    record_type = np.dtype([(name, type(value)) for name, value in records[0].items()])
    instructions = np.array([tuple(record.values()) for record in records], record_type)
    holds_floats = any(isinstance(value, float) for value in lists)
    return np.cumsum([0, *map(len, variants)]), instructions, np.array(lists, float if holds_floats else int)
