"""Reads WAV files of 16-bit or float samples by position, which is faster than through FFmpeg.

Other kinds of samples, and files that are cut or state no length, are left to FFmpeg.
"""

import itertools
import os
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from converters.audio.containers import STREAMED_SIZE, wav_chunks
from converters.audio.recording import CHUNK_SAMPLES, Chunks, Recording
from converters.reading.rows import BadRow

_DTYPES = {(1, 16): "<i2", (3, 32): "<f4"}
"""The type of the samples, by the tag of the file's format and the bits of a sample."""
_MAX_HEADER_CHUNKS = 64


class WavHeader(NamedTuple):
    rate: int
    channels: int
    dtype: np.dtype
    data: range
    """The bytes of the samples."""


def wav_header(descriptor: int) -> WavHeader | None:
    """The header of a file that `WavRecording` can read, and None for any other file."""
    head = os.pread(descriptor, 36, 0)
    if len(head) < 36 or not head.startswith(b"RIFF") or head[8:16] != b"WAVEfmt ":
        return None
    tag, channels, rate, _, frame_bytes, bits = struct.unpack("<HHIIHH", head[20:])
    if (tag, bits) not in _DTYPES or not channels or frame_bytes != channels * bits // 8:
        return None
    for name, body in itertools.islice(wav_chunks(descriptor), _MAX_HEADER_CHUNKS):
        if name == b"data":
            is_whole = 0 < len(body) < STREAMED_SIZE and len(body) % frame_bytes == 0
            is_whole = is_whole and body.stop <= os.fstat(descriptor).st_size
            return WavHeader(rate, channels, np.dtype(_DTYPES[tag, bits]), body) if is_whole else None
    return None


class WavRecording(Recording):
    """Takes over an open file with this header."""

    can_branch = True

    def __init__(self, file: BinaryIO, header: WavHeader) -> None:
        super().__init__(header.rate, header.channels)
        self._file, self._header = file, header

    def branch(self) -> "WavRecording":
        return WavRecording(open(os.dup(self._file.fileno()), "rb"), self._header)

    def chunks(self, start: int) -> Chunks:
        dtype, frame_bytes = self._header.dtype, self.channels * self._header.dtype.itemsize
        unit = np.float32(1 if dtype.kind == "f" else 1 / 32768)
        for first in range(start, len(self._header.data) // frame_bytes, CHUNK_SAMPLES):
            wanted = self._header.data[first * frame_bytes : (first + CHUNK_SAMPLES) * frame_bytes]
            data = os.pread(self._file.fileno(), len(wanted), wanted.start)
            if len(data) < len(wanted):
                raise BadRow("bad_audio", "the file was cut while it was read")
            values = np.frombuffer(data, dtype).reshape(-1, self.channels).T
            yield first, np.multiply(values, unit, dtype=np.float32, order="C")

    def close(self) -> None:
        super().close()
        self._file.close()
