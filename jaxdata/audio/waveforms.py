"""From a dataset's codes back to sound."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxdata.audio.codecs import load_codec
from jaxdata.audio.wav import wav_bytes
from jaxdata.errors import ConfigError
from jaxdata.plugins import is_plugin

if TYPE_CHECKING:
    from jaxdata.store.reading.snapshot import Snapshot


class Waveform(NamedTuple):
    samples: np.ndarray
    """Float32 `[samples]`, or `[samples, channels]` if there are several."""
    sample_rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a WAV file of 16 bits."""
        try:
            Path(path).write_bytes(wav_bytes(self.samples, self.sample_rate))
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def decode_codes(
    codes: np.ndarray, snapshot: "Snapshot", field: str, codec: str | None = None, device: str = "auto"
) -> Waveform:
    """The sound of `[frames, codebooks]` that are like those of a dataset's field, or its first codebooks.

    The default codec is the model that the field was encoded with.
    """
    stored, name = snapshot.fields[field], codec or _recorded_codec(snapshot, field)
    channels = stored.channels or 1
    if codes.shape[1] != stored.width:  # the first codebooks are those of the first channel
        channels = max(1, codes.shape[1] * channels // (stored.width or 1))
    loaded: Any = load_codec(name, codes.shape[1] // channels, device)
    if not hasattr(loaded, "decode"):
        raise ConfigError(f"The codec {name} has no `decode` method, so its codes cannot be heard.")
    if stored.size not in (None, loaded.info.codebook_size):
        sizes = f"codebooks of {loaded.info.codebook_size}, and those of the field {field!r} hold {stored.size}"
        raise ConfigError(f"The codec {name} has {sizes}. Name the codec that made the codes.")
    sounds = [np.asarray(loaded.decode(own), np.float32) for own in np.split(codes, channels, axis=1)]
    samples = sounds[0] if channels == 1 else np.stack(sounds, axis=1)
    return Waveform(samples, loaded.info.decoded_rate or loaded.info.sample_rate)


def _recorded_codec(snapshot: "Snapshot", field: str) -> str:
    """A dataset may name a model. It never names code to run, so the user must repeat a codec of their own."""
    converted = snapshot.manifest.conversion.spec(field).get("codec")
    recorded = snapshot.fields[field].codec
    remedy = "Name it with --codec, or with `codec=` in Python."
    if converted and is_plugin(converted):
        raise ConfigError(f"The field {field!r} was encoded by {converted}, which is not imported unasked. {remedy}")
    if converted and (os.path.isdir(converted) or not os.path.isabs(converted)):
        return str(converted)
    if recorded and "/" in recorded and not is_plugin(recorded):
        return recorded
    raise ConfigError(
        f"{snapshot} does not say where to find the codec of {field!r} ({recorded or 'unnamed'}). {remedy}"
    )
