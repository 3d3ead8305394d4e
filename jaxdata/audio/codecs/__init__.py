"""Neural audio codecs, found by name. torch and transformers are imported when a built-in one is loaded."""

import functools

from jaxdata.audio.codecs.checkpoint import Checkpoint
from jaxdata.audio.codecs.mimi import Mimi
from jaxdata.audio.codecs.models import Dac, Encodec, Higgs, NeuCodec, Snac, XCodec2
from jaxdata.audio.codecs.pretrained import PretrainedCodec
from jaxdata.audio.codecs.protocol import Codec, CodecInfo, Frames
from jaxdata.errors import ConfigError
from jaxdata.plugins import is_plugin, load_plugin

__all__ = ["Codec", "CodecInfo", "Frames", "built_in", "load_codec"]

_BUILT_IN = {codec.model_type: codec for codec in (Mimi, Encodec, Dac, XCodec2, NeuCodec, Higgs, Snac)}


def load_codec(name: str, codebooks: int | None = None, device: str = "auto") -> Codec:
    """A built-in codec by its model's hub name or folder, or the user's own as `package.module:factory`.

    ```python
    codec = load_codec("kyutai/mimi")
    [(codes, latents)] = codec.encode([waveform])
    waveform = codec.decode(codes)
    ```

    A process loads each codec once.
    """
    return _load(name, codebooks, device)


@functools.lru_cache(maxsize=4)
def _load(name: str, codebooks: int | None, device: str) -> Codec:
    if not is_plugin(name):
        return built_in(Checkpoint(name), codebooks, device)
    codec: Codec = load_plugin(name, "codec")(codebooks=codebooks, device=device)
    if not isinstance(getattr(codec, "info", None), CodecInfo) or not hasattr(codec, "encode"):
        raise ConfigError(f"codec: expected {name} to make an object with a `CodecInfo` as `info`, and with `encode`.")
    return codec


def built_in(checkpoint: Checkpoint, codebooks: int | None, device: str) -> PretrainedCodec:
    if checkpoint.model_type not in _BUILT_IN:
        raise ConfigError(
            f"codec: {checkpoint.name} is a {checkpoint.model_type!r} model, and the built-in ones are "
            f"{', '.join(_BUILT_IN)}. Wrap any other codec in a class, and name it as `package.module:Class`."
        )
    return _BUILT_IN[checkpoint.model_type](checkpoint, codebooks, device)
