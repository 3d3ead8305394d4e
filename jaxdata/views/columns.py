"""Statistics of index columns, in memory that does not grow with the dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.store.format.moments import Moments
from jaxdata.store.format.records import offsets
from jaxdata.store.reading.snapshot import Snapshot

_MAX_DISTINCT = 1 << 21
_BINS = 40
_MOST_READ = 1 << 23
"""Of a split with more examples, only about so many are read, in evenly spread pages."""


class SplitColumns:
    """The index columns of one split's examples, or of all. Records that are only references never count.

    Of a very large split it reads a sample of the pages, and scales its counts and sums up to the whole.
    """

    def __init__(self, snapshot: Snapshot, split: str | None) -> None:
        self._snapshot, self._split = snapshot, split
        counts = snapshot.page_counts(split)
        self._first_examples = offsets(counts)
        self.count = self._first_examples.item(-1)
        pages = np.flatnonzero(counts)
        wanted = min(-(-len(pages) * _MOST_READ // self.count), len(pages))
        self._pages = pages[(2 * np.arange(wanted) + 1) * len(pages) // (2 * wanted)]
        self.read = int(counts[self._pages].sum())
        """The number of examples that the statistics come from."""
        self._scale = self.count / self.read

    def records_at(self, places: np.ndarray) -> np.ndarray:
        """The records of the examples with these numbers. Only their own pages are read."""
        pages, owners = np.unique(np.searchsorted(self._first_examples, places, "right") - 1, return_inverse=True)
        shifts = offsets(np.diff(self._first_examples)[pages])[:-1] - self._first_examples[pages]
        return self._snapshot.records_in(pages, self._split)[places + shifts[owners]]

    def counts(self, name: str, size: int) -> np.ndarray:
        """How often a category has each of its values."""
        counts = sum((np.bincount(piece, minlength=size) for piece in self._pieces(name, "value")), np.zeros(size, int))
        return np.rint(counts * self._scale).astype(int)

    def present(self, name: str) -> int:
        """The number of examples in which a field is not null."""
        if not self._snapshot.fields[name].has_presence:
            return self.count
        return round(sum(map(len, self._pieces(name, "present"))) * self._scale)

    def distribution(self, name: str, column: str) -> dict[str, Any] | None:
        """The distribution of the values that are not null, or None if there are none.

        The quartiles and the histogram are `exact`, except for millions of floats or of widely spread integers.
        """
        return self._distribution(self._pieces(name, column), *self._snapshot.bounds(name, column))

    def distribution_of_sum(self, names: list[str], column: str) -> dict[str, Any] | None:
        """The distribution of several fields' lengths, added up in each example."""
        if len(names) == 1:
            return self.distribution(names[0], column)
        high = sum(self._snapshot.bounds(name, column)[1] for name in names)
        return self._distribution(self._sums(names, column), 0, high)

    def total(self, names: list[str], column: str) -> int:
        """The sum of some fields' lengths over all examples."""
        if column == "length":
            splits = self._snapshot.manifest.splits
            return sum(
                splits[split].lengths[name] for split in splits if self._split in (None, split) for name in names
            )
        return round(sum(int(piece.sum()) for piece in self._sums(names, column)) * self._scale)

    def _distribution(self, pieces: Iterator[np.ndarray], low: Any, high: Any) -> dict[str, Any] | None:
        found = self._of_those_read(pieces, low, high)
        if found is None or self.read == self.count:
            return found
        histogram = found["histogram"] | {
            "counts": [round(each * self._scale) for each in found["histogram"]["counts"]]
        }
        scaled_up = {"count": round(found["count"] * self._scale), "sum": found["sum"] * self._scale}
        return found | scaled_up | {"histogram": histogram, "exact": False}

    def _of_those_read(self, pieces: Iterator[np.ndarray], low: Any, high: Any) -> dict[str, Any] | None:
        if isinstance(low, int) and high - low < _MAX_DISTINCT:
            counts = np.zeros(high - low + 1, np.int64)
            for piece in pieces:
                counts += np.bincount(piece - low, minlength=len(counts))
            found = np.flatnonzero(counts)
            return _described(found + low, counts[found]) if len(found) else None
        return _sampled(pieces, min(_MAX_DISTINCT / self.read, 1))

    def _sums(self, names: list[str], column: str) -> Iterator[np.ndarray]:
        for records in self._snapshot.scan(self._split, self._pages):
            yield np.sum([self._snapshot.column(name, column)[records].astype(np.int64) for name in names], axis=0)

    def _pieces(self, name: str, column: str) -> Iterator[np.ndarray]:
        field, values = self._snapshot.fields[name], self._snapshot.column(name, column)
        for records in self._snapshot.scan(self._split, self._pages):
            piece = values[records]
            if field.has_presence:
                piece = piece[self._snapshot.column(name, "present")[records] != 0]
            if len(piece):
                yield piece


