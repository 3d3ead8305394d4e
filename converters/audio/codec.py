"""What a codec is to the converter, and how one is found by name."""

import functools
import pkgutil
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxdata.errors import ConfigError


class CodecInfo(NamedTuple):
    name: str
    """Stored with the fields. Datasets mix only if their codecs have the same name."""
    identity: str
    """Changes whenever the output would, so that a conversion never resumes with other weights."""
    sample_rate: int
    frame_rate: float
    codebooks: int
    """0 for a codec that gives only latents."""
    codebook_size: int
    latent_dim: int
    """0 for a codec that gives only codes."""
    max_seconds: float = 600.0
    """A longer clip is rejected before it is decoded."""


class Codec(Protocol):
    """Made by a factory that takes the keywords `codebooks` (None for its default) and `device`."""

    @property
    def info(self) -> CodecInfo: ...

    def encode(self, waveforms: Sequence[np.ndarray]) -> Sequence[tuple[np.ndarray | None, np.ndarray | None]]:
        """Per mono float32 waveform, its codes `[frames, codebooks]` and latents `[frames, latent_dim]`.

        A clip's result must not depend on the other clips of the call.
        """
        ...


@functools.lru_cache(maxsize=4)
def load_codec(name: str, codebooks: int | None, device: str) -> Codec:
    """A Mimi model by hub name or folder, or the user's own codec as `package.module:factory`."""
    if re.fullmatch(r"[\w.]+:[\w.]+", name):
        try:
            factory = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"codec: cannot import {name!r}: {error}. Is it on PYTHONPATH?") from None
        codec: Codec = factory(codebooks=codebooks, device=device)
        return codec
    from converters.audio.mimi import Mimi

    return Mimi(name, codebooks, device)
