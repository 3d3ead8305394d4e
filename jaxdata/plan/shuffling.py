"""The order within one pool: a permutation that gives any place without those before it."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.choices.references import Blocks
from jaxdata.plan.config import Shuffle
from jaxdata.plan.examples import BareExamples
from jaxdata.plan.pool import SourcePool

_IDS_AT_ONCE = 1 << 18


class PoolExamples(NamedTuple):
    """One source's examples in a stretch of a stream's order."""

    pool: SourcePool
    bare: BareExamples
    epochs: np.ndarray
    offsets: np.ndarray
    """Where in the stretch each example stands."""
    blocks: Blocks | None


class PoolOrder:
    """Orders the pools of one stream, whose `number` tells its order from that of other streams."""

    def __init__(self, config: Shuffle, seed: int, number: int) -> None:
        self._config, self._seed, self._number = config, seed, number
        self._by_id: tuple[int, np.ndarray] | None = None

    def pick(
        self, pools: list[SourcePool], number: int, epochs: np.ndarray, positions: np.ndarray, first_offset: int
    ) -> list[PoolExamples]:
        """The examples at some positions of pool `number`, in which the sources' places are numbered end to end."""
        firsts = np.cumsum([0, *(pool.count for pool in pools)])
        places, picked = self._permuted(pools, number, epochs, positions), []
        by_pool: Sequence[np.ndarray | slice] = [slice(None)]
        if len(pools) > 1:
            owners = np.searchsorted(firsts, places, side="right") - 1
            by_pool = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
        offsets = np.arange(first_offset, first_offset + len(places))
        for pool, first, which in zip(pools, firsts.tolist(), by_pool, strict=False):
            if len(own := places[which]):
                blocks = None
                if (block := self._config.block) and pool.source.drawn_references:
                    low = own - own % block - first
                    blocks = np.maximum(low, 0), np.minimum(low + block, pool.count)
                picked.append(PoolExamples(pool, pool.pick(own - first), epochs[which], offsets[which], blocks))
        return picked

    def _key(self, pool: int) -> np.uint64:
        """A first pool has the key that a whole epoch has."""
        purpose: tuple[str | int, ...] = ("order", self._number, pool) if pool else ("order", self._number)
        return hashing.key(self._seed, *purpose)

    def _permuted(self, pools: list[SourcePool], number: int, epochs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """For positions in a pool's order, the places in stored order that stand there."""
        if self._config.order == "stored":
            return positions
        if self._config.order == "id_hash":
            return self._id_order(pools, int(epochs[0]))[positions]
        size, key, block = sum(pool.count for pool in pools), self._key(number), self._config.block
        if block is None:
            return hashing.permuted(key, epochs, positions, size)
        whole_blocks, rest = divmod(size, block)
        # The short last block takes a random place among the whole ones.
        short_start = hashing.noise(key, epochs) % (whole_blocks + 1) * block
        places = whole_blocks * block + positions - short_start
        in_whole = (positions < short_start) | (positions >= short_start + rest)
        blocks, offsets = np.divmod((positions - rest * (positions >= short_start))[in_whole], block)
        places[in_whole] = hashing.permuted(key, epochs[in_whole], blocks, whole_blocks) * block + offsets
        return places

    def _id_order(self, pools: list[SourcePool], epoch: int) -> np.ndarray:
        """Hashes every id once per epoch. No window spans epochs here, since this order is never mixed."""
        known = self._by_id
        if known is None or known[0] != epoch:
            prefix = f"{self._seed}:{epoch}:" if epoch else f"{self._seed}:"
            digests = []
            for pool in pools:
                for first in range(0, pool.count, _IDS_AT_ONCE):
                    records = pool.pick(np.arange(first, min(first + _IDS_AT_ONCE, pool.count))).record
                    texts = (f"{prefix}{id}".encode() for id in pool.source.snapshot.ids(records))
                    digests.append(np.array([hashlib.sha256(text).digest() for text in texts], "S32"))
            self._by_id = known = epoch, np.argsort(np.concatenate(digests), kind="stable")
        return known[1]
