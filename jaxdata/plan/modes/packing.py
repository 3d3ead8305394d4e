"""Puts whole examples into rows."""

import numpy as np

from jaxdata.jit import bare_kernel, inner_kernel


@inner_kernel
def _fits(lengths: np.ndarray, example: int | np.intp, room: np.ndarray) -> bool:
    if example < 0:
        return False
    for sequence in range(len(room)):  # noqa: SIM110 - numba compiles no generator
        if lengths[example, sequence] > room[sequence]:
            return False
    return True


@inner_kernel
def _closer(
    lengths: np.ndarray, room: np.ndarray, heads: np.ndarray, following: np.ndarray, low: int, pair: bool
) -> int:
    """An example that fills the room, else one of two that do, else the longest that fits, else -1."""
    space, high = room[0], len(heads) - 1
    if space <= high and _fits(lengths, np.intp(heads[space]), room):
        return heads[space]
    if pair:
        for short in range(space // 2, max(low, space - high) - 1, -1):
            if heads[short] >= 0:
                other = following[heads[short]] if 2 * short == space else heads[space - short]
                if other >= 0 and _fits(lengths, np.intp(heads[short]), room):
                    return heads[short]
    for length in range(min(space, high), low - 1, -1):
        if heads[length] >= 0 and _fits(lengths, np.intp(heads[length]), room):
            return heads[length]
    return -1


def pack(
    lengths: np.ndarray, lanes: np.ndarray, capacity: np.ndarray, max_segments: int, in_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The examples row by row, and where each row starts. `lengths` is `[examples, 1 + sides]`, and each fits a row.

    A row takes examples in their order, then its last one or two by length, so that it closes exactly. With
    `in_order` it takes none out of order. Examples `lanes[i]` to `lanes[i + 1]` share no row with others.
    """
    count, main = len(lengths), lengths[:, 0]
    order, row_starts = np.empty(count, np.int32), np.empty(count + 1, np.int32)
    # The unused examples of each length are a linked list, earliest first. A lane leaves every list empty.
    heads, following = np.full(int(main.max()) + 1, -1, np.int32), np.empty(count, np.int32)
    # A row stops taking examples in order where that would leave it less room than this.
    reserve = 0 if in_order else int(main.sum()) // count * 2 // 3
    rules = (max_segments, in_order, int(main.min()), reserve)
    scratch = (heads, following, np.zeros(count, bool), capacity.copy())
    rows = _fill_rows(lengths, lanes, capacity, *rules, *scratch, order, row_starts)
    row_starts[rows] = count
    return order, row_starts[: rows + 1]


@bare_kernel
def _fill_rows(
    lengths: np.ndarray,
    lanes: np.ndarray,
    capacity: np.ndarray,
    max_segments: int,
    in_order: bool,
    shortest: int,
    reserve: int,
    heads: np.ndarray,
    following: np.ndarray,
    used: np.ndarray,
    room: np.ndarray,
    order: np.ndarray,
    row_starts: np.ndarray,
) -> int:
    """Returns the number of rows."""
    placed = rows = 0
    for lane in range(len(lanes) - 1):
        first, end = lanes[lane], lanes[lane + 1]
        for example in range(end - 1, first - 1, -1):
            following[example] = heads[lengths[example, 0]]
            heads[lengths[example, 0]] = example
        while placed < end:
            row_starts[rows], closing = placed, False
            for sequence in range(len(room)):  # a slice assignment takes seconds to compile
                room[sequence] = capacity[sequence]
            for segments in range(min(end - placed, max_segments)):
                if room[0] < shortest:
                    break
                while used[first]:
                    first += 1
                if segments and not closing:
                    closing = not _fits(lengths, first, room) or 0 < room[0] - lengths[first, 0] < reserve
                example = first
                if closing and in_order:
                    break
                if closing:
                    example = _closer(lengths, room, heads, following, shortest, segments + 1 < max_segments)
                    if example < 0:
                        break
                heads[lengths[example, 0]] = following[example]
                used[example], order[placed] = True, example
                placed += 1
                for sequence in range(len(room)):
                    room[sequence] -= lengths[example, sequence]
            rows += 1
    return rows
