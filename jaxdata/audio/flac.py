"""Lossless blocks of stored audio. A block is one FLAC frame (RFC 9639), or else plain float32 samples.

FFmpeg writes the frames. A kernel reads them, because training threads need a decoder that never takes the GIL,
and PyAV takes it three times for each frame. The kernel reads what `BlockEncoder` writes: 16 or 24 bits, and
predictors up to order 8. The store has checked the bytes already, so the frames' own checksums are skipped.
Most FLAC files keep to those limits too, so a conversion reads its short clips with the same kernels.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic

from jaxdata.errors import require
from jaxdata.jit import bare_kernel, kernel

BLOCK_SAMPLES = 4096
PADDING = 8
"""The kernel loads eight bytes at a time, so this many must follow the last block."""

_PLAIN = 0
"""The first byte of a block of floats. That of a FLAC frame is 0xFF."""
_MAX_CHANNELS = 8
_ORDER = 8
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10
_FIXED_PREDICTORS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
_ENCODER_OPTIONS = {
    "frame_size": str(BLOCK_SAMPLES),
    "max_prediction_order": str(_ORDER),
    "lpc_type": "cholesky",  # with FFmpeg's default, speech takes a little more space than libFLAC gives it
}
_SYNC = 0x7FFC
_LONGEST_FRAME = 4608
"""Samples. Encoders keep to this at sample rates of up to 48 kHz."""
_PEEKED_BITS = 57
_DAMAGED = -1
"""In place of a position in bits."""
_signed_word = cast(Callable[[Any], int], np.int64)
"""Numba's `int` would keep a word unsigned, and mix it with signed numbers as a float."""


class BlockEncoder:
    """Encodes the blocks of one clip in order. All but the last hold `BLOCK_SAMPLES` samples."""

    def __init__(self, channels: int) -> None:
        self._av, self._channels = require("av", "audio"), channels
        self._encoders: dict[int, Any] = {}

    def encode(self, samples: np.ndarray) -> bytes:
        """From float32 `[channels, samples]`."""
        if self._channels <= _MAX_CHANNELS and samples.min() >= -1 and samples.max() < 1:
            for bits in (16, 24):
                scaled = samples * np.float32(1 << (bits - 1))
                whole = scaled.astype(np.int32)
                if np.array_equal(whole, scaled):
                    return self._frame(whole.astype(np.int16) if bits == 16 else whole << 8)
        return bytes([_PLAIN]) + samples.astype("<f4", copy=False).tobytes()

    def _frame(self, samples: np.ndarray) -> bytes:
        """FFmpeg takes 24 bits at the top of 32. The sample rate is the header's, so any will do here."""
        bits, layout = 8 * samples.itemsize, f"{self._channels}c"
        if bits not in self._encoders:
            encoder = self._encoders[bits] = self._av.CodecContext.create("flac", "w")
            encoder.format, encoder.layout, encoder.sample_rate = f"s{bits}", layout, 16000
            encoder.options = _ENCODER_OPTIONS
        frame = self._av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T).reshape(1, -1), f"s{bits}", layout)
        frame.sample_rate = 16000
        packets = self._encoders[bits].encode(frame)
        if samples.shape[1] < BLOCK_SAMPLES:
            packets += self._encoders[bits].encode(None)
        return bytes(packets[0])


@kernel
def decode_blocks(data: np.ndarray, offsets: np.ndarray, remaining: int, skip: int, output: np.ndarray) -> bool:
    """Fills `output`, `[channels, samples]`, and returns whether the blocks were sound.

    The blocks begin at `offsets` in `data`. From the first one's start, `remaining` samples are left of the clip,
    and the output begins after `skip`.
    """
    channels, wanted = output.shape
    values = np.zeros((channels, _ORDER + BLOCK_SAMPLES), np.int64)  # predictors may look back before the start
    floats = np.empty(channels * BLOCK_SAMPLES, np.float32)
    weights = np.zeros(_ORDER, np.int64)
    for block in range(len(offsets) - 1):
        start, stop = offsets[block], offsets[block + 1]
        count = min(BLOCK_SAMPLES, remaining - block * BLOCK_SAMPLES)
        if not 0 <= start < stop <= len(data) - PADDING or count <= 0:
            return False
        place = block * BLOCK_SAMPLES - skip
        first, end = max(0, -place), min(count, wanted - place)
        if data[start] == _PLAIN:
            if stop - start - 1 != 4 * channels * count:
                return False
            floats.view(np.uint8)[: stop - start - 1] = data[start + 1 : stop]
            for channel in range(channels):
                _scale(floats[channel * count + first :], np.float32(1), output[channel, place + first : place + end])
        else:
            frame = data[start : stop + PADDING]
            if _frame(frame, values, count, weights) != stop - start:
                return False
            unit = np.float32(1 / (1 << (_bits(frame) - 1)))
            for channel in range(channels):
                _scale(values[channel, _ORDER + first :], unit, output[channel, place + first : place + end])
    return True


