"""The order in which a window's whole examples are given to rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.config import Shuffle
from jaxdata.plan.examples import PlannedExamples, concatenate
from jaxdata.plan.rows import PackedRows, interleaved

_MIN_LANE_ROWS = 32


class Blend(NamedTuple):
    """The examples of all streams, and the order in which rows take them."""

    examples: PlannedExamples
    order: np.ndarray | None
    """None stands for the order that they have."""
    lanes: np.ndarray | None
    """Under block shuffle, each example's lane. A lane is a few blocks, and fills one column of the window's steps."""
    lane_starts: np.ndarray
    """Where in `order` each lane begins, and the last ends. Lanes share no row."""

    def rows(self, segments: np.ndarray, starts: np.ndarray) -> PackedRows:
        """Makes the rows. `segments` lists their examples by their places in `order`, and `starts` divides it."""
        segments = segments if self.order is None else self.order[segments]
        lanes = None if self.lanes is None else self.lanes[segments[starts[:-1]]]
        return PackedRows(self.examples, segments, starts, lanes=lanes)


def blend(
    streams: Sequence[PlannedExamples], shuffle: Shuffle, row_positions: int | None, columns: int, key: np.uint64
) -> Blend:
    """Mixes the streams' examples. A row takes `row_positions` of them, or with None, one example."""
    examples = concatenate(streams)
    count, order = examples.size, None
    if shuffle.block:
        lanes, lane_count = _lanes(streams, row_positions, columns)
        lane_starts = np.append(0, np.cumsum(np.bincount(lanes, minlength=lane_count)))
        # By lane, and within each at random. In place, as a window can have millions of examples.
        sort_keys = hashing.noise(key, np.arange(count))
        sort_keys >>= 21
        sort_keys |= np.left_shift(lanes, 42, dtype=np.int64)
        return Blend(examples, np.argsort(sort_keys, kind="stable").astype(np.int32), lanes, lane_starts)
    if shuffle.order == "id_hash":
        order = np.lexsort((examples.lengths[:, 0], np.arange(count) // (shuffle.window or columns)))
    elif len(streams) > 1:
        order = interleaved([each.size for each in streams]).astype(np.int32)
    return Blend(examples, order, None, np.array([0, count]))


def _lanes(streams: Sequence[PlannedExamples], row_positions: int | None, columns: int) -> tuple[np.ndarray, int]:
    """Each example's lane, and the number of lanes. A lane takes an equal stretch of every stream."""
    costs = [each.lengths[:, 0] if row_positions else np.ones(each.size, np.int64) for each in streams]
    rows = sum(int(cost.sum()) for cost in costs) // (row_positions or 1)
    count = min(max(rows // _MIN_LANE_ROWS, 1), columns)
    lanes = []
    for cost in costs:
        middles = np.cumsum(cost) - (cost - cost // 2)
        lanes.append((middles * count // cost.sum()).astype(np.int32))
    return np.concatenate(lanes), count
