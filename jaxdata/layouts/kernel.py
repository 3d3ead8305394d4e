"""The one place where parts become rows: `measure` counts them, and `write` puts them into a batch.

A program is a table of steps. `sizes[example, slot]` and `starts[example, slot]` give the length of each field
that the steps read, and its place in the fetched bytes.
"""

import numpy as np

from jaxdata.jit import bare_kernel, kernel

LITERAL, TEXT, INTERLEAVED, FLAT, BLOCK, FRAMES, OVERLAY, UNITS = range(8)
"""Operations. The last two take no rows: they write over those of the FRAMES before them."""

_STEP_FIELDS = "op slot when unless loss item count width constants extra before after ends end token tail compared"
STEP = np.dtype([(name, np.int64) for name in _STEP_FIELDS.split()])
"""`when` and `unless` are masks of slots. A slot's size times `count`, plus `extra`, is the number of rows."""
HEAD = np.dtype([(name, np.int64) for name in ("first", "end", "drop_last", "audio_pad", "pad")])
"""One source's stretch of the steps."""

IGNORED = -100
"""The label of a position without loss."""
UNCUT = np.array([[0, 1 << 62]])
"""The `cuts` of one whole example."""


@bare_kernel
def _present(sizes: np.ndarray, example: int) -> int:
    mask = 0
    for slot in range(sizes.shape[1]):
        mask |= (sizes[example, slot] > 0) << slot
    return mask


@bare_kernel
def _rows(step: np.void, sizes: np.ndarray, example: int, present: int) -> int:
    if present & step["when"] != step["when"] or present & step["unless"]:
        return 0
    return sizes[example, step["slot"]] * step["count"] + step["extra"]


@kernel
def measure(steps: np.ndarray, drop_last: int, sizes: np.ndarray) -> np.ndarray:
    """The positions that each example takes."""
    lengths = np.empty(len(sizes), np.int64)
    for example in range(len(sizes)):
        present, total = _present(sizes, example), 0
        for step in steps:
            total += _rows(step, sizes, example, present)
        lengths[example] = max(total - drop_last, 0)
    return lengths


# The loops below run over slices from index 0, which lets LLVM drop the checks for negative indices and vectorise.


@bare_kernel
def _fill(array: np.ndarray, first: int, count: int, stride: int, value: int) -> None:
    out = array[first : first + max(count, 0) * stride]
    if stride == 1:
        for i in range(len(out)):
            out[i] = value
    elif len(out):
        for i in range(count):
            out[np.uint64(i * stride)] = value


@bare_kernel
def _copy(source: np.ndarray, gap: int, array: np.ndarray, first: int, count: int, stride: int, add: int) -> None:
    out = array[first:]
    if not len(out):
        return
    if gap == 1 and stride == 1:
        for i in range(count):
            out[i] = source[i] + add
    else:
        for i in range(count):
            out[np.uint64(i * stride)] = source[np.uint64(i * gap)] + add


@bare_kernel
def _interleave(step: np.void, source: np.ndarray, adds: np.ndarray, out: np.ndarray, stride: int, rows: int) -> None:
    width, frame, row = step["width"], 0, 0
    while row < rows and frame < len(source):
        repeat = frame > 0 and step["compared"] > 0
        for k in range(step["compared"]):
            if not repeat:
                break
            repeat = source[np.uint64(frame + k)] == source[np.uint64(frame + k - width)]
        if not repeat:
            for k in range(width):
                out[np.uint64((row + k) * stride)] = source[np.uint64(frame + k)] + adds[k]
            row += width
        frame += width


