"""Decoding an audio file with FFmpeg, through PyAV.

FFmpeg's `amovie` filter demuxes and decodes many seconds in one call without the GIL, so threads decode side by
side. A loop over packets takes the GIL six times for each, and gains nothing from a second core.
"""

import contextlib
import copy
import gc
import io
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from converters.audio import containers
from converters.audio.recording import CHUNK_SAMPLES, Chunks, Recording
from converters.reading.rows import BadRow
from jaxdata.audio import stored
from jaxdata.audio.packets import CODECS, Packet, Setup
from jaxdata.errors import require

_URL = "subfile:fd:"
"""The bytes between the options `start` and `end` of the descriptor in the option `fd`."""
_DEMUXERS = (
    "wav,w64,aiff,au,caf,nistsphere,voc,ircam,flac,wv,ape,tta,tak,shn,mp3,aac,loas,ac3,eac3,dts,amr,mpc,mpc8,"
    "ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,nut,rm"
)
"""Formats that hold their audio themselves. Playlists, which name other files and URLs, are not among them."""
_SEEKABLE = ("wav", "w64", "aiff", "au", "caf", "nistsphere", "flac")
_STATES_LENGTH = ("aiff", "au", "caf", "nistsphere", "flac", "wv", "ape", "tta", "ogg")
_SKIPS_DAMAGE = ("ogg", containers.MATROSKA)
"""These drop a damaged stretch without an error, which shows only as a jump in time."""
_DESCRIPTORS = "/proc/self/fd"
"""On Linux, a descriptor that is opened again from here has a position of its own."""
_TIME_TOLERANCE = 0.1
"""Seconds by which the times in a lossy container may differ from its decoded samples."""
_SHORTEST_LOSS_IN_VIDEO = 0.5
"""Seconds by which a file's packets may end before it does, since a last picture need not state how long it lasts."""
_EDIT_ROUNDING = 1 / 600
"""Seconds. An MP4 counts its edits in thousandths, or from QuickTime in six hundredths."""
_MAX_PADDING = 4096
"""Samples that an encoder may add to fill its last frames."""
_UNKNOWN_SAMPLES = 1 << 28
"""A file that was written to a pipe may state this many or more, for want of its real length."""


