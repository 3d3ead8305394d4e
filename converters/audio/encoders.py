"""What a field makes of a clip: codes and latents through a codec, or the stored form of the audio itself."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from converters.audio.clip import Channel
from converters.reading.rows import BadRow
from jaxdata.audio.codecs import Codec, CodecInfo, load_codec
from jaxdata.errors import ConfigError

if TYPE_CHECKING:
    from converters.audio.segments import OpenClip

Encoded = dict[str, np.ndarray]
"""One clip's values, by the kind of field."""


@dataclasses.dataclass(frozen=True)
class CodecEncoder:
    """Runs a codec. It holds only names, so that it pickles small, and equal ones share one pass over a clip."""

    codec: str
    codebooks: int | None = None
    device: str = "auto"
    channel: Channel = None

    @property
    def info(self) -> CodecInfo:
        return self.load().info

    @property
    def shapes(self) -> dict[str, tuple[int, int | None]]:
        """For each of the codec's outputs: the values in a frame, and how many different ones there are."""
        info = self.info
        return {"codes": (info.codebooks, info.codebook_size), "latents": (info.latent_dim, None)}

    def load(self) -> Codec:
        return load_codec(self.codec, self.codebooks, self.device)

    def prepare(self, segment: "OpenClip") -> list[np.ndarray]:
        """The waveforms that the codec gets, one for each channel that is kept."""
        info = self.info
        return segment.waveforms(self.channel, info.sample_rate, info.min_seconds, info.max_seconds)

    def encode(self, clips: Sequence[list[np.ndarray]]) -> list[Encoded | BadRow]:
        """Channels are encoded apart, and their codes and latents then stand side by side."""
        waveforms = [waveform for channels in clips for waveform in channels]
        outputs = self.load().encode(waveforms)
        if len(outputs) != len(waveforms):
            raise ConfigError(f"The codec {self.codec} gave {len(outputs)} results for {len(waveforms)} clips.")
        info, remaining = self.info, iter(outputs)
        results: list[Encoded | BadRow] = []
        for channels in clips:
            codes, latents = zip(*(next(remaining) for _ in channels), strict=True)
            encoded = {
                "codes": self._side_by_side("codes", codes, info.codebooks),
                "latents": self._side_by_side("latents", latents, info.latent_dim),
            }
            # Such latents still have a nearest code, which means nothing.
            is_finite = np.isfinite(encoded["latents"]).all()
            results.append(encoded if is_finite else BadRow("non_finite_latents", "the codec gave NaN or infinity"))
        return results

    def _side_by_side(self, kind: str, channels: Sequence[Any], width: int) -> np.ndarray:
        arrays = [np.zeros((0, 0)) if values is None else np.asarray(values) for values in channels]
        for values, array in zip(channels, arrays, strict=True):
            if array.ndim != 2 or array.shape[1] != width:
                found = "none" if values is None else list(array.shape)
                raise ConfigError(f"The codec {self.codec} must give {kind} as [frames, {width}], and gave {found}.")
        return np.concatenate(arrays, axis=1)


@dataclasses.dataclass(frozen=True)
class RecordEncoder:
    """Makes the stored record of a `kind: audio` field. All its work is done on the decoding threads."""

    channel: Channel = None

    def load(self) -> None:
        """Does nothing, since there is no model to load."""

    def prepare(self, segment: "OpenClip") -> list[np.ndarray]:
        return [np.frombuffer(segment.record(self.channel), np.uint8)]

    def encode(self, clips: Sequence[list[np.ndarray]]) -> list[Encoded | BadRow]:
        return [{"audio": record} for [record] in clips]


Encoder = CodecEncoder | RecordEncoder