@bare_kernel
def _block(step: np.void, source: np.ndarray, delays: np.ndarray, out: np.ndarray, stride: int, rows: int) -> None:
    width, frames = step["width"], rows - step["extra"]
    if step["extra"] == step["ends"] and stride == width:
        _copy(source, 1, out, 0, frames * width, 1, 0)
        _fill(out, frames * width, step["ends"] * width, 1, step["end"])
        return
    # First the corners, with whole rows; the codes then overwrite their share. Rows wider than a cache line are all
    # filled, because memory comes in faster row by row than column by column.
    edge, bottom = step["extra"], max(frames, step["extra"])
    _fill(out, 0, (bottom if stride * out.itemsize > 64 else edge) * stride - (stride - width), 1, step["before"])
    _fill(out, bottom * stride, (rows - bottom) * stride - (stride - width), 1, step["after"])
    for k in range(width):
        end = delays[k] + frames
        _copy(source[k:], width, out, delays[k] * stride + k, frames, stride, 0)
        _fill(out, end * stride + k, edge - end, stride, step["after"])
        if step["ends"]:
            out[end * stride + k] = step["end"]


@bare_kernel
def _field(
    step: np.void,
    source: np.ndarray,
    constants: np.ndarray,
    tokens: np.ndarray,
    token_stride: int,
    codes: np.ndarray,
    code_stride: int,
    rows: int,
) -> None:
    """Writes a step that reads integers from a record. All arrays begin at the step's first row."""
    if step["op"] == BLOCK:
        _block(step, source, constants, codes, code_stride, rows)
    elif not len(tokens):
        return
    elif step["op"] in (TEXT, OVERLAY):
        _copy(source, 1, tokens, 0, rows, token_stride, 0)
    elif step["op"] == INTERLEAVED and (step["width"] > 1 or step["compared"]):
        _interleave(step, source, constants, tokens, token_stride, rows)
    else:
        frames = rows // step["width"]
        for k in range(step["width"]):
            _copy(source[k:], step["width"], tokens, k * frames * token_stride, frames, token_stride, constants[k])


@bare_kernel
def _block_labels(
    step: np.void,
    delays: np.ndarray,
    codes: np.ndarray,
    code_stride: int,
    labels: np.ndarray,
    stride: int,
    first: int,
    rows: int,
) -> None:
    """Labels for a block's rows from `first` on, where `codes` begins at its row 0 and `labels` at `first`."""
    width = step["width"]
    if code_stride == stride:
        _copy(codes[first * stride :], 1, labels, 0, (rows - first) * stride - (stride - width), 1, 0)
    else:
        for k in range(width):
            _copy(codes[first * code_stride + k :], code_stride, labels, k, rows - first, stride, 0)
    for k in range(width):
        end = delays[k] + rows - step["extra"] + step["ends"]
        _fill(labels, k, delays[k] - first, stride, IGNORED)
        _fill(labels, (end - first) * stride + k, rows - end, stride, IGNORED)


