"""The kernels that put runs into a batch: `place` finds where each goes, and the others write one array each.

A *run* is a stretch of an example's positions that is written in one way, such as a text or a block of codes. An
*instruction* says what such a run puts into some columns of one array. `place` cuts every run to its row, and the
writing kernels refuse to leave their arrays.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxdata.jit import bare_kernel, inner_kernel

IGNORED = -100
"""The label of a position without loss."""


def record_type(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


RUN = record_type("example", "span", "loss", "position", "count", "skip", "size", "start")
"""`count` positions from `position` on, which hold a span from its position `skip` on.

The span's field has `size` units, and begins at byte `start` of the data. A position counts from the example's first,
and once the run is placed, from the batch's first.
"""
SEGMENT = record_type("first_run", "end_run", "first_span", "skip", "count")
"""An example, or the `count` positions of it from `skip` on that a row holds. Its spans count from `first_span`."""
INSTRUCTION = record_type(
    "op", "column", "width", "item", "gap", "first", "constants", "compared", "delay", "before", "end", "after"
)
"""`jaxdata.layouts.engine.instructions` makes these, and explains them."""

FILL, NUMBER, COUNT, LITERAL, CODES, DELAYED, TOKENS, CHAT_TOKENS, CHAT_LABELS = range(9)

PADDING, WHOLE = 0, 1
"""The first two spans of every layout. A run of `WHOLE` covers a segment, and holds its number in `start`."""
RUNS_PER_SEGMENT = 2
"""That `place` adds at most. It also adds one run to each row."""

Views = tuple[np.ndarray, np.ndarray]
"""The bytes that were read, as uint16 and as int32. Views cost less to make outside a kernel than to compile in one."""

NEVER, IN_LATER_PIECES, ALWAYS = range(3)
"""When a segment's first position is left blank: as an unshifted label, which nothing of its segment precedes."""


@inner_kernel
def _cover(run: np.void, span: int, position: int, count: int, number: int) -> None:
    run["span"] = span
    run["position"] = position
    run["count"] = count
    run["start"] = number
    run["loss"] = run["skip"] = run["size"] = 0


@bare_kernel
def place(
    runs: np.ndarray,
    segments: np.ndarray,
    row_starts: np.ndarray,
    length: int,
    shift: int,
    stream: bool,
    ignore_first: int,
    placed: np.ndarray,
) -> int:
    """Lays segments `row_starts[r]` to `row_starts[r + 1]` along row r and pads it. Returns the number of runs placed.

    With a `shift` of 1, each position gets what the next one holds. Only in a `stream` does that reach into the next
    segment, and there a row's segments have one position more than the row.
    """
    used = 0
    reach = shift if stream else 0
    for row in range(len(row_starts) - 1):
        row_start = row * length
        row_end = row_start + length
        at, padding = row_start, PADDING
        for number in range(row_starts[row], row_starts[row + 1]):
            segment = segments[number]
            end = at + segment["count"]
            if end > row_end + stream:
                raise AssertionError("The plan overfills a row.")
            padding = segment["first_span"] + PADDING
            blank_first = ignore_first == ALWAYS or (ignore_first == IN_LATER_PIECES and segment["skip"] > 0)
            if at < min(end, row_end):
                whole = segment["first_span"] + WHOLE
                _cover(placed[used], whole, at, min(end, row_end) - at, number - row_starts[row] + 1)
                used += 1
                border = end - 1 if shift else at
                if (shift or blank_first) and border < row_end:
                    _cover(placed[used], padding, border, 1, number)
                    used += 1

            low, high = max(at + blank_first - reach, row_start), min(end - reach, row_end)
            for index in range(segment["first_run"], segment["end_run"]):
                run, out = runs[index], placed[used]
                position = at + run["position"] - segment["skip"] - shift
                first = max(position, low)
                count = min(position + run["count"], high) - first
                if count > 0:
                    out["span"] = segment["first_span"] + run["span"]
                    out["loss"] = run["loss"]
                    out["position"] = first
                    out["count"] = count
                    out["skip"] = run["skip"] + first - position
                    out["size"] = run["size"]
                    out["start"] = run["start"]
                    used += 1
            at = end
        if at < row_end:
            _cover(placed[used], padding, at, row_end - at, at)
            used += 1
    return used


_LANES = 8
"""Values that are written at once. LLVM's own vector loops take more than a frame has codes."""


@intrinsic
def _fill_lanes(_typing_context: Any, out: Any, at: Any, value: Any) -> Any:
    """`out[at : at + _LANES] = value`"""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to = _lanes_at(context, builder, out, *arguments[:2])
        builder.store(_in_each_lane(builder, arguments[2], to.type.pointee), to, align=1)

    return types.none(out, at, types.int64), generate


