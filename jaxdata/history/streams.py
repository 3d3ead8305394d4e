"""A stream of epochs across changes, made of the plan's streams, each of which knows one version of the data.

Three things set it apart from those:

- Examples that an earlier phase had drawn and not delivered come first. `Place.carried` counts those that are left.
- After a removal the epoch keeps the order that it had, with gaps where the removed examples stood.
- Appended data joins the running epoch, among the pages that have not been opened.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.history.caching import cached
from jaxdata.history.header import SavedVersion
from jaxdata.plan.config import PipelineConfig
from jaxdata.plan.cursor import NEVER, Place, Shapes
from jaxdata.plan.examples import DrawnExamples, PlannedExamples
from jaxdata.plan.order import LARGE_POOL, EpochStream
from jaxdata.plan.pages import Pages, Pooling, pages_between
from jaxdata.plan.source import BoundSource

PoolKey = tuple[int, int]
"""An epoch, and the number of a pool in it."""


class BoundVersion(NamedTuple):
    """A `SavedVersion`, ready to be drawn from."""

    ordered: BoundSource
    """The source whose examples an epoch permutes."""
    source: BoundSource | None
    """The source that says which of those are left. None if it has been dropped."""


class StreamData(NamedTuple):
    """What a stream is made of."""

    config: PipelineConfig
    epochs: float | None
    order_number: int
    versions: Mapping[int, Sequence[SavedVersion]]
    """The versions of each source by its number, in the order in which the sources joined the run."""
    bind: Callable[[int, SavedVersion], BoundVersion]

    def plain(self, sources: Sequence[BoundSource], epochs: float | None, **keys: Any) -> EpochStream:
        return EpochStream(sources, epochs, self.config.shuffle, self.config.seed, self.order_number, **keys)


def version_at(versions: Sequence[SavedVersion], key: PoolKey) -> SavedVersion | None:
    """The version that holds in a pool, or None before the source has joined."""
    return next((each for each in reversed(versions) if each.begins <= key), None)


class DataSpan:
    """A stretch of a stream in which the data stays the same. It opens nothing until the run gets there."""

    def __init__(self, data: StreamData, begins: PoolKey, ends: PoolKey | None, previous: "DataSpan | None") -> None:
        self._data, self.begins, self.ends, self._previous = data, begins, ends, previous
        held = {number: version_at(versions, begins) for number, versions in data.versions.items()}
        self.versions = {number: each for number, each in held.items() if each and (each.earlier or not each.dropped)}

    @property
    def pooling(self) -> Pooling | None:
        return max(self.versions.values(), key=lambda each: each.begins).pooling

    @cached
    def bound(self) -> dict[int, BoundVersion]:
        return {number: self._data.bind(number, version) for number, version in self.versions.items()}

    @cached
    def order(self) -> EpochStream:
        """The plan's stream. It counts the pools of an epoch from this span's first."""
        (epoch, first_pool), epochs = self.begins, self._data.epochs
        sources = [each.ordered for each in self.bound.values()]
        if not first_pool:
            if self.ends is not None:
                epochs = min(epochs or math.inf, self.ends[0] + bool(self.ends[1]))
            return self._data.plain(sources, epochs, pooling=self.pooling)
        whole = self._data.plain(sources, epoch + 1, pooling=self.pooling, pages=self._pages())
        if epochs is None or epochs >= epoch + 1:
            return whole
        # The run ends within this epoch, of which the pools before this span are a part.
        pools_left = (epochs - epoch) * (first_pool + whole.pool_count) - first_pool
        epochs = epoch + max(pools_left / whole.pool_count, 0)
        return self._data.plain(sources, epochs, pooling=self.pooling, pages=self._pages())

    @property
    def end_pool(self) -> int:
        """One more than the number of the last pool that its pages make."""
        return self.begins[1] + self.order.pool_count

    def pool_size(self, key: PoolKey) -> int:
        return self.order.pool_size(key[0], key[1] - self.begins[1])

    def finished(self, place: Place) -> bool:
        return self.order.finished(self._inside(place))

    def places_left(self, place: Place, to_boundary: bool, at_most: int) -> int:
        if self.ends is not None and self.ends[1]:
            before_end, pool = -place.position, place.pool
            while pool < self.ends[1] and before_end < at_most:
                before_end, pool = before_end + self.pool_size((place.epoch, pool)), pool + 1
            at_most = min(at_most, before_end)
        return self.order.places_left(self._inside(place), to_boundary, at_most) if at_most > 0 else 0

    def advance(self, place: Place, count: int) -> Place:
        after = self.order.advance(self._inside(place), count)
        if after.epoch == self.begins[0]:
            after = after._replace(pool=after.pool + self.begins[1])
        return start_of(self.ends) if self.ends is not None and pool_of(after) >= self.ends else after

    def draw(self, place: Place, count: int, shapes: Shapes) -> DrawnExamples:
        if not any(each.earlier for each in self.versions.values()):
            return self.order.draw(self._inside(place), count, shapes)
        tables, offsets = [], []
        for picked in self.order.pick(self._inside(place), count):
            ordered, source = self.bound[picked.pool.source.number]
            pool, bare, blocks, kept = picked.pool, picked.bare, picked.blocks, np.arange(len(picked.epochs))
            if source is None:
                bare, blocks, kept = bare.take(kept[:0]), None, kept[:0]
            elif source is not ordered:
                (bare, kept), pool, blocks = source.surviving(bare, ordered.snapshot), source.pool_like(pool), None
            tables.append(pool.plan(bare, picked.epochs[kept], shapes, blocks))
            offsets.append(picked.offsets[kept])
        return DrawnExamples.merged(tables, offsets, count)

    def _inside(self, place: Place) -> Place:
        return place._replace(pool=place.pool - self.begins[1])

    def _pages(self) -> dict[int, Pages]:
        """The pages that the span before had not opened, and those of the records that join here."""
        assert self._previous is not None
        (epoch, pool), previous = self.begins, self._previous
        pages = previous.order.pages_from(epoch, pool - previous.begins[1])
        for number, version in self.versions.items():
            added = np.empty((0, 2), np.int64)
            if version.begins == self.begins:
                end = self.bound[number].ordered.snapshot.record_count
                added = pages_between(version.first_record, end, self.pooling.page if self.pooling else end)
            pages[number] = np.concatenate([pages[number], added]) if number in pages else added
        return pages


class ContinuedStream:
    """The plan's `Stream` for one phase of a run. `carried` gives the examples that come before all others."""

    def __init__(self, data: StreamData, carried: Callable[[], PlannedExamples]) -> None:
        self._data, self._carried, self.epochs = data, carried, data.epochs
        begins = {each.begins for versions in data.versions.values() for each in versions}
        first = min(begins)
        begins |= {(epoch, 0) for epoch, _ in begins if (epoch, 0) > first}
        self.spans: list[DataSpan] = []
        for begin, end in zip(sorted(begins), [*sorted(begins)[1:], None], strict=True):
            self.spans.append(DataSpan(data, begin, end, self.spans[-1] if self.spans else None))

    @cached
    def _newest(self) -> EpochStream:
        last = {number: versions[-1] for number, versions in self._data.versions.items() if not versions[-1].dropped}
        if not any(each.earlier for each in last.values()):
            return self.spans[-1].order
        sources = [self._data.bind(number, version).source for number, version in last.items()]
        return self._data.plain([each for each in sources if each], self.epochs, pooling=self.spans[-1].pooling)

    @property
    def size(self) -> int:
        """About the examples in an epoch of the newest data."""
        return self._newest.size

    @property
    def mean_length(self) -> float:
        return self._newest.mean_length

    def sample(self, count: int) -> np.ndarray:
        return self._newest.sample(count)

    def check(self) -> None:
        """A pipeline is often made only to resume, so a large first pool is not opened before it is needed."""
        if not self._has_large_pools:
            self._newest.check()
        for source in self._newest.sources if self._has_large_pools else ():
            source.selection.check_longest()

    def check_first_pool(self) -> None:
        """The rest of `check`, for a run that does begin at step 0."""
        if self._has_large_pools:
            self._newest.check()

    @property
    def _has_large_pools(self) -> bool:
        pooling, examples = self._newest.pooling, sum(source.selection.in_split for source in self._newest.sources)
        return pooling is not None and examples > pooling.examples >= LARGE_POOL

    def holds(self, place: Place) -> bool:
        """Whether a run can stand at this place."""
        span = self.span_at(pool_of(place))
        return span.begins <= pool_of(place) and span.order.holds(place._replace(pool=place.pool - span.begins[1]))

    def span_at(self, key: PoolKey) -> DataSpan:
        return next((span for span in reversed(self.spans) if span.begins <= key), self.spans[0])

    def finished(self, place: Place) -> bool:
        if self._carried_to_come(place) or self.epochs is None or place.epoch + 1 <= self.epochs:
            return False
        return place.epoch >= self.epochs or self.span_at(pool_of(place)).finished(place)

    def places_left(self, place: Place, to_boundary: bool, at_most: int) -> int:
        total, place = self._carried_to_come(place), place._replace(carried=0)
        if to_boundary and total and not (place.pool or place.position):
            return min(total, at_most)  # the carried examples end the epoch before
        for _, _, count in self._stretches(place, at_most - total, to_boundary):
            total += count
        return min(total, at_most)

    def advance(self, place: Place, count: int) -> Place:
        if not (count or place.carried):
            while not self.finished(place):
                span = self.span_at(pool_of(place))
                place = span.advance(place, 0)
                if pool_of(place) != span.ends:
                    break
        if count <= place.carried:
            return place._replace(skip=0, credit=0, carried=place.carried - count)
        *_, (span, last, places) = self._stretches(place._replace(carried=0), count - place.carried)
        return span.advance(last, places)

    def draw(self, place: Place, count: int, shapes: Shapes) -> DrawnExamples:
        drawn = [self._draw_carried(place.carried, min(count, place.carried))] if place.carried else []
        stretches = self._stretches(place._replace(carried=0), count - place.carried)
        return DrawnExamples.joined([*drawn, *(span.draw(first, places, shapes) for span, first, places in stretches)])

    def progress(self, place: Place) -> float:
        """About how many epochs of its order lie before a place, whatever is carried."""
        in_pool = place.position and place.position / self.pool_size(pool_of(place))
        return place.epoch + (place.pool + in_pool) / self.end_pool(place.epoch)

    def pool_size(self, key: PoolKey) -> int:
        return self.span_at(key).pool_size(key)

    def pool_after(self, key: PoolKey) -> PoolKey:
        span, (epoch, pool) = self.span_at(key), key
        following = (epoch, pool + 1) if pool + 1 < span.end_pool else (epoch + 1, 0)
        return min(following, span.ends or following)

    def pool_before(self, key: PoolKey) -> PoolKey:
        epoch, pool = key
        return (epoch, pool - 1) if pool else (epoch - 1, self.end_pool(epoch - 1) - 1)

    def end_pool(self, epoch: int) -> int:
        """The number of pools in an epoch."""
        return self.span_at((epoch, NEVER)).end_pool

    def _carried_to_come(self, place: Place) -> int:
        """The carried examples may be the rest of the pool in which a fraction of an epoch ends. Some then stay."""
        if not (place.carried and self.epochs and self.epochs % 1) or place.position or place.epoch < int(self.epochs):
            return place.carried
        pool = self.pool_before(pool_of(place)) if any(pool_of(place)) else None
        if pool is None or pool[0] != int(self.epochs):
            return place.carried
        size = self.pool_size(pool)
        return max(place.carried - (size - self.places_left(start_of(pool), False, size)), 0)

    def _stretches(self, place: Place, count: int, to_boundary: bool = False) -> Iterator[tuple[DataSpan, Place, int]]:
        """Divides up to `count` places among the spans. Gives each span, its first place, and how many it has."""
        while count > 0 and not self.finished(place):
            span = self.span_at(pool_of(place))
            if places := span.places_left(place, to_boundary, count):
                yield span, place, places
            count -= places
            if span.ends is None or (places and to_boundary) or self._ends_within(span):
                return
            place = start_of(span.ends)

    def _ends_within(self, span: DataSpan) -> bool:
        return span.ends is not None and self.finished(start_of(span.ends))

    def _draw_carried(self, left: int, count: int) -> DrawnExamples:
        examples = self._carried()
        first = examples.size - left
        if first >= 0:
            return DrawnExamples(examples.take(slice(first, first + count)).widened(), None, count)
        # Some were removed while their dataset was away, so that they could not be counted.
        examples = examples.take(slice(max(first + count, 0))).widened()
        return DrawnExamples(examples, np.arange(examples.size) - first, count)


def pool_of(place: Place) -> PoolKey:
    return place.epoch, place.pool


def start_of(key: PoolKey) -> Place:
    return Place(epoch=key[0], pool=key[1])
