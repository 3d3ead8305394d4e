"""Per-channel mean and variance that merge stably (Chan, Golub and LeVeque's pairwise update)."""

import numpy as np

from jaxdata.configuration import Strict

_VALUES_AT_ONCE = 1 << 16


class Moments(Strict):
    count: int = 0
    mean: tuple[float, ...] = ()
    squares: tuple[float, ...] = ()
    """Sum of squared distances from the mean."""

    def merge(self, other: "Moments") -> "Moments":
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        delta = np.subtract(other.mean, self.mean)
        mean = self.mean + delta * (other.count / count)
        squares = np.add(self.squares, other.squares) + delta * delta * (self.count * other.count / count)
        return Moments(count=count, mean=mean.tolist(), squares=squares.tolist())

    def add(self, frames: np.ndarray) -> "Moments":
        """These moments with those of `[frames, dim]`, taken in float64."""
        step = max(_VALUES_AT_ONCE // frames.shape[1], 1)
        counts, means, squares = [], [], []
        for first in range(0, len(frames), step):
            block, origin = frames[first : first + step].astype(np.float64), 0.0
            # Squares of float16 add up all but exactly. Wider values are measured from one of them, lest sums cancel.
            if frames.itemsize > 2:
                block -= (origin := block[0].copy())
            total = np.einsum("fc->c", block)
            counts.append(len(block))
            means.append(origin + total / len(block))
            squares.append(np.einsum("fc,fc->c", block, block) - total * total / len(block))
        if not counts:
            return self
        mean = np.average(means, axis=0, weights=counts)
        between = np.einsum("b,bc->c", counts, np.square(np.subtract(means, mean)))
        return self.merge(
            Moments(count=len(frames), mean=mean.tolist(), squares=(np.sum(squares, axis=0) + between).tolist())
        )
