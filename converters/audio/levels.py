"""Measures how loud a clip is while it is decoded, so that an audit finds silence and clipping behind codes too."""

import math
from typing import NamedTuple

import numpy as np
import xxhash

SILENT_RMS = 10 ** (-60 / 20)
"""A clip below -60 dBFS is silent. Quiet speech is some 20 dB above that."""
CLIPPED_SHARE = 0.001
FULL_SCALE = 32767 / 32768


class Levels(NamedTuple):
    """What an audit knows of one clip. It is measured at the recording's own rate, and full scale is 1."""

    seconds: float
    peak: float
    rms: float
    clipped: float
    """The share of samples that are at full scale, or in a flat top at the clip's peak."""
    digest: int
    """A hash of the decoded samples. It is the same for a WAV file and its FLAC copy."""

    @property
    def is_silent(self) -> bool:
        return self.rms < SILENT_RMS

    @property
    def is_clipped(self) -> bool:
        return self.clipped > CLIPPED_SHARE and not self.is_silent


def measure(samples: np.ndarray, rate: int) -> Levels:
    """The levels of a float32 waveform, `[samples]` or `[samples, channels]`.

    >>> measure(np.zeros(8000, np.float32), 16000).is_silent
    True
    """
    meter = Meter(rate)
    meter.add(np.atleast_2d(samples.T))
    return meter.levels()


class Meter:
    """Measures a clip that comes piece by piece."""

    def __init__(self, rate: int) -> None:
        self._rate, self._hash = rate, xxhash.xxh3_64()
        self._samples = self._values = self._at_full_scale = self._in_flat_tops = 0
        self._peak = self._energy = 0.0

    def add(self, piece: np.ndarray) -> float:
        """Takes float32 `[channels, samples]`, and returns the piece's peak, which is NaN if a sample is."""
        peak = float(np.maximum(-piece.min(initial=0), piece.max(initial=0)))
        self._samples, self._values = self._samples + piece.shape[1], self._values + piece.size
        self._hash.update(np.ascontiguousarray(piece.T).data)
        if not math.isfinite(peak):
            return peak
        self._energy += float(np.einsum("ij,ij", piece, piece))
        if peak > self._peak:
            self._peak, self._in_flat_tops = peak, 0
        if peak >= FULL_SCALE:
            self._at_full_scale += int(np.count_nonzero(np.abs(piece) >= FULL_SCALE))
        elif peak == self._peak:
            self._in_flat_tops += sum(_flat_tops(channel, peak) for channel in piece)
        return peak

    def levels(self) -> Levels:
        values = max(self._values, 1)
        rms, clipped = math.sqrt(self._energy / values), (self._at_full_scale + self._in_flat_tops) / values
        return Levels(self._samples / self._rate, self._peak, rms, float(clipped), self._hash.intdigest())


def _flat_tops(samples: np.ndarray, peak: float) -> int:
    """Counts the samples at the peak whose two neighbours are too, as in clipped audio that was made quieter."""
    places = np.flatnonzero((samples == peak) | (samples == -peak))
    return int(np.count_nonzero(places[2:] - places[:-2] == 2))
