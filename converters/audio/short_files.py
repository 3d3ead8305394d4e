"""Decodes short WAV and FLAC files whole, without FFmpeg, which takes longer to open a clip than this takes to read it.

Only the usual forms are read here. Anything else, damaged files included, is left to FFmpeg.
"""

import os
import struct

import numpy as np

from converters.audio import containers
from converters.audio.recording import ArrayRecording, Recording
from jaxdata.audio import flac

MAX_VALUES = 1 << 21
"""Two minutes at 16 kHz. A longer file may be a recording of which a row needs only a little."""
_WAV_DTYPES = {(1, 16): "<i2", (3, 32): "<f4"}
"""The type of a WAV file's samples, by the tag of its format and the bits of a sample."""
_STREAM_INFO = slice(18, 26)
"""In a FLAC file: 20 bits of the sample rate, 3 of the channels, 5 of the bits of a sample, and 36 of the samples."""


def decoded(descriptor: int) -> Recording | None:
    """The file's samples, or None if it is not such a file."""
    size, head = os.fstat(descriptor).st_size, os.pread(descriptor, 64, 0)
    found = None
    if size <= 4 * MAX_VALUES and head.startswith(b"RIFF") and head[8:16] == b"WAVEfmt ":
        found = _wav(os.pread(descriptor, size, 0))
    elif size <= 4 * MAX_VALUES and head.startswith(b"fLaC"):
        found = _flac(head, descriptor)
    return found and ArrayRecording({"array": found[0], "sampling_rate": found[1]})


def _wav(data: bytes) -> tuple[np.ndarray, int] | None:
    tag, channels, rate, _, frame_bytes, bits = struct.unpack("<HHIIHH", data[20:36].ljust(16, b"\0"))
    if (tag, bits) not in _WAV_DTYPES or not channels or frame_bytes != channels * bits // 8:
        return None
    start = 12
    while start + 8 <= len(data) and data[start : start + 4] != b"data":
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        start += 8 + size + size % 2
    size = int.from_bytes(data[start + 4 : start + 8], "little")
    if not 0 < size <= len(data) - start - 8 or size % frame_bytes:
        return None
    values = np.frombuffer(data, _WAV_DTYPES[tag, bits], size * 8 // bits, start + 8).reshape(-1, channels).T
    unit = np.float32(1 if values.dtype.kind == "f" else 1 / 32768)
    return np.multiply(values, unit, dtype=np.float32, order="C"), rate


def _flac(head: bytes, descriptor: int) -> tuple[np.ndarray, int] | None:
    info = int.from_bytes(head[_STREAM_INFO])
    rate, channels, samples = info >> 44, (info >> 41 & 7) + 1, info & ((1 << 36) - 1)
    if not 0 < samples * channels <= MAX_VALUES or (frames := containers.sound_flac_frames(descriptor)) is None:
        return None
    output = np.empty((channels, samples), np.float32)
    data = np.frombuffer(os.pread(descriptor, len(frames), frames.start) + bytes(flac.PADDING), np.uint8)
    return (output, rate) if flac.decode_frames(data, output) else None
