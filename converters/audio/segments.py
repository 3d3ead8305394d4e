"""Reads a clip's samples: it opens the clip's source, and picks its stretch and its channels."""

import contextlib
import math
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, cast

import numpy as np

from converters.audio import short_flac
from converters.audio.clip import Channel, Clip
from converters.audio.ffmpeg import FileRecording
from converters.audio.levels import Levels, Meter
from converters.audio.recording import ArrayRecording, Recording, StoredRecording
from converters.audio.wav import WavRecording, wav_header
from converters.reading import files
from converters.reading.rows import BadRow
from jaxdata.audio import packets, stored
from jaxdata.audio.resampling import resample
from jaxdata.configuration import is_url
from jaxdata.urls import without_secrets

MAX_PEAK = 8.0
"""Float audio may overshoot -1..1 somewhat. Beyond this it is at another scale, such as that of int16."""
END_TOLERANCE = 0.05
"""Seconds by which a segment may end after its recording, since manifests round their times."""


def open_recording(source: Any, max_clip_bytes: int) -> Recording:
    """Opens a `Clip.source`. The size limit is for embedded files."""
    if isinstance(source, str):
        return _open_file(_open_path(source))
    if isinstance(source, Mapping) and source.get("array") is not None:
        return ArrayRecording(source)
    data = source.get("bytes") if isinstance(source, Mapping) else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise BadRow("audio_not_embedded", f"expected the bytes of an audio file, found {source!r:.80}")
    if data[: len(stored.SIGNATURE)] == stored.SIGNATURE:
        return StoredRecording(memoryview(data))
    if len(data) > max_clip_bytes:
        raise BadRow("audio_too_large", f"{len(data):,} bytes, and max_clip_bytes is {max_clip_bytes:,}")
    file = open(os.memfd_create("clip"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.flush()
    return _open_file(cast(BinaryIO, file))


def _open_path(path: str) -> BinaryIO:
    """A recording at a URL is fetched once, into a temporary file."""
    if not files.exists(path):
        raise BadRow("audio_missing", f"{without_secrets(path)} does not exist, or is not a regular file")
    if not is_url(path):
        return files.open_file(path)
    with contextlib.ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        with files.naming(path), files.open_file(path) as remote:
            shutil.copyfileobj(remote, copy, 4 << 20)
        copy.flush()
        on_failure.pop_all()
    return cast(BinaryIO, copy)


def _open_file(file: BinaryIO) -> Recording:
    with contextlib.ExitStack() as closing:
        closing.enter_context(file)
        if whole := short_flac.decoded(file.fileno()):
            return whole
        header = wav_header(file.fileno())
        recording = WavRecording(file, header) if header else FileRecording(file)
        closing.pop_all()
    return recording


def check_times(clip: Clip) -> None:
    for key, value in (("offset", clip.offset), ("duration", 0 if clip.duration is None else clip.duration)):
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1e9:
            raise BadRow("bad_segment", f"expected the {key} as seconds from 0, found {value!r:.40}")


class OpenClip:
    """A clip in its open recording. Its methods raise `BadRow` for a clip that cannot be had whole."""

    def __init__(self, recording: Recording, clip: Clip) -> None:
        self._recording, self.rate = recording, recording.rate
        self._start = round(clip.offset * self.rate)
        self._stop = None if clip.duration is None else self._start + round(clip.duration * self.rate)
        self._channels = _chosen(range(recording.channels), clip.channel)
        self.levels: Levels | None = None
        """The levels of the channels that were read last, once they have been read to the end."""

    def waveforms(self, channel: Channel, rate: int, min_seconds: float, max_seconds: float) -> list[np.ndarray]:
        """Mono float32 at `rate`, for each channel that a field keeps."""
        pieces = list(self._pieces(self._picks(channel), max_seconds))
        samples = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        if samples.shape[1] < min_seconds * self.rate:
            seconds = samples.shape[1] / self.rate
            raise BadRow("audio_too_short", f"{seconds:.3f} s, and the codec needs {min_seconds:g} s at least")
        # A view would keep its whole chunk in memory, and let a codec write into another segment.
        return [each.copy() if rate == self.rate else resample(each, self.rate, rate) for each in samples]

    def record(self, channel: Channel) -> bytes:
        """The stored form of the channels that a field keeps.

        A lossy file's packets hold all its channels, and a decoder needs those before a segment too. Other examples'
        voices would stay in them after a removal, so only a clip that is the whole file keeps its packets.
        """
        picks, setup = self._picks(channel), self._recording.setup
        if setup is None:
            record = stored.encode_samples(self._pieces(picks), self.rate, len(picks))
        elif samples := self._samples_if_whole(picks):
            record = stored.encode_packets(self._recording.packets(), setup._replace(picks=picks), self.rate, samples)
        else:
            record = stored.encode_samples(map(_to_16_bits, self._pieces(picks)), self.rate, len(picks))
        if record is None:
            raise BadRow("audio_too_large", f"it would take more than {stored.MAX_BYTES:,} bytes; cut it into segments")
        return record

    def _samples_if_whole(self, picks: packets.Picks) -> int:
        """The clip's length if it is all of its recording, in time and in channels. Otherwise 0."""
        if self._start or len({channel for pick in picks for channel in pick}) < self._recording.channels:
            return 0
        samples = sum(piece.shape[1] for piece in self._pieces(picks))
        after = samples + round(END_TOLERANCE * self.rate)
        return samples if self._stop is None or not list(self._recording.read(after, after + 1)) else 0

    def _picks(self, channel: Channel) -> packets.Picks:
        return [self._channels] if channel is None else [[each] for each in _chosen(self._channels, channel)]

    def _pieces(self, picks: packets.Picks, max_seconds: float = math.inf) -> Iterator[np.ndarray]:
        count, meter = 0, Meter(self.rate)
        for piece in self._recording.read(self._start, self._stop):
            count += piece.shape[1]
            if count > max_seconds * self.rate:
                raise BadRow("audio_too_long", f"it is longer than the {max_seconds:g} s that the codec takes")
            samples = packets.mix(piece, picks)
            _check_peak(meter.add(samples))
            yield samples
        missing = 0 if self._stop is None else self._stop - self._start - count
        if missing > END_TOLERANCE * self.rate or (not count and self._start and self._stop != self._start):
            end = "its end" if self._stop is None else f"{self._stop / self.rate:.3f} s"
            found = f"at {(self._start + count) / self.rate:.3f} s" if count else "before that"
            segment = f"the segment runs from {self._start / self.rate:.3f} s to {end}"
            raise BadRow("bad_segment", f"{segment}, but the recording ends {found}")
        if not count:
            raise BadRow("empty_audio", "the clip has no samples")
        self.levels = meter.levels()


def _chosen(available: range | list[int], channel: Channel) -> list[int]:
    if channel is None:
        return list(available)
    wanted = channel if isinstance(channel, tuple) else (channel,)
    if not wanted or any(each not in range(len(available)) for each in wanted):
        raise BadRow("no_such_channel", f"channel is {channel}, and the audio has {len(available)}, counted from 0")
    return [available[each] for each in wanted]


def _to_16_bits(samples: np.ndarray) -> np.ndarray:
    """Rounded so, lossy audio takes a quarter of the space of floats, with far less error than its codec has made."""
    return np.rint(samples * np.float32(1 << 15)) / np.float32(1 << 15)


def _check_peak(peak: float) -> None:
    if not math.isfinite(peak):
        raise BadRow("non_finite_audio", "the clip holds NaN or infinity")
    if peak > MAX_PEAK:
        remedy = "if they are integers cast to floats, divide them by their full scale, such as 32768"
        raise BadRow("audio_out_of_range", f"expected samples within -1..1, found a peak of {peak:g}; {remedy}")
