"""The kernels that write placed copies into one array of a batch. Each follows one kind of instruction.

They all take the same arguments:

- `placed` are the copies of the batch.
- `instructions[edges[n] : edges[n + 1]]` are those for a copy with `n = 2 * span + loss`. `instructions.py` explains
  their fields. A field that holds a list is an index into `lists`.
- `source` is the data that was read, as the type of the instructions' field.
- `out` is the flat array, in which a position has `stride` columns.

Three of them also take a `padding`. Unless that is NaN, they write it into every cell that they pass over, and
return the cell that they have got to. An array is then first written from its start to its end, which takes a fifth
less time than writes with gaps between them.

No kernel leaves its arrays, whatever copies it is given. Unsigned indices spare the loops numba's test for negative
ones.
"""

import functools
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxdata.jit import bare_kernel, inner_kernel

Array = np.ndarray

_LANES = 8
"""The values that are written at once. LLVM's own vector loops need more than a frame has codes."""
_ZERO = cast(int, np.int64(0))
"""Numba would compile a function again for each literal integer that it is called with."""
LANE_MASKS = tuple(-(k == lane) for k in range(_LANES) for lane in range(_LANES))
"""For each lane, a vector that keeps only that lane. The kernel gets them as data, because LLVM would turn constant
masks into one scalar load for each lane, at half the speed."""


@intrinsic
def _fill_lanes(_typing_context: Any, out: Any, at: Any, value: Any) -> Any:
    """Does `out[at : at + _LANES] = value`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        lane = context.cast(builder, arguments[2], value, out.dtype)
        _store_lanes(context, builder, out, arguments[0], arguments[1], _vector(builder, [lane] * _LANES))

    return types.none(out, at, value), generate


@intrinsic
def _copy_lanes(_typing_context: Any, out: Any, at: Any, source: Any, first: Any, add: Any) -> Any:
    """Does `out[at : at + _LANES] = source[first : first + _LANES] + add`. Nothing is added to floats."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values = builder.load(_lanes_at(context, builder, source, *arguments[2:4]), align=1)
        values = _converted(context, builder, values, source.dtype, out.dtype)
        if isinstance(out.dtype, types.Integer):
            lane = context.cast(builder, arguments[4], types.int64, out.dtype)
            values = builder.add(values, _vector(builder, [lane] * _LANES))
        _store_lanes(context, builder, out, arguments[0], arguments[1], values)

    return types.none(out, at, source, first, types.int64), generate