@bare_kernel
def write(
    steps: np.ndarray,
    heads: np.ndarray,
    constants: np.ndarray,
    options: np.ndarray,
    data: np.ndarray,
    row_starts: np.ndarray,
    sources: np.ndarray,
    sizes: np.ndarray,
    starts: np.ndarray,
    cuts: np.ndarray,
    length: int,
    ids: tuple[np.ndarray, ...],
    masks: tuple[np.ndarray, ...],
    frames: np.ndarray,
) -> int:
    """Writes examples `row_starts[r]` to `row_starts[r + 1]` into row r, and pads it.

    Outputs are flat, and empty where unwanted. Each has room for one position past the last row: a row that is only
    a label is first written as an input, and then overwritten by whatever follows. Only rows `cuts[example, 0]` to
    `cuts[example, 1]` of an example are written. Latents are left to their own kernel: `frames` gets the position,
    start, count and item size of each run of them, and the number of runs is returned.
    """
    tokens, token_labels, codes, code_labels, units, segment_ids, positions = ids
    audio_mask, text_mask, attention_mask = masks
    shift, packed, stream, width, token_stride, token_label_stride, code_stride, code_label_stride = options
    narrow, wide = data.view(np.uint16), data.view(np.int32)
    runs = 0
    for row in range(len(row_starts) - 1):
        at, row_end, head = row * length, (row + 1) * length, heads[0]
        for example in range(row_starts[row], row_starts[row + 1]):
            head = heads[sources[example]]
            begin, passed, rows, present = at, 0, 0, _present(sizes, example)
            for step in steps[head["first"] : head["end"]]:
                op, start, size = step["op"], starts[example, step["slot"]], sizes[example, step["slot"]]
                table = constants[step["constants"] :]
                if op == UNITS:
                    for unit in range(size if rows and len(units) else 0):
                        first = min(max(wide[start // 4 + 3 * unit + 2], 0), rows)
                        end = min(wide[start // 4 + 3 * unit + 5], rows) if unit + 1 < size else rows
                        _fill(units, at - rows + first, end - first, 1, unit)
                    continue
                if op == OVERLAY:
                    place, count, skipped = at - rows, min(size, rows), 0
                else:
                    whole = _rows(step, sizes, example, present)
                    skipped = max(cuts[example, 0] - passed, 0)
                    rows = max(min(whole, cuts[example, 1] - passed) - skipped, 0)
                    passed += whole
                    place, count = at, rows
                    at += rows
                if not count:
                    continue
                if at > row_end + 1:
                    raise AssertionError("The plan overfills a row.")

                if op not in (BLOCK, OVERLAY):
                    _fill(codes, place * code_stride, count * code_stride, 1, head["audio_pad"])
                out, out_codes = tokens[place * token_stride :], codes[(place + 1) * code_stride - width :]
                if op == LITERAL:
                    _copy(table[skipped:], 1, out, 0, count, token_stride, 0)
                elif op == FRAMES:
                    frames[runs] = place, start, count, step["item"]
                    runs += 1
                elif step["item"] == 2:
                    _field(
                        step, narrow[start // 2 + skipped :], table, out, token_stride, out_codes, code_stride, count
                    )
                else:
                    _field(step, wide[start // 4 + skipped :], table, out, token_stride, out_codes, code_stride, count)
                if op in (BLOCK, FRAMES):
                    _fill(out, 0, size, token_stride, step["token"])
                    _fill(out, size * token_stride, count - size, token_stride, step["tail"])
                _fill(text_mask, place, count, 1, op in (TEXT, OVERLAY))
                if op != OVERLAY:
                    _fill(audio_mask, place, count, 1, op not in (LITERAL, TEXT))
                    _fill(units, place, count, 1, 0)

                # An example's first row is the label of nothing, except in a stream that runs on into it.
                first = int(shift and place == begin and not (stream and begin > row * length))
                to, count = place + first - shift, count - first
                if op == BLOCK and step["loss"] and len(code_labels):
                    labels = code_labels[(to + 1) * code_label_stride - width :]
                    _block_labels(step, table, out_codes, code_stride, labels, code_label_stride, first, rows)
                else:
                    _fill(code_labels, to * code_label_stride, count * code_label_stride, 1, IGNORED)
                if step["loss"]:
                    inputs = out[first * token_stride :]
                    _copy(inputs, token_stride, token_labels, to * token_label_stride, count, token_label_stride, 0)
                else:
                    _fill(token_labels, to * token_label_stride, count, token_label_stride, IGNORED)

            if at == begin:
                continue
            if shift or (packed and not stream):
                ignored = at - 1 if shift else begin
                _fill(code_labels, ignored * code_label_stride, code_label_stride, 1, IGNORED)
                _fill(token_labels, ignored * token_label_stride, 1, 1, IGNORED)
            at = min(at - head["drop_last"], row_end)
            _fill(segment_ids, begin, at - begin, 1, example - row_starts[row] + 1)
            counter = positions[begin:at]
            for i in range(len(counter)):
                counter[i] = i

        count = row_end - at
        _fill(codes, at * code_stride, count * code_stride, 1, head["audio_pad"])
        _fill(tokens, at * token_stride, count, token_stride, head["pad"])
        _fill(code_labels, at * code_label_stride, count * code_label_stride, 1, IGNORED)
        _fill(token_labels, at * token_label_stride, count, token_label_stride, IGNORED)
        for array in (units, segment_ids, positions):
            _fill(array, at, count, 1, 0)
        for array in masks:
            _fill(array, at, count, 1, False)
        _fill(attention_mask, row * length, length - count, 1, True)
    return runs