@kernel
def decode_frames(data: np.ndarray, output: np.ndarray) -> bool:
    """Fills `output`, `[channels, samples]`, from a FLAC file's frames, which `PADDING` bytes follow.

    Returns False if they do not hold just those samples, or use more of the format than this decoder reads.
    """
    channels, wanted = output.shape
    values, weights = np.zeros((channels, _ORDER + _LONGEST_FRAME), np.int64), np.zeros(_ORDER, np.int64)
    start = done = 0
    while start < len(data) - PADDING:
        frame = data[start:]
        count = _frame_samples(frame)
        if _unsigned(frame, 0, 15) != _SYNC or not 0 < count <= min(wanted - done, _LONGEST_FRAME):
            return False
        size = _frame(frame, values, count, weights)
        if size == _DAMAGED:
            return False
        unit = np.float32(1 / (1 << (_bits(frame) - 1)))
        for channel in range(channels):
            _scale(values[channel, _ORDER:], unit, output[channel, done : done + count])
        start, done = start + size, done + count
    return done == wanted and start == len(data) - PADDING


@bare_kernel
def _scale(values: np.ndarray, unit: np.float32, output: np.ndarray) -> None:
    for index in range(len(output)):
        output[index] = np.float32(values[index]) * unit


@bare_kernel
def _bits(frame: np.ndarray) -> int:
    """The bits of a sample, or 0 if they are neither 16 nor 24."""
    code = _unsigned(frame, 28, 3)
    return 16 if code == 4 else 24 if code == 6 else 0


@bare_kernel
def _after_number(frame: np.ndarray) -> int:
    """The position after the frame's number, which is coded as in UTF-8."""
    return 8 * (4 + max(1, _signed_word(leading_zeros(~_peek(frame, 32)))))


@bare_kernel
def _frame_samples(frame: np.ndarray) -> int:
    code = _unsigned(frame, 16, 4)
    if code == 6 or code == 7:
        return _unsigned(frame, _after_number(frame), 8 * (code - 5)) + 1
    return 256 << (code - 8) if code >= 8 else 576 << (code - 2) if code >= 2 else 192 * code


@bare_kernel
def _frame(data: np.ndarray, values: np.ndarray, count: int, weights: np.ndarray) -> int:
    """Decodes the frame that `data` begins with into `values`, and returns its bytes."""
    size_code, rate_code, coupling = _unsigned(data, 16, 4), _unsigned(data, 20, 4), _unsigned(data, 24, 4)
    size_bytes = size_code - 5 if size_code in (6, 7) else 0
    rate_bytes = 0 if rate_code < 12 else 1 if rate_code == 12 else 2
    position, bits = _after_number(data) + 8 * (size_bytes + rate_bytes + 1), _bits(data)
    if not bits or coupling > _MID_SIDE or len(values) != (coupling + 1 if coupling < _LEFT_SIDE else 2):
        return _DAMAGED
    for channel in range(len(values)):
        is_side = coupling >= _LEFT_SIDE and channel == (0 if coupling == _SIDE_RIGHT else 1)
        position = _subframe(data, position, bits + is_side, values[channel, : _ORDER + count], weights)
        if position == _DAMAGED:
            return _DAMAGED
    if coupling >= _LEFT_SIDE:
        _uncouple(coupling, values[0], values[1])
    checksum_bytes = 2
    return (position + 7) // 8 + checksum_bytes


@bare_kernel
def _uncouple(coupling: int, left: np.ndarray, right: np.ndarray) -> None:
    """One channel of such a pair holds the difference of the two."""
    for index in range(_ORDER, len(left)):
        first, second = left[index], right[index]
        if coupling == _LEFT_SIDE:
            right[index] = first - second
        elif coupling == _SIDE_RIGHT:
            left[index] = first + second
        else:
            both = first * 2 + (second & 1)
            left[index], right[index] = (both + second) >> 1, (both - second) >> 1


