"""Encodes batches of clips. Threads decode them, and the calling thread runs the codecs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.audio.clip import as_clip
from converters.audio.decoding import Decoder
from converters.audio.encoders import Encoded, Encoder
from converters.audio.levels import Levels
from converters.audio.segments import OpenClip
from converters.reading.rows import BadRow


class Encoding:
    """One column of one batch, on its way through its encoders. `wanted` has a mask of the rows that need each."""

    def __init__(
        self,
        decoder: Decoder,
        column: str,
        cells: Sequence[Any],
        wanted: Mapping[Encoder, np.ndarray],
        max_clip_bytes: int,
    ) -> None:
        self.wanted, self._waiting = wanted, decoder.waiting
        self.results: dict[tuple[Encoder, int], Encoded | BadRow] = {}
        """What each encoder has made of each row, or why the row is rejected."""
        self.levels: dict[tuple[Encoder, int], Levels | None] = {}
        for encoder in wanted:
            encoder.load()  # here, and not by each decoding thread
        rows = np.flatnonzero(np.any(list(wanted.values()), axis=0)).tolist()
        clips = {row: as_clip(cells[row]) for row in rows if cells[row] is not None}
        self.recordings = decoder.start(self, column, clips, functools.partial(_prepare, list(wanted)), max_clip_bytes)

    def finish(self, kept: np.ndarray) -> None:
        """Completes the results of the rows that are still kept. Later batches may get some of theirs meanwhile."""
        self.wanted = {encoder: rows & kept for encoder, rows in self.wanted.items()}
        while self._waiting.expects(self):
            _encode(self._waiting.take(self))


def _encode(group: Mapping[Encoding, Mapping[int, Any]]) -> None:
    for encoder in dict.fromkeys(encoder for encoding in group for encoder in encoding.wanted):
        sound = []
        for encoding, clips in group.items():
            for row, clip in clips.items():
                if encoder not in encoding.wanted or not encoding.wanted[encoder][row]:
                    continue
                if isinstance(clip, BadRow):
                    encoding.results[encoder, row] = clip
                else:
                    encoding.levels[encoder, row] = clip[encoder].levels
                    sound.append((encoding, row))
        if sound:
            results = encoder.encode([group[encoding][row][encoder].arrays for encoding, row in sound])
            for (encoding, row), result in zip(sound, results, strict=True):
                encoding.results[encoder, row] = result


class _Prepared(NamedTuple):
    """One clip, as one encoder takes it."""

    arrays: list[np.ndarray]
    levels: Levels | None


def _prepare(encoders: Sequence[Encoder], segment: OpenClip) -> tuple[dict[Encoder, _Prepared], int]:
    prepared = {encoder: _Prepared(encoder.prepare(segment), segment.levels) for encoder in encoders}
    return prepared, sum(array.nbytes for each in prepared.values() for array in each.arrays)