@intrinsic
def _copy_lanes(_typing_context: Any, out: Any, at: Any, source: Any, first: Any, add: Any) -> Any:
    """`out[at : at + _LANES] = source[first : first + _LANES] + add`"""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to = _lanes_at(context, builder, out, *arguments[:2])
        values = builder.load(_lanes_at(context, builder, source, *arguments[2:4]), align=1)
        values = (builder.sext if source.dtype.signed else builder.zext)(values, to.type.pointee)
        builder.store(builder.add(values, _in_each_lane(builder, arguments[4], values.type)), to, align=1)

    return types.none(out, at, source, first, types.int64), generate


def _lanes_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(address, ir.VectorType(context.get_data_type(array_type.dtype), _LANES).as_pointer())


def _in_each_lane(builder: Any, value: Any, vector_type: Any) -> Any:
    vector, value = vector_type(None), builder.trunc(value, vector_type.element)
    for lane in range(_LANES):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


# Unsigned indices spare the loops below numba's test for negative ones.


@inner_kernel
def _fill(out: np.ndarray, at: int, stride: int, count: int, width: int, value: int) -> None:
    """Fills `width` columns of `count` positions, which lie `stride` apart."""
    if width == stride:
        count, width = 1, count * width
    if width < _LANES:
        for k in range(width):
            for i in range(count):
                out[np.uint64(at + k + i * stride)] = value
        return
    for i in range(count):
        for k in range(0, width, _LANES):
            _fill_lanes(out, at + i * stride + min(k, width - _LANES), value)  # the last lanes may overlap others


@inner_kernel
def _copy(data: Views, how: np.void, first: int, out: np.ndarray, at: int, stride: int, count: int, add: int) -> None:
    """Copies `count` units of a field, from its value `first` on, to positions that lie `stride` apart."""
    (narrow, wide), is_narrow = data, how["item"] == 2
    gap, width = how["gap"], how["width"] if how["op"] == CODES else 1
    if count <= 0:
        return
    if first < 0 or (first + (count - 1) * gap + width) * how["item"] > 2 * len(narrow):
        raise AssertionError("A run reaches beyond the bytes that were read.")
    if width == stride and width == gap:
        count, width = 1, count * width
    if width < _LANES:
        for k in range(width):
            source, to, left = first + k, at + k, count
            while left > 0:
                out[np.uint64(to)] = (narrow[np.uint64(source)] if is_narrow else wide[np.uint64(source)]) + add
                source, to, left = source + gap, to + stride, left - 1
        return
    for i in range(count):
        for step in range(0, width, _LANES):
            k = min(step, width - _LANES)
            if is_narrow:
                _copy_lanes(out, at + i * stride + k, narrow, first + i * gap + k, add)
            else:
                _copy_lanes(out, at + i * stride + k, wide, first + i * gap + k, add)


@inner_kernel
def _before_repeat(data: Views, how: np.void, first: int, begin: int, end: int) -> int:
    """The first of the frames from `begin` to `end` whose first `compared` codes repeat the frame before, or `end`."""
    halves, per_value = data[0], how["item"] // 2
    gap, compared = how["gap"] * per_value, how["compared"] * per_value
    if first < 0 or first * per_value + (end - 1) * gap + compared > len(halves):
        raise AssertionError("A run reaches beyond the bytes that were read.")
    for frame in range(max(begin, 1), end):
        own, same = first * per_value + frame * gap, 0
        while halves[np.uint64(own + same)] == halves[np.uint64(own - gap + same)]:
            same += 1
            if same == compared:
                return frame
    return end


@inner_kernel
def _delay(data: Views, how: np.void, table: np.ndarray, run: np.void, out: np.ndarray, at: int, stride: int) -> None:
    """Writes uint16 codebooks that each have their own delay. Going four positions at a time keeps to the cache."""
    source, first = data[0], run["start"] // 2 + how["first"]
    width, gap, size, skip = how["width"], how["gap"], run["size"], run["skip"]
    before, end, after, delays = how["before"], how["end"], how["after"], how["constants"]
    if first < 0 or first + (size - 1) * gap + width > len(source):
        raise AssertionError("A run reaches beyond the bytes that were read.")
    last, latest = skip + run["count"], how["delay"]
    for position in range(skip, last, 4):
        to, count = at + (position - skip) * stride, min(last - position, 4)
        k = 0
        while k < width and count == 4 and latest <= position <= size - 4:  # here every codebook has codes
            code = first + (position - table[np.uint64(delays + k)]) * gap + k
            for i in range(4):
                out[np.uint64(to + k + i * stride)] = source[np.uint64(code + i * gap)]
            k += 1
        while k < width:
            frame = position - table[np.uint64(delays + k)]
            code, cell = first + frame * gap + k, to + k
            if count == 4 and 0 <= frame <= size - 4:
                for i in range(4):
                    out[np.uint64(cell + i * stride)] = source[np.uint64(code + i * gap)]
            elif count == 4 and (frame <= -4 or frame > size):
                for i in range(4):
                    out[np.uint64(cell + i * stride)] = before if frame < 0 else after
            else:
                for own in range(frame, frame + count):
                    blank = before if own < 0 else end if own == size else after
                    out[np.uint64(cell)] = source[np.uint64(code)] if 0 <= own < size else blank
                    code, cell = code + gap, cell + stride
            k += 1


