"""The kernels that write floats, such as latents and samples, into a batch, and normalise them on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxdata.jit import bare_kernel, from_half
from jaxdata.layouts.engine.instructions import CopyFloats, Instruction

_LEAVE, _ZERO = -1, 0
UNSCALED = np.empty((2, 0), np.float32)
"""The `scale` of values that stay as they are."""
_AT_ONCE = 1 << 14
_LINE_BYTES = 64


class FloatTable(NamedTuple):
    """What each span writes into an array of floats, without loss and with."""

    items: np.ndarray
    """The bytes of one stored value. 0 stands for zeros, and -1 for nothing at all."""
    dim: int
    """The values of one unit of the fields."""

    @classmethod
    def of(cls, variants: Sequence[Sequence[Instruction]]) -> "FloatTable":
        items, dim = np.full(len(variants), _LEAVE), 1
        for number, instructions in enumerate(variants):
            for each in instructions:
                items[number] = _ZERO
                if isinstance(each, CopyFloats):
                    items[number], dim = each.stored.dtype.itemsize, each.stored.gap
        return cls(items, dim)


def write_floats(
    placed: np.ndarray, table: FloatTable, scale: np.ndarray, data: np.ndarray, out: np.ndarray, stride: int, dtype: Any
) -> None:
    """Writes units of this type as `(x - scale[0]) / scale[1]`, in positions of `stride` values.

    For a type of 16 bits, `out` holds its bits. Float16 gets the stored ones.
    """
    items, dim = table
    if dtype == np.float32:
        _write_float32(placed, items, data, scale, out, dim, stride)
    else:
        scratch = np.empty(-(-_AT_ONCE // dim) * dim if dtype == ml_dtypes.bfloat16 else 0, np.float32)
        _write_16_bits(placed, items, data, scale, out.view(np.uint16), dim, stride, scratch)


@intrinsic
def _zero_lines(_: Any, address: Any, count: Any) -> Any:
    """Zeroes cache lines without fetching them. Such stores need a fence before another thread may look."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(8), _LINE_BYTES)
        lines = builder.inttoptr(arguments[0], line.as_pointer())
        with cgutils.for_range(builder, arguments[1]) as loop:
            store = builder.store(line(None), builder.gep(lines, [loop.index]), align=_LINE_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        builder.fence("seq_cst")

    return types.void(types.int64, types.int64), generate


@bare_kernel
def _zero(out: np.ndarray) -> None:
    """Most of a padded batch is zeros, and writing them past the cache makes it about a third faster."""
    address, per_line = np.int64(out.ctypes.data), _LINE_BYTES // out.itemsize
    head = min(int(-address % _LINE_BYTES) // out.itemsize, len(out))
    lines = (len(out) - head) // per_line
    out[:head] = 0
    out[head + lines * per_line :] = 0
    if lines:
        _zero_lines(address + head * out.itemsize, lines)


@bare_kernel
def _prepare(copy: np.void, item: int, data: np.ndarray, out: np.ndarray, dim: int, stride: int) -> tuple[int, int]:
    """Zeroes what the field leaves of a copy. Returns the byte at which the copy's values begin, and their number."""
    first, cells, skipped = copy["position"] * stride, copy["count"] * stride, copy["skip"] * stride
    count = min(max(copy["size"] * dim - skipped, 0), cells) if item else 0
    start = copy["start"] + skipped * item
    if first + cells > len(out) or (count and (start < 0 or start + count * item > len(data))):
        raise AssertionError("A copy reaches beyond its array, or beyond the bytes that were read.")
    _zero(out[first + count : first + cells])
    return start, count


@bare_kernel
def scale_values(data: np.ndarray, start: int, item: int, scale: np.ndarray, out: np.ndarray) -> None:
    """Fills `out` from the float16 or float32 values at byte `start`."""
    mean, std, dim = scale[0], scale[1], scale.shape[1]
    halves, singles = data.view(np.uint16)[start // 2 :], data.view(np.float32)[start // 4 :]
    if not dim:
        for i in range(len(out)):
            out[i] = from_half(halves[i]) if item == 2 else singles[i]
        return
    for frame in range(len(out) // dim):
        first = np.uint64(frame * dim)
        if item == 2:
            for channel in range(np.uint64(dim)):
                out[first + channel] = (from_half(halves[first + channel]) - mean[channel]) / std[channel]
        else:
            for channel in range(np.uint64(dim)):
                out[first + channel] = (singles[first + channel] - mean[channel]) / std[channel]


@bare_kernel
def _write_float32(
    placed: np.ndarray, items: np.ndarray, data: np.ndarray, scale: np.ndarray, out: np.ndarray, dim: int, stride: int
) -> None:
    for index in range(len(placed)):
        copy = placed[index]
        item, first = items[2 * copy["span"] + copy["loss"]], copy["position"] * stride
        if item != _LEAVE:
            start, count = _prepare(copy, item, data, out, dim, stride)
            scale_values(data, start, item, scale, out[first : first + count])


@bare_kernel
def _write_16_bits(
    placed: np.ndarray,
    items: np.ndarray,
    data: np.ndarray,
    scale: np.ndarray,
    out: np.ndarray,
    dim: int,
    stride: int,
    scratch: np.ndarray,
) -> None:
    """Writes bfloat16 by way of `scratch`, or if that is empty, copies float16."""
    for index in range(len(placed)):
        copy = placed[index]
        item, first = items[2 * copy["span"] + copy["loss"]], copy["position"] * stride
        if item == _LEAVE:
            continue
        start, count = _prepare(copy, item, data, out, dim, stride)
        if not len(scratch):
            stored, target = data.view(np.uint16)[start // 2 :], out[first : first + count]
            for i in range(len(target)):
                target[i] = stored[i]
            continue
        for done in range(0, count, len(scratch)):
            target = out[first + done : first + min(done + len(scratch), count)]
            scale_values(data, start + done * item, item, scale, scratch[: len(target)])
            bits = scratch.view(np.uint32)
            for i in range(len(target)):
                target[i] = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16  # to the nearest, ties to even
