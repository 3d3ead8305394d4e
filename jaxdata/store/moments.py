"""Per-channel mean and variance that merge stably (Chan, Golub and LeVeque's pairwise update)."""

import numpy as np

from jaxdata.configuration import Strict

_FRAMES_AT_ONCE = 4096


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
        total = self
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            block = frames[first : first + _FRAMES_AT_ONCE].astype(np.float64)
            mean = block.mean(axis=0)
            block -= mean
            squares = np.square(block, out=block).sum(axis=0)
            total = total.merge(Moments(count=len(block), mean=mean.tolist(), squares=squares.tolist()))
        return total
