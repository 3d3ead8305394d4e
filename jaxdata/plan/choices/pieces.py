"""`too_long: split` and `truncate`: how a record that exceeds a row is cut into pieces.

A piece is a range from `start` to `end`, and neighbouring pieces meet exactly. Audio is cut into stretches of frames,
each of which is laid out as an example. A text is laid out whole, and its positions are cut.
"""

import bisect
from typing import NamedTuple

import numpy as np

from jaxdata.errors import ConfigError
from jaxdata.layouts.engine.bound import BoundLayout
from jaxdata.plan.choices.crop import Crops
from jaxdata.plan.examples import BareExamples
from jaxdata.plan.sizes import Sizes
from jaxdata.store.format.records import ranges


class TextPieces:
    """Cuts laid-out text. Unshifted labels need the token before them, so those pieces overlap by one."""

    def __init__(self, layout: BoundLayout, length: int) -> None:
        self._layout, self._overlap = layout, int(not layout.layout.shifted)
        self.size = length - self._overlap
        """The most that one piece holds."""

    def totals(self, sizes: np.ndarray) -> np.ndarray:
        """Where the last piece of each record ends. The layout's choices count as their longest options."""
        return self._layout.length(sizes) - self._overlap

    def first_lengths(self, sizes: np.ndarray) -> np.ndarray:
        """The lengths of each record's first piece, which is its longest."""
        return np.minimum(self._layout.lengths(sizes), self.size + self._overlap)

    def positions(
        self, bare: BareExamples, sizes: np.ndarray, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each piece's first position in its laid-out text, and its length."""
        assert bare.start is not None and bare.end is not None
        start, end = bare.start, bare.end
        if noise is not None:
            # Where a choice makes the text shorter, its first piece gives way, so that no piece is left empty.
            shortfall = self._layout.length(sizes) - self._layout.lengths(sizes, noise)[:, 0]
            start, end = np.maximum(start - shortfall, 0), end - shortfall
        return start, end - start + self._overlap


class AudioPieces:
    """Cuts all the fields that run in time at the same moments."""

    def __init__(self, sizes: Sizes, crops: Crops, capacity: np.ndarray) -> None:
        layout = self._layout = sizes.layout
        self._sizes, self._timed = sizes, crops.timed

        def is_too_long(frames: int) -> bool:
            return bool((layout.lengths(self._piece_sizes(frames)) > capacity).any())

        self.size = bisect.bisect_left(range(1, 1 << 32), True, key=is_too_long)
        """The most frames that fit a row."""
        if not self.size:
            raise ConfigError(f"A row of {capacity[0]} positions has no room for audio of {layout.snapshot}.")

    def totals(self, sizes: np.ndarray) -> np.ndarray:
        """Where the last piece of each record ends."""
        return np.maximum(self._timed.frames(dict(enumerate(sizes.T))), 1)

    def first_lengths(self, sizes: np.ndarray) -> np.ndarray:
        """The lengths of each record's first piece, which is its longest."""
        sizes, slots = sizes.copy(), list(self._timed.per_frame)
        sizes[:, slots] = np.minimum(sizes[:, slots], self._piece_sizes(self.size)[:, slots])
        return self._layout.lengths(sizes)

    def _piece_sizes(self, frames: int) -> np.ndarray:
        """The greatest sizes of a piece of so many frames, with one unit of all that is not audio."""
        sizes = np.ones((1, len(self._layout.slots)), np.int64)
        for slot in self._timed.per_frame:
            sizes[0, slot] = self._timed.most_units(slot, frames)
        return self._sizes.at_slowest(sizes)


Pieces = TextPieces | AudioPieces


def pieces_of(sizes: Sizes, crops: Crops, capacity: np.ndarray) -> Pieces | None:
    """How this layout's examples are cut to fit a row. None if they cannot be."""
    layout = sizes.layout
    if crops.can_cut:
        # Only the audio may decide the length, so that a piece's size holds for any data.
        probes = np.array([[1], [2]]).repeat(len(layout.slots), axis=1)
        probes[:, crops.slots] = 1
        if len(set(layout.length(probes))) == 1:
            return AudioPieces(sizes, crops, capacity)
    if layout.is_text:
        pieces = TextPieces(layout, int(capacity[0]))
        return pieces if pieces.size > 0 else None
    return None


class NumberedPieces(NamedTuple):
    """Numbers the pieces of some records, in stored order."""

    records: np.ndarray
    totals: np.ndarray
    size: int
    firsts: np.ndarray
    """The number of each record's first piece, and then the number of all pieces."""

    @classmethod
    def of(cls, records: np.ndarray, totals: np.ndarray, size: int) -> "NumberedPieces":
        return cls(records, totals, size, np.append(0, np.cumsum(_piece_counts(totals, size))))

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def pick(self, places: np.ndarray) -> BareExamples:
        owners = np.searchsorted(self.firsts, places, side="right") - 1
        start = (places - self.firsts[owners]) * self.size
        return BareExamples(
            self.records[owners].astype(np.int64), start, np.minimum(start + self.size, self.totals[owners])
        )


def recut(bare: BareExamples, size: int | None) -> tuple[BareExamples, np.ndarray]:
    """Joins the pieces that meet, and cuts them to this size. For each new piece, it also names one of the old ones.

    The new pieces keep the order of those old ones.
    """
    assert bare.start is not None and bare.end is not None
    order = np.lexsort((bare.start, bare.record))
    records, starts, ends = bare.record[order], bare.start[order], bare.end[order]
    begins = np.ones(len(order), bool)
    begins[1:] = (records[1:] != records[:-1]) | (starts[1:] != ends[:-1])
    firsts, lasts = np.flatnonzero(begins), np.flatnonzero(np.roll(begins, -1))
    size = size or int(ends.max(initial=1))
    counts = _piece_counts(ends[lasts] - starts[firsts], size)
    joined, numbers = np.repeat(np.arange(len(firsts)), counts), ranges(np.zeros_like(counts), counts)
    new_starts = starts[firsts][joined] + numbers * size
    new = BareExamples(records[firsts][joined], new_starts, np.minimum(new_starts + size, ends[lasts][joined]))
    # The new pieces of one stretch are spread over the places of its old ones.
    parents = order[firsts[joined] + numbers * (lasts + 1 - firsts)[joined] // counts[joined]]
    in_order = np.argsort(parents, kind="stable")
    return new.take(in_order), parents[in_order]


def _piece_counts(totals: np.ndarray, size: int) -> np.ndarray:
    return np.maximum(-(-totals.astype(np.int64) // size), 1)
