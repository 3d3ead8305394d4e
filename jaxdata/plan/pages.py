"""Cuts a source's records into pages, and deals each epoch's pages into pools.

A set of pages is an `int64[n, 2]` with the first and the end record of each, in stored order. They follow from record
numbers alone, so the order does not depend on how a dataset was sharded or stored.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdata.plan import hashing
from jaxdata.plan.config import PipelineConfig
from jaxdata.store.format.records import ranges
from jaxdata.store.reading.snapshot import Snapshot

Pages = np.ndarray

SMALL_SOURCE = 1 << 21
"""A host can look at the whole index of so many examples before the first batch."""
PAGE = 1 << 14
_SMALLEST_DEFAULT_POOL = 1 << 16
_PAGES_PER_POOL = 64
_MOST_PAGES = 1 << 21
_RECORDS_AT_ONCE = 1 << 21


class Pooling(NamedTuple):
    """How a stream's examples are opened."""

    examples: int
    """About so many are in a pool."""
    page: int
    """So many neighbouring records come into a pool together."""


def default_pooling(config: PipelineConfig, number: int, sizes: Sequence[int] | None = None) -> Pooling | None:
    """The pooling of a source in a mixture, or of all concatenated sources. None stands for a single pool.

    `sizes` are the sources' numbers of examples, which are their weights where the config gives none.
    """
    if config.shuffle.order == "id_hash":
        return None
    if pool := config.shuffle.pool:
        page = 1 << max(pool // _PAGES_PER_POOL, 1).bit_length() - 1
        return Pooling(pool, max(min(page, PAGE), config.shuffle.block or 1))
    sources = [config.source(number)] if config.mixed else config.all_sources()
    # References and context take more columns of the index, and more pages.
    pool = SMALL_SOURCE // 2 if any(source.reference or source.context for source in sources) else SMALL_SOURCE
    if config.mixed:
        weights = _greatest_weights(config, sizes)
        share = max(weights[number] / math.fsum(weights), 1 / len(weights))
        pool = max(round(pool * min(2 * share, 1)), _SMALLEST_DEFAULT_POOL)
    return Pooling(pool, PAGE)


def _greatest_weights(config: PipelineConfig, sizes: Sequence[int] | None) -> list[float]:
    """The greatest weight that each source has at any time."""
    weights = []
    for number, (name, source) in enumerate(zip(config.names, config.sources, strict=True)):
        first = source.weight if source.weight is not None else sizes[number] if sizes else 1
        scheduled = first.values() if isinstance(first, dict) else [first]
        weights.append(max([*scheduled, *(stage.weights.get(name, 0) for stage in config.stages)]))
    return weights


def pages_between(first_record: int, end_record: int, size: int) -> Pages:
    """The pages of a range of records. Their borders are multiples of `size`, unless that would make too many."""
    size = max(size, -(-end_record // _MOST_PAGES), 1)
    edges = np.arange(first_record // size, -(-end_record // size) + 1) * size
    pages = np.stack([edges[:-1], edges[1:]], axis=1).clip(first_record, end_record)
    return pages[pages[:, 1] > pages[:, 0]]


def pages_of_split(snapshot: Snapshot, split: str, size: int) -> Pages:
    """The pages of this size that may hold examples of a split."""
    pages = pages_between(0, snapshot.record_count, size)
    if snapshot.count(split) == snapshot.record_count:
        return pages
    before = np.append(0, np.cumsum(snapshot.page_counts(split)))
    return pages[before[-(-pages[:, 1] // snapshot.page_size)] > before[pages[:, 0] // snapshot.page_size]]


def numbered_pages(numbers: np.ndarray, size: int, snapshot: Snapshot) -> Pages:
    """The pages of this size that have these numbers."""
    return np.minimum(np.stack([numbers, numbers + 1], axis=1) * size, snapshot.record_count)


def pages_holding(records: np.ndarray, size: int, snapshot: Snapshot) -> Pages:
    """The pages of this size in which these records lie. A record of -1 lies in none."""
    return numbered_pages(np.unique(records[records >= 0] // size), size, snapshot)


def record_count(pages: Pages) -> int:
    return int((pages[:, 1] - pages[:, 0]).sum())


def holds(pages: Pages, records: np.ndarray) -> np.ndarray:
    """Whether each record lies in one of the pages."""
    return np.searchsorted(pages.ravel(), records, side="right") % 2 == 1


def records_of(pages: Pages) -> Iterator[np.ndarray]:
    """The records of some pages, a bounded number at a time. There is always at least one array."""
    before = np.append(0, np.cumsum(pages[:, 1] - pages[:, 0]))
    for first in range(0, max(int(before[-1]), 1), _RECORDS_AT_ONCE):
        counts = np.diff(before.clip(first, first + _RECORDS_AT_ONCE))
        starts = pages[:, 0] + np.maximum(first - before[:-1], 0)
        yield ranges(starts[counts > 0], counts[counts > 0])


def deal(page_count: int, pool_count: int, key: np.uint64, epoch: int) -> np.ndarray:
    """The pool of each page in an epoch.

    Every `pool_count` neighbouring pages go to different pools, at random. Each pool so gets pages from all over the
    dataset, and its share of every domain.
    """
    cells = np.arange(-(-page_count // pool_count) * pool_count)
    noise = hashing.hashes(key, np.array([epoch]), cells).reshape(-1, pool_count)
    return np.argsort(noise, axis=1, kind="stable").ravel()[:page_count]


def spread(pages: Pages, count: int) -> Pages:
    """At most so many of the pages, from all over the list."""
    return pages if len(pages) <= count else pages[(2 * np.arange(count) + 1) * len(pages) // (2 * count)]
