"""An open recording, from which segments are read by sample number."""

import collections
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from converters.audio.clip import SAMPLE_RATES
from converters.reading.rows import BadRow
from jaxdata.audio import stored
from jaxdata.audio.packets import Packet, Setup
from jaxdata.errors import DataError

MAX_CHANNELS = 64
CHUNK_SAMPLES = 1 << 19
_HELD_VALUES = 1 << 23
"""The latest decoded samples are kept for segments that overlap: 32 MiB, or three minutes at 48 kHz."""

Chunks = Generator[tuple[int, np.ndarray], None, None]
"""Consecutive float32 `[channels, samples]`, each with the number of its first sample."""


class Recording:
    """Reads forwards, so segments in the order of their starts cost one pass. A subclass writes `chunks`."""

    seeks = True
    """Whether `chunks` can begin anywhere. If not, it always begins at 0."""
    can_branch = False
    """Whether it has `branch`."""
    setup: Setup | None = None
    """What a decoder needs for the recording's `packets`. Only a lossy file whose packets can be stored has it."""

    def __init__(self, rate: int, channels: int) -> None:
        if rate not in SAMPLE_RATES or not 0 < channels <= MAX_CHANNELS:
            limits = f"{SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]} Hz and 1 to {MAX_CHANNELS} channels"
            raise BadRow("bad_audio", f"expected {limits}, found {rate} Hz and {channels} channels")
        self.rate, self.channels = rate, channels
        self._chunks: Chunks | None = None
        self._held: collections.deque[tuple[int, np.ndarray]] = collections.deque()
        self._position = 0
        self._failure: BadRow | None = None

    def chunks(self, start: int) -> Chunks:
        """The samples from `start` or somewhat before it, to the end."""
        raise NotImplementedError

    def branch(self) -> "Recording":
        """The same recording with a position of its own, for another thread."""
        raise NotImplementedError

    def packets(self) -> Iterator[Packet]:
        """All the packets of the file, in order."""
        raise NotImplementedError

    def read(self, start: int, stop: int | None) -> Iterator[np.ndarray]:
        """The samples from `start` to `stop`, or to the end if that comes first, as `[channels, samples]` pieces."""
        is_behind = start < (self._held[0][0] if self._held else self._position)
        is_far_ahead = self.seeks and start > self._position + CHUNK_SAMPLES
        if self._chunks is None or is_behind or is_far_ahead:
            self._restart(start)
        while self._held and self._held[0][0] + self._held[0][1].shape[1] <= start:
            self._held.popleft()
        for first, chunk in self._from_held(stop):
            piece = chunk[:, max(0, start - first) : None if stop is None else max(0, stop - first)]
            if piece.size:
                yield piece

    def close(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._chunks is not None:
            self._chunks.close()
        self._chunks, self._failure, self._position = None, None, 0
        self._held.clear()

    def _restart(self, start: int) -> None:
        self._stop()
        self._chunks = self.chunks(start)

    def _from_held(self, stop: int | None) -> Iterator[tuple[int, np.ndarray]]:
        yield from list(self._held)
        while (stop is None or self._position < stop) and (chunk := self._advance()):
            yield chunk

    def _advance(self) -> tuple[int, np.ndarray] | None:
        """A fault is remembered, so that each later segment does not decode up to it again."""
        assert self._chunks is not None
        if self._failure:
            raise BadRow(self._failure.reason, self._failure.detail)
        try:
            chunk = next(self._chunks, None)
        except BadRow as failure:
            self._failure = failure
            raise
        if chunk:
            self._held.append(chunk)
            self._position = chunk[0] + chunk[1].shape[1]
            while len(self._held) > 2 and (self._position - self._held[0][0]) * self.channels > _HELD_VALUES:
                self._held.popleft()
        return chunk


class ArrayRecording(Recording):
    """`{array, sampling_rate}` with `[samples]` or `[channels, samples]`, as Hugging Face datasets give them."""

    def __init__(self, cell: Mapping[str, Any]) -> None:
        try:
            samples, rate = np.atleast_2d(np.asarray(cell["array"])), cell.get("sampling_rate")
        except ValueError:
            raise BadRow("bad_audio", "the channels of `array` differ in length") from None
        is_whole = isinstance(rate, int | np.integer) or (isinstance(rate, float) and rate.is_integer())
        if samples.ndim != 2 or samples.dtype.kind != "f" or rate is None or not is_whole:
            found = f"{samples.dtype}{list(samples.shape)} at {rate!r:.20}"
            raise BadRow("bad_audio", f"expected float samples in `array` and a whole `sampling_rate`, found {found}")
        super().__init__(int(rate), len(samples))
        self._samples = samples.astype(np.float32, copy=False)

    def chunks(self, start: int) -> Chunks:
        yield 0, self._samples


class StoredRecording(Recording):
    """The record of a dataset's audio field, when that dataset is the source."""

    def __init__(self, record: bytes | memoryview) -> None:
        try:
            header = stored.Header.parse(np.frombuffer(record, np.uint8))
        except DataError as error:
            raise BadRow("bad_audio", str(error)) from None
        super().__init__(header.rate, header.channels)
        self._record, self._samples = record, header.samples

    def chunks(self, start: int) -> Chunks:
        size = _HELD_VALUES // self.channels
        for first in range(start, self._samples, size):
            try:
                samples = stored.decode(self._record, start=first, stop=min(first + size, self._samples))
            except DataError as error:
                raise BadRow("bad_audio", str(error)) from None
            yield first, np.atleast_2d(samples.T)
