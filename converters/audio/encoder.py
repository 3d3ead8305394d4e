"""Encoding a column of audio cells."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from converters.audio.codec import Codec, CodecInfo, load_codec
from converters.audio.waveform import MAX_CLIP_BYTES, Refusal, decode
from jaxdata.errors import ConfigError

_HELD_SAMPLES = 1 << 25
"""Decoded audio waits for the codec until there is this much: 128 MiB, or 23 minutes at 24 kHz."""


class Encoded(NamedTuple):
    codes: np.ndarray
    """`[frames, codebooks]`"""
    latents: np.ndarray
    """`[frames, latent_dim]`"""
    seconds: float


@dataclasses.dataclass(frozen=True)
class AudioEncoder:
    """Decodes, mixes down, resamples and encodes. It holds only names, and each process loads a model once."""

    codec: str
    codebooks: int | None = None
    device: str = "auto"
    max_clip_bytes: int = MAX_CLIP_BYTES

    @property
    def info(self) -> CodecInfo:
        return self._codec.info

    @property
    def _codec(self) -> Codec:
        return load_codec(self.codec, self.codebooks, self.device)

    def waveform(self, cell: Any) -> np.ndarray | Refusal:
        """The samples that the codec gets."""
        return decode(cell, self.info.sample_rate, self.info.max_seconds, self.max_clip_bytes)

    def encode(self, cells: Iterable[Any]) -> list[Encoded | Refusal | None]:
        """Codes and latents from one pass over each cell. None stays None."""
        results: list[Encoded | Refusal | None] = []
        waiting: dict[int, np.ndarray] = {}
        held = 0
        for row, cell in enumerate(cells):
            decoded = None if cell is None else self.waveform(cell)
            results.append(decoded if isinstance(decoded, Refusal) else None)
            if isinstance(decoded, np.ndarray):
                waiting[row] = decoded
                held += len(decoded)
            if held >= _HELD_SAMPLES:
                self._flush(waiting, results)
                waiting, held = {}, 0
        if waiting:
            self._flush(waiting, results)
        return results

    def _flush(self, waiting: dict[int, np.ndarray], results: list[Encoded | Refusal | None]) -> None:
        outputs = self._codec.encode(list(waiting.values()))
        if len(outputs) != len(waiting):
            raise ConfigError(f"The codec {self.codec} gave {len(outputs)} results for {len(waiting)} clips.")
        for (row, waveform), (codes, latents) in zip(waiting.items(), outputs, strict=True):
            encoded = Encoded(
                self._frames("codes", codes, self.info.codebooks),
                self._frames("latents", latents, self.info.latent_dim),
                len(waveform) / self.info.sample_rate,
            )
            # Such latents still have a nearest code, which means nothing.
            overflow = Refusal("non_finite_latents", "the codec gave NaN or infinity; is the audio within -1..1?")
            results[row] = encoded if np.isfinite(encoded.latents).all() else overflow

    def _frames(self, kind: str, values: np.ndarray | None, width: int) -> np.ndarray:
        array = np.zeros((0, 0)) if values is None else np.asarray(values)
        if array.ndim != 2 or array.shape[1] != width:
            found = "none" if values is None else list(array.shape)
            raise ConfigError(f"The codec {self.codec} must give {kind} of shape [frames, {width}], and gave {found}.")
        return array
