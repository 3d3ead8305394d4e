"""The order of examples: epoch after epoch, and in each epoch pool after pool.

A place in that order is an epoch, a pool and a position, so a resume costs one pool.
"""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.config import PipelineConfig, Shuffle
from jaxdata.plan.cursor import Place, Shapes
from jaxdata.plan.examples import DrawnExamples
from jaxdata.plan.pages import Pages, Pooling, deal, default_pooling, record_count, spread
from jaxdata.plan.pool import SourcePool
from jaxdata.plan.selection import reported, too_long_share
from jaxdata.plan.shuffling import PoolExamples, PoolOrder
from jaxdata.plan.source import BoundSource

_log = logging.getLogger("jaxdata")
_SAMPLE, _SAMPLE_PAGES = 4096, 16
_AT_ONCE = 1 << 18
_NO_PAGES = np.empty((0, 2), np.int64)
LARGE_POOL = 1 << 16
"""A window ends with a pool if it gets so many examples from it. It then needs no second pool."""


class Stream(Protocol):
    """What the planner needs of an order of examples. A mixture has one for each source."""

    @property
    def epochs(self) -> float | None:
        """The number of its epochs, or None for a stream without an end."""

    @property
    def size(self) -> int:
        """The examples in an epoch. It may be an estimate for a stream of several pools."""

    @property
    def mean_length(self) -> float:
        """An estimate of the positions in an example, by which windows are sized."""

    def sample(self, count: int) -> np.ndarray:
        """The lengths of a fixed random sample of at most so many examples."""

    def check(self) -> None:
        """Opens the first pool, which refuses examples that cannot be used, and logs what it leaves out."""

    def finished(self, place: Place) -> bool:
        """Whether the stream has given all its epochs once it stands here."""

    def places_left(self, place: Place, to_boundary: bool, at_most: int) -> int:
        """The places up to the stream's end, or with `to_boundary`, up to the end of the epoch or of a large pool."""

    def advance(self, place: Place, count: int) -> Place:
        """So many places further on. With a count of 0, it passes over the pools that have no examples."""

    def draw(self, place: Place, count: int, shapes: Shapes) -> DrawnExamples:
        """The examples at the next `count` places, which is at least one."""


