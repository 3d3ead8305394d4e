"""Decodes short FLAC files whole, without FFmpeg, which takes longer to open a clip than this takes to read it.

Only the usual forms are read here. Anything else, damaged files included, is left to FFmpeg.
"""

import os

import numpy as np

from converters.audio import containers
from converters.audio.recording import ArrayRecording, Recording
from jaxdata.audio import flac

MAX_VALUES = 1 << 21
"""Two minutes at 16 kHz. A longer file may be a recording of which a row needs only a little."""
_STREAM_INFO = slice(18, 26)
"""In a FLAC file: 20 bits of the sample rate, 3 of the channels, 5 of the bits of a sample, and 36 of the samples."""


def decoded(descriptor: int) -> Recording | None:
    """The file's samples, or None if it is not such a file."""
    head = os.pread(descriptor, 64, 0)
    if not head.startswith(b"fLaC") or os.fstat(descriptor).st_size > 4 * MAX_VALUES:
        return None
    info = int.from_bytes(head[_STREAM_INFO])
    rate, channels, samples = info >> 44, (info >> 41 & 7) + 1, info & ((1 << 36) - 1)
    if not 0 < samples * channels <= MAX_VALUES or (frames := containers.sound_flac_frames(descriptor)) is None:
        return None
    output = np.empty((channels, samples), np.float32)
    data = np.frombuffer(os.pread(descriptor, len(frames), frames.start) + bytes(flac.PADDING), np.uint8)
    return ArrayRecording({"array": output, "sampling_rate": rate}) if flac.decode_frames(data, output) else None
