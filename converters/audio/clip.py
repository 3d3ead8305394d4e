"""What readers hand over as audio, and its limits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

SUFFIXES = (
    *("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "mp4", "aac", "webm", "mka", "wma", "amr"),
    *("aiff", "aif", "sph", "caf", "au", "w64", "wv"),
)
_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"FORM", b"NIST_1A", b"ID3", b"\x1a\x45\xdf\xa3", b"#!AMR")
SAMPLE_RATES = range(1_000, 384_001)
MAX_CLIP_BYTES = 64 << 20
"""The default limit for a file that is embedded in a shard."""

Channel = int | tuple[int, ...] | None
"""A field's `channel`: one, several to keep apart, or None for the mean of all."""


@dataclasses.dataclass(frozen=True, slots=True)
class Clip:
    """A recording, or a segment of one.

        Clip("/corpus/calls/17.flac", offset=12.5, duration=3.2, channel=1)

    Only a `Clip` makes the converter open a file. A path in a plain cell is the data's own text, so the reader
    decides where it starts and whether it may be opened.
    """

    source: str | bytes | memoryview | Mapping[str, Any]
    """An absolute path or a URL, the bytes of a file or of a stored record, `{bytes}` or `{array, sampling_rate}`."""
    offset: float = 0.0
    """Where the clip starts, in seconds. Its first sample is `round(offset * rate)`, at the recording's own rate."""
    duration: float | None = None
    """How many seconds it lasts, which give `round(duration * rate)` samples. None reads to the end."""
    channel: int | tuple[int, ...] | None = None
    """The recording's channels that belong to the clip, counted from 0. None takes all."""


def as_clip(cell: Any) -> Clip:
    """A plain cell as a clip. Text in it is never taken for a path."""
    return cell if isinstance(cell, Clip) else Clip({"path": cell} if isinstance(cell, str) else cell)


def is_audio(cell: object) -> bool:
    """Whether a cell, or a file name's suffix, looks like audio."""
    if isinstance(cell, Clip):
        return True
    if isinstance(cell, Mapping):
        return "sampling_rate" in cell or is_audio(cell.get("bytes")) or is_audio(cell.get("path"))
    if isinstance(cell, str):
        return cell.rpartition(".")[2].lower() in SUFFIXES
    if not isinstance(cell, bytes | memoryview):
        return False
    head = bytes(cell[:8])
    return head.startswith(_SIGNATURES) or head[4:] == b"ftyp"