@intrinsic
def _delay_lanes(
    _typing_context: Any, out: Any, source: Any, delays: Any, shifts: Any, places: Any, fillers: Any, masks: Any
) -> Any:
    """Does `_delay_column` for `_LANES` neighbouring columns at once, which is several times as fast.

    `places` are `(at, stride, first, gap, size, begin, stop)`. At position p, lane k has `source[first + p * gap +
    shifts[k] + k]`. A whole vector is loaded for each lane, so the caller must see that all of them lie in `source`.
    `masks` are `LANE_MASKS`.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        # The loop needs nearly every register. Inlined or unrolled, it keeps some in memory and takes twice as long.
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optsize")
        at, stride, first, gap, size, begin, stop = cgutils.unpack_tuple(builder, arguments[4])
        cell = context.get_data_type(out.dtype)

        def everywhere(number: Any) -> Any:
            return _vector(builder, [builder.trunc(number, cell)] * _LANES)

        def loaded(array_type: Any, array: Any, index: Any) -> Any:
            return builder.load(_lanes_at(context, builder, array_type, array, index), align=1)

        before, end, after = map(everywhere, cgutils.unpack_tuple(builder, arguments[5]))
        late, frames = builder.trunc(loaded(delays, arguments[2], at.type(0)), before.type), everywhere(size)
        all_shifts = loaded(shifts, arguments[3], at.type(0))
        firsts = [builder.add(first, builder.extract_element(all_shifts, at.type(k))) for k in range(_LANES)]
        code_lanes = ir.VectorType(context.get_data_type(source.dtype), _LANES)
        own_lane = [builder.trunc(loaded(masks, arguments[6], at.type(_LANES * k)), code_lanes) for k in range(_LANES)]
        first_frame = builder.sub(everywhere(begin), late)
        next_frame = cgutils.alloca_once_value(builder, first_frame)
        with cgutils.for_range_slice(builder, begin, stop, at.type(1)) as (position, _):
            row, frame = builder.mul(position, gap), builder.load(next_frame)
            builder.store(builder.add(frame, everywhere(at.type(1))), next_frame)
            lanes = [loaded(source, arguments[1], builder.add(each, row)) for each in firsts]
            codes = functools.reduce(builder.or_, map(builder.and_, lanes, own_lane))
            values = builder.select(builder.icmp_signed("==", frame, frames), end, after)
            values = builder.select(builder.icmp_signed("<", frame, frame.type(None)), before, values)
            codes = _converted(context, builder, codes, source.dtype, out.dtype)
            values = builder.select(builder.icmp_unsigned("<", frame, frames), codes, values)
            _store_lanes(context, builder, out, arguments[0], builder.add(at, builder.mul(position, stride)), values)

    return types.none(out, source, delays, shifts, places, fillers, masks), generate


def _lanes_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(address, ir.VectorType(context.get_data_type(array_type.dtype), _LANES).as_pointer())


def _store_lanes(context: Any, builder: Any, array_type: Any, array: Any, index: Any, values: Any) -> None:
    builder.store(values, _lanes_at(context, builder, array_type, array, index), align=1)


def _vector(builder: Any, lanes: list[Any]) -> Any:
    vector = ir.VectorType(lanes[0].type, _LANES)(None)
    for k, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, ir.IntType(32)(k))
    return vector


def _converted(context: Any, builder: Any, values: Any, stored: Any, wanted: Any) -> Any:
    """Lanes of integers as wider integers or as floats. Lanes of the wanted type stay as they are."""
    if stored == wanted:
        return values
    if isinstance(wanted, types.Float):
        convert = builder.sitofp if stored.signed else builder.uitofp
    else:
        convert = builder.sext if stored.signed else builder.zext
    return convert(values, ir.VectorType(context.get_data_type(wanted), _LANES))


@inner_kernel
def _fill(out: Array, begin: int, end: int, value: float) -> None:
    """Does `out[begin:end] = value`."""
    is_long = end - begin >= _LANES
    while begin < end:
        if is_long:
            _fill_lanes(out, min(begin, end - _LANES), value)  # the last lanes may overlap others
            begin += _LANES
        else:
            out[np.uint64(begin)] = value
            begin += 1


@inner_kernel
def _copy(
    source: Array, first: int, gap: int, out: Array, at: int, stride: int, count: int, width: int, add: int
) -> None:
    """Copies `width` values from each of `count` units, which lie `gap` apart, to positions that lie `stride` apart."""
    if count > 0 and (first < 0 or first + (count - 1) * gap + width > len(source)):
        raise AssertionError("A copy reaches beyond the bytes that were read.")
    if width == stride and width == gap:
        count, width = 1, count * width
    if width < _LANES:
        for k in range(width):
            unit, to, left = first + k, at + k, count
            while left > 0:
                out[np.uint64(to)] = source[np.uint64(unit)] + add
                unit, to, left = unit + gap, to + stride, left - 1
        return
    for i in range(count):
        for step in range(0, width, _LANES):
            k = min(step, width - _LANES)
            _copy_lanes(out, at + i * stride + k, source, first + i * gap + k, add)


@inner_kernel
def _instructions_of(copy: np.void, edges: Array, out: Array, stride: int) -> tuple[int, int]:
    """The first of a copy's instructions, and their end."""
    if (copy["position"] + copy["count"]) * stride > len(out):
        raise AssertionError("A copy reaches beyond its array.")
    variant = np.uint64(2 * copy["span"] + copy["loss"])
    return edges[variant], edges[variant + np.uint64(1)]


@bare_kernel
def fill(
    placed: Array,
    edges: Array,
    instructions: Array,
    lists: Array,
    source: Array,
    out: Array,
    stride: int,
    padding: float,
) -> int:
    """Follows `Fill`: one value on a stretch of positions."""
    done = len(out) if np.isnan(padding) else 0
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how, width = instructions[number], instructions[number]["width"]
            begin = max(how["begin"] + how["begin_after_units"] * copy["size"] - copy["skip"], 0)
            stop = min(how["end"] + how["end_after_units"] * copy["size"] - copy["skip"], copy["count"])
            at, cells = (copy["position"] + begin) * stride, (stop - begin) * stride
            if cells > 0:
                _fill(out, done, at if width == stride else at + cells, padding)
                done, row = max(done, at + cells), at + how["column"]
                step, width = (cells, cells) if width == stride else (stride, width)
                while row < at + cells:
                    _fill(out, row, row + width, how["value"])
                    row += step
    return done


