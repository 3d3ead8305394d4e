"""Finds where in a batch each stretch of each example goes.

A *copy* is one stretch of an example's positions that is written in one way, such as its text or a block of codes. A
*span* (see `spans.py`) says how, and all the examples of a source share it.
"""

import numpy as np

from jaxdata.jit import bare_kernel, inner_kernel


def record_type(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


COPY = record_type("example", "span", "loss", "position", "count", "skip", "size", "start")
"""A copy fills `count` positions from `position` on with a span, of which it leaves out the first `skip` positions.

The span's field has `size` units, and begins at byte `start` of the data. A position counts from the example's first,
and once the copy is placed, from the batch's first.
"""
SEGMENT = record_type("first_copy", "end_copy", "first_span", "skip", "count")
"""An example, or the `count` positions of it from `skip` on that a row holds. Its spans count from `first_span`."""

PADDING, WHOLE = 0, 1
"""The first two spans of every sequence. A copy of `WHOLE` covers a segment, and holds its number in `start`."""
COPIES_PER_SEGMENT = 2
"""The most copies that `place` adds to a segment. It also adds one to each row."""

NEVER, IN_LATER_PIECES, ALWAYS = range(3)
"""When a segment's first position is left blank. An unshifted label is, if nothing of its segment precedes it."""


@inner_kernel
def _cover(copy: np.void, span: int, position: int, count: int, number: int) -> None:
    copy["span"] = span
    copy["position"] = position
    copy["count"] = count
    copy["start"] = number
    copy["loss"] = copy["skip"] = copy["size"] = 0


@bare_kernel
def place(
    copies: np.ndarray,
    segments: np.ndarray,
    row_starts: np.ndarray,
    length: int,
    shift: int,
    stream: bool,
    ignore_first: int,
    placed: np.ndarray,
) -> int:
    """Lays segments `row_starts[r]` to `row_starts[r + 1]` along row r and pads it. Returns the number of copies.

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
            for index in range(segment["first_copy"], segment["end_copy"]):
                copy, out = copies[index], placed[used]
                position = at + copy["position"] - segment["skip"] - shift
                first = max(position, low)
                count = min(position + copy["count"], high) - first
                if count > 0:
                    out["span"] = segment["first_span"] + copy["span"]
                    out["loss"] = copy["loss"]
                    out["position"] = first
                    out["count"] = count
                    out["skip"] = copy["skip"] + first - position
                    out["size"] = copy["size"]
                    out["start"] = copy["start"]
                    used += 1
            at = end
        if at < row_end:
            _cover(placed[used], padding, at, row_end - at, at)
            used += 1
    return used
