"""Statistics of index columns, in memory that does not grow with the dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdata.store.format.moments import Moments
from jaxdata.store.format.records import offsets
from jaxdata.store.reading.snapshot import Snapshot

_MAX_DISTINCT = 1 << 21
_BINS = 40


class SplitColumns:
    """The index columns of one split's examples, or of all. Records that are only references never count."""

    def __init__(self, snapshot: Snapshot, split: str | None) -> None:
        self._snapshot, self._split = snapshot, split
        self._first_examples = offsets(snapshot.page_counts(split))
        self.count = self._first_examples.item(-1)

    def records_at(self, places: np.ndarray) -> np.ndarray:
        """The records of the examples with these numbers. Only their own pages are read."""
        pages, owners = np.unique(np.searchsorted(self._first_examples, places, "right") - 1, return_inverse=True)
        shifts = offsets(np.diff(self._first_examples)[pages])[:-1] - self._first_examples[pages]
        return self._snapshot.records_in(pages, self._split)[places + shifts[owners]]

    def counts(self, name: str, size: int) -> np.ndarray:
        """How often a category has each of its values."""
        return sum((np.bincount(piece, minlength=size) for piece in self._pieces(name, "value")), np.zeros(size, int))

    def present(self, name: str) -> int:
        return sum(map(len, self._pieces(name, "present"))) if self._snapshot.fields[name].has_presence else self.count

    def distribution(self, name: str, column: str) -> dict[str, Any] | None:
        """Of the values that are not null; None if there are none. `std` is the population's.

        The quartiles and the histogram are `exact`, except for millions of floats or of widely spread integers.
        """
        return self._distribution(self._pieces(name, column), *self._snapshot.bounds(name, column))

    def distribution_of_sum(self, names: list[str], column: str) -> dict[str, Any] | None:
        """Of several fields' lengths, added up in each example."""
        if len(names) == 1:
            return self.distribution(names[0], column)
        high = sum(self._snapshot.bounds(name, column)[1] for name in names)
        return self._distribution(self._sums(names, column), 0, high)

    def total(self, names: list[str], column: str) -> int:
        return sum(int(piece.sum()) for piece in self._sums(names, column))

    def _distribution(self, pieces: Iterator[np.ndarray], low: Any, high: Any) -> dict[str, Any] | None:
        if isinstance(low, int) and high - low < _MAX_DISTINCT:
            counts = np.zeros(high - low + 1, np.int64)
            for piece in pieces:
                counts += np.bincount(piece - low, minlength=len(counts))
            found = np.flatnonzero(counts)
            return _described(found + low, counts[found]) if len(found) else None
        return _sampled(pieces, min(_MAX_DISTINCT / self.count, 1))

    def _sums(self, names: list[str], column: str) -> Iterator[np.ndarray]:
        for records in self._snapshot.scan(self._split):
            yield np.sum([self._snapshot.column(name, column)[records].astype(np.int64) for name in names], axis=0)

    def _pieces(self, name: str, column: str) -> Iterator[np.ndarray]:
        field, values = self._snapshot.fields[name], self._snapshot.column(name, column)
        for records in self._snapshot.scan(self._split):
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
    """Of distinct ascending values and how often each occurs. Quartiles interpolate as numpy's do."""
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
