"""Bucket mode's shapes: the few lengths that waste least on a sample of the data."""

import numpy as np

from jaxdata.plan.config import Batch

Shapes = tuple[tuple[int, int], ...]
"""(rows, length) of each batch shape, by rising length."""

SAMPLE = 1 << 15
_MULTIPLE = 8
_CANDIDATES = 512


def choose_shapes(batch: Batch, lengths: np.ndarray, weights: np.ndarray, longest: int) -> Shapes:
    """Lengths are multiples of 8, so that a sequence axis can be sharded, or else `batch.length`."""

    def rounded(values: np.ndarray) -> np.ndarray:
        return np.minimum(-(-values // _MULTIPLE) * _MULTIPLE, batch.length)

    order = np.argsort(lengths, kind="stable")
    lengths, below = lengths[order], np.append(0, np.cumsum(weights[order]))
    spread = lengths[np.arange(1, _CANDIDATES + 1) * (len(lengths) - 1) // _CANDIDATES]
    ends = np.unique(rounded(np.append(spread, [lengths[0], longest])))
    held = np.append(0, below[np.searchsorted(lengths, ends, side="right")])
    # cost[i, j]: the positions of one bucket that starts above end i - 1 and pads to end j.
    cost = ((held[None, 1:] - held[:-1, None]) * ends).astype(np.float64)
    cost[np.tril_indices(len(ends), -1)] = np.inf
    best, starts = cost[0], []
    for _ in range(min(batch.buckets, len(ends)) - 1):
        totals = np.append(0, best[:-1])[:, None] + cost
        starts.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    chosen = [len(ends) - 1]
    for start in reversed(starts):
        if start[chosen[0]]:
            chosen.insert(0, start[chosen[0]] - 1)
    budget = batch.positions or batch.rows * batch.length
    return tuple((budget // length // batch.rows * batch.rows, length) for length in ends[chosen].tolist())