def scaled(distribution: dict[str, Any], divisor: float) -> dict[str, Any]:
    """The distribution in another unit."""
    histogram = distribution["histogram"]
    return distribution | {
        **{key: distribution[key] / divisor for key in ("sum", "mean", "std", "min", "max", "median")},
        "quartiles": {key: value / divisor for key, value in distribution["quartiles"].items()},
        "histogram": histogram | {"edges": [edge / divisor for edge in histogram["edges"]]},
    }


def _sampled(pieces: Iterator[np.ndarray], share: float) -> dict[str, Any] | None:
    random, moments, kept, extremes = np.random.default_rng(0), Moments(), [], []
    for piece in pieces:
        mean, squares = piece.mean(dtype=np.float64), piece.var(dtype=np.float64) * len(piece)
        moments = moments.merge(Moments(count=len(piece), mean=[mean], squares=[squares]))
        extremes += [piece.min().item(), piece.max().item()]
        kept.append(piece if share == 1 else random.choice(piece, max(round(len(piece) * share), 1), replace=False))
    if not kept:
        return None
    described = _described(*np.unique(np.concatenate(kept), return_counts=True))
    if share == 1:
        return described
    histogram, factor = described["histogram"], moments.count / described["count"]
    return described | {
        "count": moments.count,
        "sum": moments.mean[0] * moments.count,
        "mean": moments.mean[0],
        "std": (moments.squares[0] / moments.count) ** 0.5,
        "min": min(extremes),
        "max": max(extremes),
        "histogram": histogram | {"counts": [round(count * factor) for count in histogram["counts"]]},
        "exact": False,
    }


def _described(values: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """The distribution of distinct ascending values and how often each occurs. Quartiles interpolate as numpy's do."""
    ends, floats = np.cumsum(counts), values.astype(np.float64)
    count, total = int(ends[-1]), float((floats * counts).sum())
    ranks = np.array([0.25, 0.5, 0.75]) * (count - 1)
    below, above = (floats[np.searchsorted(ends, edge(ranks), side="right")] for edge in (np.floor, np.ceil))
    quartiles = (below + (above - below) * (ranks % 1)).tolist()
    low, high, whole = values[0].item(), values[-1].item(), values.dtype.kind in "iu"
    width = (high - low) // _BINS + 1 if whole else (high / _BINS - low / _BINS) or 1
    bins = np.bincount(np.minimum((floats - low) // width, _BINS - 1).astype(np.int64), counts)
    return {
        "count": count,
        "sum": round(total) if whole else total,
        "mean": total / count,
        "std": float(np.sqrt((np.square(floats - total / count) * counts).sum() / count)),
        "min": low,
        "max": high,
        "median": quartiles[1],
        "quartiles": dict(zip(("q25", "q50", "q75"), quartiles, strict=True)),
        "histogram": {"edges": [low + width * i for i in range(len(bins) + 1)], "counts": bins.astype(int).tolist()},
        "exact": True,
    }
