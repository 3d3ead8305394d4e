"""What a codec must offer, whether it is built in or the user's own."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

Frames = tuple[np.ndarray | None, np.ndarray | None]
"""One clip's codes `[frames, codebooks]` and latents `[frames, latent_dim]`. A codec may give only one of them."""


class CodecInfo(NamedTuple):
    """What a codec says about itself.

    ```python
    CodecInfo("mine", "v1", sample_rate=16000, frame_rate=50.0, codebooks=1, codebook_size=1024, latent_dim=0)
    ```
    """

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
    """A longer clip is rejected."""
    min_seconds: float = 0.0
    """A shorter clip is rejected."""
    decoded_rate: int | None = None
    """The sample rate of what `decode` returns, where that is not `sample_rate`."""


class Codec(Protocol):
    """Turns waveforms into codes or latents. A config names your own as `codec: "mymodule:MyCodec"`.

    That class or function is called with the keywords `codebooks` (None for its default) and `device`.

    To be listened to, a codec also has `decode(codes)`, which turns one clip's `[frames, codebooks]` into a mono
    float32 waveform.

    ```python
    [(codes, latents)] = load_codec("kyutai/mimi").encode([np.zeros(24000, np.float32)])
    ```
    """

    @property
    def info(self) -> CodecInfo: ...

    def encode(self, waveforms: Sequence[np.ndarray]) -> Sequence[Frames]:
        """Encodes mono float32 waveforms. A clip's result must not depend on the other clips of the call."""
        ...