class EpochStream:
    """The epochs of one source, or of several concatenated ones.

    `number` tells its order from that of other streams. Without `pooling` an epoch is one pool. `pages` limits it to
    these pages of each source, by the source's number.
    """

    def __init__(
        self,
        sources: Sequence[BoundSource],
        epochs: float | None,
        shuffle: Shuffle,
        seed: int,
        number: int,
        pooling: Pooling | None = None,
        pages: Mapping[int, Pages] | None = None,
    ) -> None:
        self.sources, self.epochs, self.pooling = sources, epochs, pooling
        self._shuffle, self._seed, self._number, self._given_pages = shuffle, seed, number, pages
        examples = sum(source.selection.in_split for source in sources)
        self._is_whole = pages is None and (pooling is None or examples <= pooling.examples)
        """An epoch is one pool of the whole sources."""
        self._pages: tuple[np.ndarray, Pages] | None = None
        self._pool_count: int | None = None
        self._dealt = functools.lru_cache(2)(self._deal)
        self.pool_size = functools.lru_cache(1024)(self._pool_size)
        """The examples in a pool of an epoch. It opens that pool."""
        self._mean_length: float | None = None
        self._order = PoolOrder(shuffle, seed, number)

    # Pools

    @property
    def pool_count(self) -> int:
        """The pools in an epoch."""
        if self._pool_count is None:
            count = 1
            if self.pooling and not self._is_whole:
                pages = self._all_pages()[1]
                count = max(min(-(-record_count(pages) // self.pooling.examples), len(pages)), 1)
            self._pool_count = count
        return self._pool_count

    def pools(self, epoch: int, pool: int) -> list[SourcePool]:
        """Each source's share of a pool."""
        if self._is_whole:
            return [source.pool(None) for source in self.sources]
        pages = self._by_source(self._pool_of_page(epoch) == pool)
        return [source.pool(pages[source.number]) for source in self.sources if len(pages[source.number])]

    def pages_from(self, epoch: int, pool: int) -> dict[int, Pages]:
        """By the source's number, the pages of this pool and of the epoch's later ones."""
        return self._by_source(self._pool_of_page(epoch) >= pool)

    def locate(self, source: BoundSource, record: int, epoch: int) -> tuple[int, np.ndarray]:
        """The pool that has a record of this source in an epoch, and the positions there of the examples that hold it.

        These are its pieces, or the excerpt that it is a turn of. The record must take part in the run.
        """
        (owners, pages), number, placing = self._all_pages(), source.number, source.placed_by(record)
        found = self._pool_of_page(epoch)[(owners == number) & (pages[:, 0] <= placing) & (placing < pages[:, 1])]
        pool = int(found[0]) if len(found) else 0
        picked = self.pick(Place(epoch, pool=pool), self.pool_size(epoch, pool)) if len(found) else []
        positions = [each.offsets[each.bare.hold(record)] for each in picked if each.pool.source.number == number]
        return pool, np.sort(np.concatenate([np.empty(0, np.int64), *positions]))

    def check(self) -> None:
        if not self._is_whole:
            for source in self.sources:
                source.selection.check_longest()
        for pool in self.pools(0, 0):
            where = "the run" if self.pool_count == 1 else f"the first of {self.pool_count} pools"
            snapshot, faults = pool.source.snapshot, reported(pool.counts)
            faults.pop("filtered", None)
            if examples := faults.pop("truncated", 0):
                positions = faults.pop("truncated_positions", 0)
                _log.warning(
                    "%s: %d examples of %s are truncated, by %d positions.", snapshot, examples, where, positions
                )
            if faults:
                share = f" Those that are too long hold {too_long_share(pool.counts):.1%} of the positions."
                note = share if "too_long" in faults else ""
                _log.warning("%s: examples left out of %s: %s.%s", snapshot, where, faults, note)

    def _all_pages(self) -> tuple[np.ndarray, Pages]:
        """The pages of all sources end to end, after the number of each one's source."""
        if self._pages is None:
            given, pooling = self._given_pages, None if self._is_whole else self.pooling
            own = [
                source.selection.pages(pooling) if given is None else given.get(source.number, _NO_PAGES)
                for source in self.sources
            ]
            owners = np.repeat([source.number for source in self.sources], list(map(len, own)))
            self._pages = owners, np.concatenate(own)
        return self._pages

    def _by_source(self, which: np.ndarray) -> dict[int, Pages]:
        owners, pages = (each[which] for each in self._all_pages())
        return {source.number: pages[owners == source.number] for source in self.sources}

    def _pool_of_page(self, epoch: int) -> np.ndarray:
        return self._dealt(epoch if self.pool_count > 1 else 0)

    def _deal(self, epoch: int) -> np.ndarray:
        count = len(self._all_pages()[1])
        if self._shuffle.order == "stored":
            return np.arange(count) * self.pool_count // max(count, 1)
        return deal(count, self.pool_count, hashing.key(self._seed, "pages", self._number), epoch)

    def _pool_size(self, epoch: int, pool: int) -> int:
        return sum(each.count for each in self.pools(epoch, pool))

    # Places

    def holds(self, place: Place) -> bool:
        """Whether a run can stand at this place."""
        if min(place.epoch, place.position, place.skip) < 0 or not 0 <= place.pool < self.pool_count:
            return False
        return place.position == 0 or place.position < self._size_at(place)

    def finished(self, place: Place) -> bool:
        if self.epochs is None or place.epoch < int(self.epochs):
            return False
        pool, share = self._last_pool()
        if (place.epoch, place.pool) == (int(self.epochs), pool) and share:
            return place.position >= self._end_of(place)
        return (place.epoch, place.pool) >= (int(self.epochs), pool)

    def places_left(self, place: Place, to_boundary: bool, at_most: int) -> int:
        left = 0
        while left < at_most and not self.finished(place):
            count = self._end_of(place) - place.position
            if self.pool_count == 1 and not to_boundary:  # all whole epochs at once
                whole_epochs = at_most if self.epochs is None else int(self.epochs) - place.epoch - 1
                count += max(whole_epochs, 0) * self._size_at(place)
            left, after = left + count, self._moved(place, count)
            if to_boundary and left and (after.epoch > place.epoch or left >= LARGE_POOL):
                break
            place = after
        return min(left, at_most)

    def advance(self, place: Place, count: int) -> Place:
        while not count and not self.finished(place) and not self._size_at(place):
            place = self._moved(place, 0)
        while count:
            step = self._step(place, count)
            place, count = self._moved(place, step), count - step
        return Place(place.epoch, place.position, pool=place.pool)

    def _size_at(self, place: Place) -> int:
        return self.pool_size(place.epoch if self.pool_count > 1 else 0, place.pool)

    def _step(self, place: Place, count: int) -> int:
        """How many of the next `count` places are in this place's pool. A single pool goes on from epoch to epoch."""
        return count if self.pool_count == 1 else min(count, self._size_at(place) - place.position)

    def _moved(self, place: Place, count: int) -> Place:
        """So many places on within a pool, where its end is the beginning of the next."""
        size, position = self._size_at(place), place.position + count
        if self.pool_count == 1 and size:
            return Place(place.epoch + position // size, position % size)
        if position < size:
            return Place(place.epoch, position, pool=place.pool)
        epochs, pool = divmod(place.pool + 1, self.pool_count)
        return Place(place.epoch + epochs, pool=pool)

    def _end_of(self, place: Place) -> int:
        """The position at which the stream leaves this place's pool, or ends in it."""
        size = self._size_at(place)
        if self.epochs is None or place.epoch < int(self.epochs):
            return size
        pool, share = self._last_pool()
        return max(round(size * share), min(size, self.epochs < 1)) if place.pool == pool else size

    def _last_pool(self) -> tuple[int, float]:
        """The pool in which a fraction of an epoch ends, and the share of that pool that it takes."""
        epoch, fraction = divmod(self.epochs or 0, 1)
        if not fraction or self.pool_count == 1:
            return 0, fraction
        sizes = np.bincount(self._pool_of_page(int(epoch)), np.diff(self._all_pages()[1])[:, 0])
        ends, records = np.cumsum(sizes), fraction * sizes.sum()
        pool = int(np.searchsorted(ends, records))
        return pool, float(1 - (ends[pool] - records) / sizes[pool])

    # Examples

    def pick(self, place: Place, count: int) -> list[PoolExamples]:
        """Which examples stand at the next `count` places, through as many pools and epochs as it takes."""
        picked, done = [], 0
        while done < count:
            step, size = self._step(place, count - done), self._size_at(place)
            if step:
                numbers = np.arange(place.position, place.position + step)
                epochs = numbers // size
                positions = numbers - epochs * size
                picked += self._order.pick(
                    self.pools(place.epoch, place.pool), place.pool, epochs + place.epoch, positions, done
                )
            place, done = self._moved(place, step), done + step
        return picked

    def draw(self, place: Place, count: int, shapes: Shapes) -> DrawnExamples:
        chunks = []
        for first in range(0, count, _AT_ONCE):
            size = min(_AT_ONCE, count - first)
            drawn, place = _planned(self.pick(place, size), size, shapes), self.advance(place, size)
            chunks.append(drawn._replace(examples=drawn.examples.compact()) if count > _AT_ONCE else drawn)
        return DrawnExamples.joined(chunks)

    # Estimates

    @property
    def size(self) -> int:
        if self._given_pages is None and all(source.keeps_every_record for source in self.sources):
            return sum(source.count for source in self.sources)
        opened = self._first_with_examples()
        pages = self._all_pages()[1]
        records = record_count(pages[self._pool_of_page(0) <= opened])
        return math.ceil(self.pool_size(0, opened) * record_count(pages) / records)

    @property
    def mean_length(self) -> float:
        if self._mean_length is None:
            lengths = self.sample(_SAMPLE)
            self._mean_length = int(lengths.sum()) / len(lengths)
        return self._mean_length

    def sample(self, count: int) -> np.ndarray:
        """Takes the sample of a large stream from a few pages, so that a resume need not open the first pool."""
        pools = []
        if self.pool_count > 1:
            first_pool = np.flatnonzero(self._pool_of_page(0) == 0)
            pages = self._by_source(spread(first_pool, _SAMPLE_PAGES))
            pools = [source.pool(pages[source.number]) for source in self.sources if len(pages[source.number])]
        if sum(pool.count for pool in pools) < min(count, _SAMPLE) // 16 + 1:
            pools = self.pools(0, self._first_with_examples())
        size = sum(pool.count for pool in pools)
        positions = np.arange(min(count, size))
        epochs = np.zeros_like(positions)
        # Whatever the order of the run, the sample is random.
        order = self._order if self._shuffle.block else PoolOrder(Shuffle(), self._seed, self._number)
        return _planned(order.pick(pools, 0, epochs, positions, 0), len(positions), ()).lengths

    def _first_with_examples(self) -> int:
        for pool in range(self.pool_count):
            if self.pool_size(0, pool):
                return pool
        raise self.sources[0].selection.none_left()


def _planned(picked: Sequence[PoolExamples], count: int, shapes: Shapes) -> DrawnExamples:
    tables = [each.pool.plan(each.bare, each.epochs, shapes, each.blocks) for each in picked]
    return DrawnExamples.merged(tables, [each.offsets for each in picked], count)


def streams_of(config: PipelineConfig, sources: Sequence[BoundSource]) -> list[EpochStream]:
    """The streams of a new run."""
    if not config.mixed:
        return [EpochStream(sources, config.epochs, config.shuffle, config.seed, 0, default_pooling(config, 0))]
    sizes = [source.selection.in_split for source in sources]
    return [
        EpochStream(
            [source],
            source.config.epochs,
            config.shuffle,
            config.seed,
            source.seed_number,
            default_pooling(config, source.number, sizes),
        )
        for source in sources
    ]