class FileRecording(Recording):
    """Takes over an open file. FFmpeg gets only its descriptor, and may open nothing else.

    A lossy file is always decoded from its start: seeking in one is inexact, and changes the decoder's state.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._av, self._file = require("av", "audio"), file
        self._shown = range(os.fstat(file.fileno()).st_size)
        """The bytes that FFmpeg is shown."""
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        with (
            self._rejecting(),
            self._av.open(_URL, container_options=self._options, metadata_errors="ignore") as opened,
        ):
            self._describe(opened)

    @property
    def _options(self) -> dict[str, str]:
        return {
            "fd": str(self._file.fileno()),
            "start": str(self._shown.start),
            "end": str(self._shown.stop),
            "protocol_whitelist": "subfile,fd",
            "format_whitelist": _DEMUXERS,
            "max_probe_packets": "1",  # more makes opening a WAV file take ten times as long as decoding it
        }

    def branch(self) -> "FileRecording":
        twin = copy.copy(self)
        Recording.__init__(twin, self.rate, self.channels)
        twin._file = open(f"{_DESCRIPTORS}/{self._file.fileno()}", "rb")  # noqa: SIM115
        return twin

    def _describe(self, opened: Any) -> None:
        stream = opened.streams.best("audio")
        if stream is None or stream.codec_context is None:
            raise BadRow("bad_audio", "the file holds no audio that FFmpeg can decode")
        decoder, self._format = stream.codec_context, opened.format.name
        super().__init__(decoder.sample_rate, decoder.channels)
        containers.check_whole(self._format, self._file.fileno())
        if self._format == "mp3":
            self._shown = containers.mp3_frames(self._file.fileno())
        self.seeks = self._format in _SEEKABLE and decoder.name.startswith(("pcm_", "flac"))
        self.can_branch = self.seeks and os.path.isdir(_DESCRIPTORS)
        self._stream_index = stream.index
        self._start_seconds = float((stream.start_time or 0) * stream.time_base)
        self._stated_samples = self._least_samples(opened, stream)
        self._padding_start = self._end_in_mp4(opened, stream) if self._format == containers.MP4 else None
        is_vorbis = (self._format, decoder.name) == ("ogg", "vorbis")
        self._is_short_vorbis = is_vorbis and containers.has_one_audio_page(self._file.fileno())
        extradata = decoder.extradata or b""
        if decoder.name in CODECS and len(extradata) <= stored.MAX_SETUP_BYTES:
            self.setup = Setup(decoder.name, extradata, decoder.layout.name, picks=())

    def _least_samples(self, opened: Any, stream: Any) -> int:
        """How many samples the file holds at least, by its own word. 0 if it does not say."""
        if self._format == "mp3":
            return containers.mp3_samples(self._file.fileno())
        if self._format == containers.MATROSKA:
            return self._samples_in_matroska(opened, stream)
        if self._format not in _STATES_LENGTH or not stream.duration:
            return 0
        stated = round(stream.duration * stream.time_base * self.rate)
        return 0 if self._format == "aiff" and stated >= _UNKNOWN_SAMPLES else stated

    def _samples_in_matroska(self, opened: Any, stream: Any) -> int:
        """The file states one duration for all its streams, and a browser's recording states none."""
        stated = (opened.duration or 0) / self._av.time_base
        if not stated or len(opened.streams) > 1:
            ends = _ends_in_seconds(opened.demux())
            if max(ends.values(), default=0) + _SHORTEST_LOSS_IN_VIDEO < stated:
                raise BadRow("bad_audio", f"the file is cut or damaged: it ends before the {stated:.1f} s it declares")
            stated = ends.get(stream.index, 0)
        return round((stated - self._start_seconds) * self.rate)

    def _end_in_mp4(self, opened: Any, stream: Any) -> int | None:
        """The sample where the audio ends. The last packet's duration is exact, and the edit list's is rounded."""
        if not stream.duration:
            return None
        opened.seek((stream.start_time or 0) + stream.duration, stream=stream)
        by_packets = _ends_in_seconds(opened.demux(stream)).get(stream.index, math.inf) - self._start_seconds
        by_edits = float(stream.duration * stream.time_base)
        return round((by_edits if by_edits + _EDIT_ROUNDING < by_packets else by_packets) * self.rate)

    def chunks(self, start: int) -> Chunks:
        """Each chunk is held back until the next one, or the end, shows that nothing is missing from it."""
        if self.seeks and 0 < self._stated_samples <= start:
            start = self._stated_samples - 1  # FFmpeg refuses to seek past the end
        seconds = max(0, start // self.rate - 1) if self.seeks else 0
        position, previous = 0, None
        with self._rejecting():
            for frame in self._short_vorbis_frames() if self._is_short_vorbis else self._filter_frames(seconds):
                self._check_frame(frame, previous)
                if previous is not None:
                    yield from self._unpadded(position, previous, frame.samples)
                    position += previous.samples
                elif seconds:
                    position = round((frame.time - self._start_seconds) * self.rate)
                    if position > start:
                        raise BadRow("bad_audio", f"cannot seek to {start / self.rate:.2f} s")
                previous = frame
        end = position + (previous.samples if previous else 0)
        if previous or not seconds:
            self._check_length(end)
        if previous:
            yield from self._unpadded(position, previous, 0)

    def _unpadded(self, position: int, frame: Any, following: int) -> Chunks:
        """The frame as a chunk. More than an encoder's padding is never dropped, whatever the file states."""
        samples, end = _to_floats(frame), self._padding_start
        if end is not None and position + frame.samples + following - end <= _MAX_PADDING:
            samples = samples[:, : max(0, end - position)]
        if samples.size:
            yield position, samples

    def packets(self) -> Iterator[Packet]:
        """Gives each packet with the sample at which it ends. Only decoding tells how many samples a packet holds."""
        end = 0
        with self._rejecting():
            for packet, frames in self._untrimmed():
                end += sum(frame.samples for frame in frames)
                yield Packet(packet, end)

    def close(self) -> None:
        super().close()
        self._file.close()

    def _filter_frames(self, seconds: int) -> Iterator[Any]:
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        graph = self._av.filter.Graph()
        graph.threads = 1
        try:
            source = graph.add(
                "amovie",
                filename=_URL,
                format_opts=":".join(f"{key}={value}" for key, value in self._options.items()),
                stream_index=str(self._stream_index),
                seek_point=str(seconds),
                dec_threads="1",
            )
            sink = graph.add("abuffersink")
            source.link_to(sink)
            graph.configure()
            graph.set_audio_frame_size(CHUNK_SAMPLES)
            with contextlib.suppress(self._av.EOFError):
                while True:
                    yield sink.pull()
        finally:
            _break_cycles(graph)

    def _short_vorbis_frames(self) -> Iterator[Any]:
        """FFmpeg trims the wrong amount from a Vorbis stream that fits one page, so this trims it as stated."""
        queue = self._av.AudioFifo()
        for _packet, frames in self._untrimmed():
            for frame in frames:
                frame.pts = None
                queue.write(frame)
        if queue.samples:
            yield queue.read(self._stated_samples, partial=True)

    def _untrimmed(self) -> Iterator[tuple[bytes, list[Any]]]:
        """Each packet with its frames. The encoder's delay is dropped, but its padding at the end is kept."""
        demuxer = self._format.partition(",")[0]
        file = _OwnPosition(self._file.fileno(), self._shown)
        with self._av.open(file, format=demuxer, metadata_errors="ignore") as opened:
            for packet in opened.demux(opened.streams[self._stream_index]):
                if packet.has_sidedata("skip_samples"):
                    skips = packet.get_sidedata("skip_samples")
                    skips.update(bytes(skips)[:4].ljust(skips.buffer_size, b"\0"))  # the first number is the delay
                    packet.set_sidedata(skips)
                if packet.size:
                    yield bytes(packet), packet.decode()

    def _check_frame(self, frame: Any, previous: Any) -> None:
        if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
            raise BadRow("bad_audio", "the sample rate or the number of channels changes within the file")
        if previous is not None and self._format in _SKIPS_DAMAGE:
            missing = frame.time - previous.time - previous.samples / self.rate
            if missing > _TIME_TOLERANCE:
                raise BadRow("bad_audio", f"the file is damaged: {missing:.1f} s are missing before {frame.time:.0f} s")

    def _check_length(self, samples: int) -> None:
        tolerance = _TIME_TOLERANCE * self.rate if self._format in (*_SKIPS_DAMAGE, "mp3") else 0
        if samples + tolerance < self._stated_samples:
            lengths = f"{self._stated_samples / self.rate:.3f} s and holds {samples / self.rate:.3f} s"
            raise BadRow("bad_audio", f"the file is cut or damaged: it declares {lengths}")

    @contextlib.contextmanager
    def _rejecting(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise BadRow("bad_audio", f"FFmpeg cannot decode the file: {error.strerror}") from None


class _OwnPosition(io.RawIOBase):
    """Reads some bytes of a descriptor that another reader is using too."""

    def __init__(self, descriptor: int, shown: range) -> None:
        self._descriptor, self._start, self._size, self._position = descriptor, shown.start, len(shown), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        count = max(0, min(size, self._size - self._position))
        data = os.pread(self._descriptor, count, self._start + self._position)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


def _ends_in_seconds(packets: Iterable[Any]) -> dict[int, float]:
    """Where the last packet of each stream ends, by the stream's index."""
    last = {packet.stream_index: packet for packet in packets if packet.size and packet.pts is not None}
    return {index: float((each.pts + (each.duration or 0)) * each.time_base) for index, each in last.items()}


def _break_cycles(graph: Any) -> None:
    """PyAV's graph has no `close`, and it and its filters refer to each other. Until the garbage collector came
    round, each would hold a descriptor and a decoder."""
    for referent in gc.get_referents(graph):
        if isinstance(referent, dict):
            referent.clear()


def _to_floats(frame: Any) -> np.ndarray:
    """`[channels, samples]`, with integers scaled to -1..1 as libsndfile scales them."""
    if frame.format.name == "fltp" and frame.layout.nb_channels == 1:  # most speech in a lossy form, without a copy
        return np.frombuffer(frame.planes[0], np.float32, frame.samples)[None]
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        return np.ascontiguousarray(values, np.float32)
    full_scale = 1 << (8 * values.itemsize - 1)
    samples = np.multiply(values, np.float32(1 / full_scale), dtype=np.float32, order="C")
    return samples - 1 if values.dtype.kind == "u" else samples
