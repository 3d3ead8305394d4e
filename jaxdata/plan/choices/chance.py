"""The random bits from which one source's choices are made."""

from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing


class Chance(NamedTuple):
    """Each choice hashes the seed, its purpose, the source, the epoch and the record, and nothing else."""

    seed: int
    source: int
    by_piece: bool
    """Whether the pieces of one record have bits of their own."""

    def key(self, *purpose: str) -> np.uint64:
        return hashing.key(self.seed, *purpose, self.source)

    def bits(
        self, purpose: tuple[str, ...], epochs: np.ndarray, records: np.ndarray, starts: np.ndarray | None = None
    ) -> np.ndarray:
        """63 bits for each record in its epoch. With `starts`, they are for the pieces that begin there."""
        key = self.key(*purpose)
        bits = hashing.hashes(key, epochs, records)
        if self.by_piece and starts is not None and len(later := np.flatnonzero(starts)):
            bits[later] = hashing.hashes(key, starts[later], bits[later])
        return bits
