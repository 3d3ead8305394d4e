"""Bucket mode: one example to a row, in the shortest of a few batch shapes that holds it."""

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import Shapes
from jaxdata.plan.modes.mode import WINDOW_STEPS, Samples
from jaxdata.plan.modes.pad import PadMode
from jaxdata.plan.row_order import Grid, RowOrder

_SAMPLE = 1 << 15
_MULTIPLE = 8
_CANDIDATES = 512


class BucketMode(PadMode):
    shapes_follow_data = True

    @classmethod
    def choose_shapes(cls, config: PipelineConfig, samples: Samples, longest: int) -> Shapes:
        """The lengths that waste least on the samples, each with the most rows that the budget allows."""
        batch, by_stream = config.batch, samples(_SAMPLE)
        # Each stream counts alike whatever its weight, so that a schedule finds suitable shapes at every step.
        weights = np.concatenate([np.full(len(each), _SAMPLE * 16 // len(each)) for each in by_stream])
        lengths = np.concatenate(by_stream)
        order = np.argsort(lengths, kind="stable")
        lengths, weight_below = lengths[order], np.append(0, np.cumsum(weights[order]))
        quantiles = lengths[np.arange(1, _CANDIDATES + 1) * (len(lengths) - 1) // _CANDIDATES]
        # Multiples of 8, so that a sequence axis can be sharded.
        rounded = -(-np.append(quantiles, [lengths[0], longest]) // _MULTIPLE) * _MULTIPLE
        candidates = np.unique(np.minimum(rounded, batch.length))
        held = weight_below[np.searchsorted(lengths, candidates, side="right")]
        budget = batch.positions or batch.rows * batch.length
        chosen = _least_padding(candidates, held, batch.buckets)
        return tuple((budget // length // batch.rows * batch.rows, length) for length in chosen)

    @property
    def cells_per_step(self) -> int:
        return 1

    def examples_per_step(self, mean_length: float) -> float:
        return next((rows for rows, length in self.shapes if length >= mean_length), self.config.batch.rows)

    def _steps_to_fill_well(self, examples_per_step: float) -> float:
        return max(WINDOW_STEPS, min(128 if self.config.mixed else 512, 2**20 / examples_per_step))

    def order_rows(self, grid: Grid, which: np.ndarray, shapes: Shapes, first_column: int) -> RowOrder:
        """Fills batches from the longest shape down. Shorter rows top up a shape's last batch, so just one has gaps."""
        lengths = grid.rows.positions(grid.rows.starts[which])
        homes = np.searchsorted([length for _, length in shapes], lengths)
        longest_first = grid.shuffled and grid.rows.lanes is None
        by_home = np.lexsort((-lengths if longest_first else which, -homes))
        queue, homes = which[by_home], homes[by_home]
        batches: list[np.ndarray] = []
        batch_shapes: list[int] = []
        times: list[float] = []  # from 0 to 1: each shape's batches are spread evenly over the window
        done = 0
        while done < len(queue):
            shape = int(homes[done])
            rows = shapes[shape][0]
            steps = -(-np.count_nonzero(homes[done:] == shape) // rows)
            members = np.sort(queue[done : done + steps * rows])
            batches += np.split(grid.fill(members, rows, 0), range(rows, len(members), rows))
            batch_shapes += [shape] * steps
            phase = int(hashing.noise(grid.key, np.array([-2 - shape]))[0]) / 2**63
            times += [(step + phase) / steps for step in range(steps)]
            done += len(members)
        if not grid.shuffled:
            times = [batch[0] for batch in batches]
        if len(batches[-1]) < shapes[batch_shapes[-1]][0]:
            times[-1] = np.inf
        order = np.argsort(times, kind="stable")
        starts = np.cumsum([0, *(len(batches[number]) for number in order)])
        return RowOrder(np.concatenate([batches[number] for number in order]), starts, np.array(batch_shapes)[order])


def _least_padding(candidates: np.ndarray, held: np.ndarray, buckets: int) -> list[int]:
    """The best few of these lengths, by dynamic programming. `held[i]` is the weight of what fits candidate i."""
    held = np.append(0, held)
    # cost[i, j]: the positions of one bucket that starts above candidate i - 1 and pads to candidate j.
    cost = ((held[None, 1:] - held[:-1, None]) * candidates).astype(np.float64)
    cost[np.tril_indices(len(candidates), -1)] = np.inf
    best, starts = cost[0], []
    for _ in range(min(buckets, len(candidates)) - 1):
        totals = np.append(0, best[:-1])[:, None] + cost
        starts.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    chosen = [len(candidates) - 1]
    for start in reversed(starts):
        if start[chosen[0]]:
            chosen.insert(0, start[chosen[0]] - 1)
    return candidates[chosen].tolist()
