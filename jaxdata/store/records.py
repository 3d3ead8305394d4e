"""The bytes of a record, and the one batched read that both back ends offer.

A record is its fields' values in the manifest's order, little-endian, each padded to four bytes.
The index holds their lengths.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

Size = TypeVar("Size", int, np.ndarray)


def padded(size: Size) -> Size:
    return (size + 3) & ~3


class Fetched(NamedTuple):
    """Byte ranges, in the order asked for: range i begins at `starts[i]` of the joined `pieces`."""

    pieces: list[Any]
    starts: np.ndarray
    size: int
    """Of the joined pieces: the bytes that were read."""


class Records(Protocol):
    def read(self, examples: np.ndarray, first: np.ndarray, end: np.ndarray) -> Fetched:
        """Bytes `first` to `end` of each example's record, verified. Thread-safe. Arrays are int64."""

    def read_one(self, example: int) -> Any:
        """One whole record, as a buffer."""


def join(pieces: list[Any]) -> np.ndarray:
    """One read-only uint8 array."""
    return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), np.uint8)


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts[i]` integers from `first[i]`, end to end."""
    return np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def cover(first: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The units in some ranges, sorted and each once, and where among them each range begins."""
    units = np.sort(first if (counts == 1).all() else ranges(first, counts))
    fresh = np.ones(len(units), bool)
    fresh[1:] = units[1:] != units[:-1]
    units = units[fresh]
    return units, np.searchsorted(units, first)


def by_part(units: np.ndarray, part_starts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Splits sorted units among parts, numbering them from each part's start."""
    parts = np.searchsorted(part_starts, units, side="right") - 1
    local = units - part_starts[parts]
    edges = [0, *(np.flatnonzero(parts[1:] != parts[:-1]) + 1).tolist(), len(units)]
    for begin, end in zip(edges, edges[1:] if len(units) else (), strict=False):
        yield int(parts[begin]), local[begin:end]