@bare_kernel
def spell(
    placed: Array, edges: Array, instructions: Array, lists: Array, source: Array, out: Array, stride: int
) -> None:
    """Follows `Spell`: a literal of its own on each position."""
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how = instructions[number]
            for i in range(copy["count"]):
                at, value = (copy["position"] + i) * stride + how["column"], lists[how["values"] + copy["skip"] + i]
                for k in range(how["width"]):
                    out[np.uint64(at + k)] = value


@bare_kernel
def count(
    placed: Array, edges: Array, instructions: Array, lists: Array, source: Array, out: Array, stride: int
) -> None:
    """Follows `Count`: positions that count up, or a copy's number."""
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how = instructions[number]
            at, step = copy["position"] * stride + how["column"], how["step"]
            value = 0 if step else copy["start"]
            if stride == 1:  # on its own, this loop is vectorised
                for i in range(copy["count"]):
                    out[np.uint64(at + i)] = value + i * step
            else:
                for i in range(copy["count"]):
                    out[np.uint64(at + i * stride)] = value + i * step


@bare_kernel
def copy_units(
    placed: Array,
    edges: Array,
    instructions: Array,
    lists: Array,
    source: Array,
    out: Array,
    stride: int,
    padding: float,
) -> int:
    """Follows `CopyUnits`: a token or a frame of the field on each position."""
    done = len(out) if np.isnan(padding) else 0
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how = instructions[number]
            width, gap, late = how["width"], how["gap"], how["delay"] - copy["skip"]
            begin, stop = max(late, 0), min(late + copy["size"], copy["count"])
            at, cells = (copy["position"] + begin) * stride, (stop - begin) * stride
            if cells > 0:
                _fill(out, done, at if width == stride else at + cells, padding)
                done = max(done, at + cells)
                unit = copy["start"] // source.itemsize + how["first"] + (begin - late) * gap
                _copy(source, unit, gap, out, at + how["column"], stride, stop - begin, width, _ZERO)
    return done


@bare_kernel
def copy_repeated(
    placed: Array, edges: Array, instructions: Array, lists: Array, source: Array, out: Array, stride: int
) -> None:
    """Follows `CopyRepeated`: each unit of the field on several positions."""
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how = instructions[number]
            times, width, gap = how["times"], how["width"], how["gap"]
            origin = copy["start"] // source.itemsize + how["first"]
            # Each pass writes every `times`-th position, from position i of the copy on.
            for i in range(min(times, copy["count"])):
                unit, at = (copy["skip"] + i) // times, (copy["position"] + i) * stride + how["column"]
                units = (copy["count"] - i + times - 1) // times
                _copy(source, origin + unit * gap, gap, out, at, times * stride, units, width, _ZERO)


@bare_kernel
def copy_chat(
    placed: Array, edges: Array, instructions: Array, lists: Array, source: Array, out: Array, stride: int
) -> None:
    """Follows `CopyChat`. The field has `~id` for a token without loss, as `jaxdata.fields.join_loss` stores it."""
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how = instructions[number]
            at, unit = copy["position"] * stride + how["column"], copy["start"] // source.itemsize + copy["skip"]
            if unit < 0 or unit + copy["count"] > len(source):
                raise AssertionError("A copy reaches beyond the bytes that were read.")
            as_labels, ignored = how["as_labels"], how["ignored"]
            for i in range(copy["count"]):
                token = source[np.uint64(unit + i)]
                out[np.uint64(at + i * stride)] = token if token >= 0 else ignored if as_labels else ~token


@inner_kernel
def _before_repeat(source: Array, origin: int, gap: int, compared: int, begin: int, end: int) -> int:
    """The first of the frames from `begin` to `end` whose first `compared` codes repeat the frame before, or `end`."""
    if origin < 0 or origin + (end - 1) * gap + compared > len(source):
        raise AssertionError("A copy reaches beyond the bytes that were read.")
    for frame in range(max(begin, 1), end):
        own, same = origin + frame * gap, 0
        while source[np.uint64(own + same)] == source[np.uint64(own - gap + same)]:
            same += 1
            if same == compared:
                return frame
    return end