@bare_kernel
def _subframe(data: np.ndarray, position: int, bits: int, values: np.ndarray, weights: np.ndarray) -> int:
    """Decodes one channel into `values[_ORDER:]`, and returns the position after it."""
    kind, count = _unsigned(data, position + 1, 6), len(values) - _ORDER
    wasted = _signed_word(leading_zeros(_peek(data, position + 8))) + 1 if _unsigned(data, position + 7, 1) else 0
    position, bits = position + 8 + wasted, bits - wasted
    is_constant, is_verbatim, is_fixed, is_linear = kind == 0, kind == 1, 8 <= kind <= 12, 32 <= kind < 32 + _ORDER
    given = 1 if is_constant else count if is_verbatim else kind - 8 if is_fixed else kind - 31
    if bits < 1 or given > count or not (is_constant or is_verbatim or is_fixed or is_linear):
        return _DAMAGED
    for index in range(given):
        values[_ORDER + index] = _signed(data, position, bits)
        position += bits
    weights[:] = 0
    if is_constant:
        values[_ORDER:] = values[_ORDER]
    elif is_fixed:
        for lag in range(given):
            weights[lag] = _FIXED_PREDICTORS[given, lag]
        position = _residual(data, position, values, given, weights, 0)
    elif is_linear:
        precision, shift = _unsigned(data, position, 4) + 1, _unsigned(data, position + 4, 5)
        for lag in range(given):
            weights[lag] = _signed(data, position + 9 + lag * precision, precision)
        position = _residual(data, position + 9 + given * precision, values, given, weights, shift)
    if wasted:
        for index in range(_ORDER, len(values)):
            values[index] <<= wasted
    return position


@bare_kernel
def _residual(data: np.ndarray, position: int, values: np.ndarray, order: int, weights: np.ndarray, shift: int) -> int:
    """The samples after the first `order` come in partitions, each with its own Rice parameter."""
    parameter_bits, partitions = 4 + _unsigned(data, position, 2), 1 << _unsigned(data, position + 2, 4)
    size = (len(values) - _ORDER) // partitions
    if parameter_bits > 5 or size < order or size * partitions != len(values) - _ORDER:
        return _DAMAGED
    position += 6
    for partition in range(partitions):
        parameter = _unsigned(data, position, parameter_bits)
        if parameter == (1 << parameter_bits) - 1:  # an escape to errors without a code, which encoders hardly use
            return _DAMAGED
        errors = values[_ORDER + max(order, partition * size) : _ORDER + (partition + 1) * size]
        position = _rice(data, position + parameter_bits, parameter, errors)
    _predict(values[order:], weights, shift)
    return position


@bare_kernel
def _rice(data: np.ndarray, position: int, parameter: int, errors: np.ndarray) -> int:
    """A code is its high part in unary, as zeros and a one, and then `parameter` low bits. Its last bit is the sign."""
    window, available = np.uint64(0), 0
    for index in range(len(errors)):
        if index % 4 == 0:  # four codes nearly always fit, and the processor predicts a regular branch
            window, available = _peek(data, position), _PEEKED_BITS
        high = _signed_word(leading_zeros(window))
        length = high + 1 + parameter
        if length <= available:
            low = _signed_word(window >> np.uint64(64 - length)) - (1 << parameter)
            window, available = window << np.uint64(length), available - length
        else:
            high = 0
            while position + high < 8 * len(data) and not _unsigned(data, position + high, 1):
                high += 1
            low, length = _unsigned(data, position + high + 1, parameter), high + 1 + parameter
            window, available = _peek(data, position + length), _PEEKED_BITS
        position += length
        code = (high << parameter) + low
        errors[index] = (code >> 1) ^ -(code & 1)
    return position


@bare_kernel
def _predict(values: np.ndarray, weights: np.ndarray, shift: int) -> None:
    """Adds to each error after the first `_ORDER` values its prediction from the samples before it."""
    w1, w2, w3, w4 = weights[0], weights[1], weights[2], weights[3]
    w5, w6, w7, w8 = weights[4], weights[5], weights[6], weights[7]
    for at in range(len(values) - _ORDER):
        older = w8 * values[at] + w7 * values[at + 1] + w6 * values[at + 2] + w5 * values[at + 3]
        newer = w4 * values[at + 4] + w3 * values[at + 5] + w2 * values[at + 6] + w1 * values[at + 7]
        values[at + _ORDER] += (older + newer) >> shift


@bare_kernel
def _peek(data: np.ndarray, position: int) -> np.uint64:
    """The `_PEEKED_BITS` or more bits from a position, at the top of a word. It never reads outside `data`."""
    return _big_endian_word(data, min(position >> 3, len(data) - 8)) << np.uint64(position & 7)


@intrinsic
def _big_endian_word(_typing_context: Any, data: Any, start: Any) -> Any:
    """Eight bytes at any alignment in one load, which numba has no other way to spell."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = builder.gep(context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]])
        word = context.get_value_type(types.uint64)
        return builder.bswap(builder.load(builder.bitcast(address, word.as_pointer()), align=1))

    return types.uint64(data, start), generate


@bare_kernel
def _unsigned(data: np.ndarray, position: int, bits: int) -> int:
    return _signed_word(_peek(data, position) >> np.uint64(1) >> np.uint64(63 - bits))


@bare_kernel
def _signed(data: np.ndarray, position: int, bits: int) -> int:
    return _signed_word(_peek(data, position)) >> (64 - bits)