def write_integers(
    placed: np.ndarray,
    instructions: np.ndarray,
    edges: np.ndarray,
    constants: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    """Writes an array of `stride` columns. A span's instructions begin at `edges[2 * span + loss]`."""
    _write_integers(placed, instructions, edges, constants, (data.view(np.uint16), data.view(np.int32)), out, stride)


@bare_kernel
def _write_integers(
    placed: np.ndarray,
    instructions: np.ndarray,
    edges: np.ndarray,
    constants: np.ndarray,
    data: Views,
    out: np.ndarray,
    stride: int,
) -> None:
    for index in range(len(placed)):
        run = placed[index]
        count, skip, variant = run["count"], run["skip"], 2 * run["span"] + run["loss"]
        if (run["position"] + count) * stride > len(out):
            raise AssertionError("A run reaches beyond its array.")
        for number in range(edges[variant], edges[variant + 1]):
            how = instructions[number]
            op, width, gap, table = how["op"], how["width"], how["gap"], how["constants"]
            at = run["position"] * stride + how["column"]
            first = (run["start"] >> 1 if how["item"] == 2 else run["start"] >> 2) + how["first"]

            if op <= NUMBER:
                head = count if how["before"] == how["after"] else min(max(run["size"] - skip, 0), count)
                _fill(out, at, stride, head, width, run["start"] if op == NUMBER else how["before"])
                if head < count:
                    _fill(out, at + head * stride, stride, count - head, width, how["after"])
            elif op == COUNT:
                for i in range(count):
                    out[np.uint64(at + i)] = i
            elif op == LITERAL:
                for i in range(count):
                    out[np.uint64(at + i * stride)] = constants[np.uint64(table + skip + i)]
            elif op == DELAYED:
                _delay(data, how, constants, run, out, at, stride)
            elif op == CODES:
                # In the run, the frames take the positions from `begin` to `end`, and the ending follows.
                late = how["delay"] - skip
                begin, end = min(max(late, 0), count), min(max(late + run["size"], 0), count)
                ending = min(max(late + run["size"] + 1, 0), count)
                _fill(out, at, stride, begin, width, how["before"])
                _copy(
                    data,
                    how,
                    first + (begin - late) * gap,
                    out,
                    at + begin * stride,
                    stride,
                    end - begin,
                    constants[table],
                )
                _fill(out, at + end * stride, stride, ending - end, width, how["end"])
                _fill(out, at + ending * stride, stride, count - ending, width, how["after"])
            else:
                # Each pass writes the frames up to the next repeat, one codebook after another.
                frame, position = 0, -skip
                while position < count:
                    end = frame + (count - position + width - 1) // width
                    if how["compared"]:
                        end = _before_repeat(data, how, first, frame, end)
                    for k in range(width):
                        low = max(width - 1 - position - k, 0) // width
                        high = min((count - position - k + width - 1) // width, end - frame)
                        source, to = first + (frame + low) * gap + k, at + (position + low * width + k) * stride
                        _copy(data, how, source, out, to, width * stride, high - low, constants[table + k])
                    frame, position = end + 1, position + (end - frame) * width
                for i in range(count if op != TOKENS else 0):
                    token = out[np.uint64(at + i * stride)]
                    without_loss = ~token if op == CHAT_TOKENS else IGNORED
                    out[np.uint64(at + i * stride)] = token if token >= 0 else without_loss


@bare_kernel
def write_mask(placed: np.ndarray, instructions: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """As `write_integers`, for an array of booleans, whose instructions all fill."""
    for index in range(len(placed)):
        run = placed[index]
        variant = 2 * run["span"] + run["loss"]
        if run["position"] + run["count"] > len(out):
            raise AssertionError("A run reaches beyond its array.")
        for number in range(edges[variant], edges[variant + 1]):
            value, at = instructions[number]["before"] != 0, run["position"]
            for i in range(run["count"]):
                out[np.uint64(at + i)] = value