@bare_kernel
def copy_as_tokens(
    placed: Array, edges: Array, instructions: Array, lists: Array, source: Array, out: Array, stride: int
) -> None:
    """Follows `CopyAsTokens`: a position for each code."""
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how, count = instructions[number], copy["count"]
            at, codebooks, gap = copy["position"] * stride + how["column"], how["codebooks"], how["gap"]
            origin = copy["start"] // source.itemsize + how["first"]
            # Each pass writes the frames up to the next repeat, one codebook after another.
            frame, position = 0, -copy["skip"]
            while position < count:
                stop = frame + (count - position + codebooks - 1) // codebooks
                if how["compared"]:
                    stop = _before_repeat(source, origin, gap, how["compared"], frame, stop)
                for k in range(codebooks):
                    low = max(codebooks - 1 - position - k, 0) // codebooks
                    high = min((count - position - k + codebooks - 1) // codebooks, stop - frame)
                    code, to = origin + (frame + low) * gap + k, at + (position + low * codebooks + k) * stride
                    offset = lists[how["offsets"] + k]
                    _copy(source, code, gap, out, to, codebooks * stride, high - low, how["width"], offset)
                frame, position = stop + 1, position + (stop - frame) * codebooks


@bare_kernel
def copy_delayed(
    placed: Array,
    edges: Array,
    instructions: Array,
    lists: Array,
    source: Array,
    out: Array,
    stride: int,
    padding: float,
) -> int:
    """Follows `CopyDelayed`. It writes columns `_LANES` at a time wherever the loads for that stay in `source`."""
    done = len(out) if np.isnan(padding) else 0
    for index in range(len(placed)):
        copy = placed[index]
        first, end = _instructions_of(copy, edges, out, stride)
        for number in range(first, end):
            how, size, skip = instructions[number], copy["size"], copy["skip"]
            width, gap, last = how["width"], how["gap"], copy["skip"] + copy["count"]
            _fill(out, done, (copy["position"] + (0 if width == stride else copy["count"])) * stride, padding)
            done = max(done, (copy["position"] + copy["count"]) * stride)
            origin = copy["start"] // source.itemsize
            if origin < 0 or origin + size * gap > len(source):
                raise AssertionError("A copy reaches beyond the bytes that were read.")
            at = (copy["position"] - skip) * stride + how["column"]  # of the span's first position

            delays, shifts = lists[how["delays"] :], lists[how["shifts"] :]
            fillers, masks, low = (how["before"], how["end"], how["after"]), lists[how["masks"] :], 0
            while low < width:
                begin = stop = last
                high = width
                if width >= _LANES and width - low > _LANES // 4:  # a few columns are quicker one by one
                    low = min(low, width - _LANES)  # the last lanes may overlap others
                    high, begin, stop = low + _LANES, skip, last
                    for k in range(low, high):
                        lanes = origin + shifts[k] + low
                        if lanes + begin * gap < 0:
                            begin = -(lanes // gap)
                        if lanes + (stop - 1) * gap + _LANES > len(source):
                            stop = (len(source) - _LANES - lanes) // gap + 1
                    begin = min(begin, last)
                    stop = max(stop, begin)
                    places = (at + low, stride, origin + low, gap, size, begin, stop)
                    _delay_columns(out, source, delays[low:], shifts[low:], places, fillers, masks)
                for k in range(low, high if stop - begin < last - skip else low):
                    code, lower, upper = origin + shifts[k] + k, skip, begin
                    for _ in range(2):  # before the lanes, and after them
                        _delay_column(source, code, how, delays[k], size, lower, upper, out, at + k, stride)
                        lower, upper = stop, last
                low = high
    return done


@inner_kernel
def _delay_columns(
    out: Array, source: Array, delays: Array, shifts: Array, places: tuple, fillers: tuple, masks: Array
) -> None:
    """Gives the loop of `_delay_lanes` a function of its own."""
    _delay_lanes(out, source, delays, shifts, places, fillers, masks)


@inner_kernel
def _delay_column(
    source: Array,
    code: int,
    how: np.void,
    delay: int,
    size: int,
    begin: int,
    stop: int,
    out: Array,
    at: int,
    stride: int,
) -> None:
    """Writes one codebook at the span's positions from `begin` to `stop`. Position p has the code `code + p * gap`."""
    gap, before, end, after = how["gap"], how["before"], how["end"], how["after"]
    position = begin
    while position < min(stop, delay):
        out[np.uint64(at + position * stride)] = before
        position += 1
    while position < min(stop, delay + size):
        out[np.uint64(at + position * stride)] = source[np.uint64(code + position * gap)]
        position += 1
    while position < stop:
        out[np.uint64(at + position * stride)] = end if position == delay + size else after
        position += 1
