"""Log-mel features as each family of models wants them, written once for numpy, JAX and torch."""

import dataclasses
import functools
import math
import sys
from typing import Any, Literal, TypeVar, cast

import numpy as np

from jaxdata.errors import ConfigError, suggest

Array = TypeVar("Array", bound=Any)

SAMPLE_RATE = 16_000
WHISPER_SAMPLES = 30 * SAMPLE_RATE
HOP = 160
_CACHED_SAMPLES = 1 << 19
"""A CPU takes about so many samples at a time, so that each step finds its input in the cache."""
_DYNAMIC_RANGE = 8.0
"""How many powers of ten Whisper keeps below a clip's loudest value."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MelSettings:
    """How `log_mel` works. The defaults are BigVGAN's, and `MEL_SETTINGS` has those of other models by name.

    ```python
    settings = MelSettings(sample_rate=22_050, mels=80, highest=8000)
    features = log_mel(batch["audio"], settings=settings)
    ```
    """

    sample_rate: int = 24_000
    """The rate that the waveforms have. `log_mel` does not resample."""
    mels: int = 100
    """The number of filters."""
    window: int = 1024
    """The samples of a frame, which are weighed by a periodic Hann window."""
    hop: int = 256
    """The samples from one frame to the next."""
    fft: int | None = None
    """The size of the Fourier transform, if that is larger than `window`."""
    padding: tuple[int, int] = (384, 384)
    """The samples that are added before and after a clip. A negative number takes samples away."""
    mirror: bool = True
    """Whether the added samples mirror the clip. Otherwise they are zeros."""
    samples: int | None = None
    """If set, each clip is first cut or padded with zeros to this length."""
    scale: Literal["slaney", "htk"] = "slaney"
    """Slaney's filters have equal areas, as in librosa. HTK's have equal heights, as in torchaudio."""
    lowest: float = 0.0
    """The frequency in Hz at which the first filter begins."""
    highest: float | None = None
    """The frequency at which the last filter ends. The default is half the sample rate."""
    power: bool = False
    """Whether the filters take the squared magnitude."""
    power_offset: float = 1e-9
    """Is added to the squared magnitude."""
    floor: float = 1e-5
    """The least value of which the logarithm is taken."""
    offset: float = 0.0
    """Is added before the logarithm."""
    whisper_scale: bool = False
    """In place of the natural logarithm: `(x + 4) / 4` of the decimal one, at most 8 below the clip's maximum."""
    frames_first: bool = False
    """Whether the result is `[..., frames, mels]`, and not `[..., mels, frames]`."""

    def frames(self, samples: Any) -> Any:
        """The number of frames of a clip with so many samples. It takes an integer or an array."""
        frames = (samples + sum(self.padding) - self.window) // self.hop + 1
        return frames * (frames > 0) * (samples > 0)


_WHISPER = MelSettings(
    sample_rate=SAMPLE_RATE,
    mels=80,
    window=400,
    hop=HOP,
    padding=(200, 200 - HOP),  # frames are centred, and the last one is dropped
    samples=WHISPER_SAMPLES,
    power=True,
    power_offset=0,
    floor=1e-10,
    whisper_scale=True,
)
MEL_SETTINGS = {
    "whisper": _WHISPER,
    "qwen2_audio": dataclasses.replace(_WHISPER, mels=128),
    "qwen2_5_omni": dataclasses.replace(_WHISPER, mels=128, samples=None),
    "qwen3_omni": dataclasses.replace(_WHISPER, mels=128, samples=None),
    "ultravox": dataclasses.replace(_WHISPER, mels=128, samples=None),
    "gemma4": MelSettings(
        sample_rate=SAMPLE_RATE,
        mels=128,
        window=320,
        hop=HOP,
        fft=512,
        padding=(160, -1),
        mirror=False,
        scale="htk",
        power_offset=0,
        floor=0,
        offset=1e-3,
        frames_first=True,
    ),
    "f5_tts": MelSettings(padding=(512, 512), scale="htk", power_offset=0),
    "bigvgan": MelSettings(),
    "qwen3_tts": MelSettings(mels=128),
}
"""The settings that `log_mel` knows by name."""


def log_mel(
    audio: Array,
    mels: int | None = None,
    samples: int | None = None,
    *,
    settings: str | MelSettings = "whisper",
    lengths: Array | None = None,
) -> Array:
    """From waveforms `[..., length]` to float32 `[..., mels, frames]`, on the device that holds them.

    ```python
    features = log_mel(batch["audio"])  # a numpy array, a JAX array (also under jit) or a torch tensor
    features = log_mel(batch["audio"], settings="f5_tts", lengths=batch["audio_mask"].sum(-1))
    ```

    `settings` is a `MelSettings`, or one of `whisper`, `qwen2_audio`, `qwen2_5_omni`, `qwen3_omni`, `ultravox`,
    `gemma4`, `f5_tts`, `bigvgan` and `qwen3_tts`. `mels` and `samples` replace those of the settings. Whisper's cut or
    pad each clip to 30 s, and give `samples // 160` frames.

    `lengths` are the samples of each clip in a batch that is padded with zeros. Each clip then gets the features that
    it would get alone, and its later frames are 0.
    """
    chosen = _chosen(settings, mels, samples)
    if chosen.samples is not None and lengths is not None:
        raise ConfigError(f"`lengths` can have no effect, since each clip is padded to {chosen.samples} samples.")
    if not _is_eager_on_cpu(audio) or audio.ndim == 1 or not len(audio):
        return _log_mel(audio, lengths, chosen)
    xp, _ = _library_of(audio)
    count = max(1, _CACHED_SAMPLES // max(math.prod(audio.shape[1:-1]) * (chosen.samples or audio.shape[-1]), 1))
    groups = [slice(first, first + count) for first in range(0, len(audio), count)]
    features = [_log_mel(audio[clips], None if lengths is None else lengths[clips], chosen) for clips in groups]
    return cast(Array, xp.concatenate(features))


def _is_eager_on_cpu(array: Any) -> bool:
    """Whether each operation writes its whole result to main memory, as numpy and torch do, and XLA does not."""
    return isinstance(array, np.ndarray) or getattr(array, "is_cpu", False)


def _log_mel(audio: Array, lengths: Array | None, chosen: MelSettings) -> Array:
    xp, constant = _library_of(audio)
    waveform: Any = xp.asarray(audio[..., : chosen.samples], dtype=xp.float32)
    if chosen.samples is not None:
        waveform = xp.concatenate([waveform, _zeros(waveform, chosen.samples - waveform.shape[-1])], axis=-1)
    ends: Any = None if lengths is None else lengths[..., None]

    hann = np.hanning(chosen.window + 1)[:-1].astype(np.float32)
    spectrum = xp.fft.rfft(_frames(waveform, ends, chosen) * constant(hann), n=chosen.fft or chosen.window)
    power = xp.swapaxes(spectrum.real**2 + spectrum.imag**2, -1, -2) + chosen.power_offset

    # A matrix product would run in bfloat16 on a TPU and under autocast. Each filter covers only a few bins.
    bins, weights = _filters(chosen)
    energy = ((power if chosen.power else power**0.5)[..., constant(bins), :] * constant(weights[..., None])).sum(-2)
    energy = xp.clip(energy + chosen.offset, chosen.floor, None)
    within = None if ends is None else (constant(np.arange(energy.shape[-1])) < chosen.frames(ends))[..., None, :]
    if chosen.whisper_scale:
        level = xp.log10(energy if within is None else xp.where(within, energy, chosen.floor))
        level = (xp.maximum(level, xp.amax(level, axis=(-2, -1), keepdims=True) - _DYNAMIC_RANGE) + 4) / 4
    else:
        level = xp.log(energy)
    if within is not None:
        level = xp.where(within, level, 0)
    return cast(Array, xp.swapaxes(level, -1, -2) if chosen.frames_first else level)


def _chosen(settings: str | MelSettings, mels: int | None, samples: int | None) -> MelSettings:
    if isinstance(settings, str):
        if settings not in MEL_SETTINGS:
            raise ConfigError(f"log_mel has no settings named {settings!r}. {suggest(settings, MEL_SETTINGS)}")
        settings = MEL_SETTINGS[settings]
    given = {name: value for name, value in {"mels": mels, "samples": samples}.items() if value is not None}
    return dataclasses.replace(settings, **cast(Any, given))


def _frames(waveform: Any, ends: Any, settings: MelSettings) -> Any:
    """`[..., frames, window]`. The waveform is cut into hops, so that frames need no index for each sample."""
    xp, constant = _library_of(waveform)
    length, hop, before = waveform.shape[-1], settings.hop, settings.padding[0]
    frames, hops_in_frame = settings.frames(length), -(-settings.window // hop)
    if not frames or (settings.mirror and length <= before):
        raise ConfigError(f"log_mel: {length} samples are too few for a window of {settings.window}.")
    places = np.arange(-before, (frames - 1 + hops_in_frame) * hop - before)
    if settings.mirror and ends is not None:
        sources = constant(np.abs(places))
        sources = xp.clip(xp.where(sources < ends, sources, 2 * (ends - 1) - sources), 0, None)
        padded = (getattr(xp, "take_along_dim", None) or xp.take_along_axis)(waveform, sources, -1)
    else:
        left, right = -places[:before], (2 * (length - 1) - places[before + length :]).clip(0)
        edges = [waveform[..., constant(at)] if settings.mirror else _zeros(waveform, len(at)) for at in (left, right)]
        padded = xp.concatenate([edges[0], waveform, edges[1]], axis=-1)[..., : len(places)]
    hops = padded.reshape(*waveform.shape[:-1], len(places) // hop, hop)
    pieces = [hops[..., first : first + frames, : settings.window - first * hop] for first in range(hops_in_frame)]
    return xp.concatenate(pieces, axis=-1)


def _zeros(beside: Any, count: int) -> Any:
    xp, constant = _library_of(beside)
    return xp.broadcast_to(constant(np.zeros(1, np.float32)), (*beside.shape[:-1], count))


def _library_of(array: Any) -> tuple[Any, Any]:
    """The array's module, and a function that puts a numpy constant beside the array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return torch, functools.partial(torch.tensor, device=array.device)
    xp = array.__array_namespace__()
    return xp, xp.asarray


@functools.cache
def _filters(settings: MelSettings) -> tuple[np.ndarray, np.ndarray]:
    """Triangles that are evenly spaced in mels, as `[mels, width]` frequency bins and their weights."""
    edges = np.array([settings.lowest, settings.highest or settings.sample_rate / 2])
    if settings.scale == "htk":
        corners = np.geomspace(edges[0] + 700, edges[1] + 700, settings.mels + 2) - 700
    else:
        # Slaney's scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels for a factor of 6.4.
        in_mels = np.where(edges < 1000, edges * 15 / 1000, 15 + 27 * np.log(edges.clip(1000) / 1000) / np.log(6.4))
        scale = np.linspace(in_mels[0], in_mels[1], settings.mels + 2)
        corners = np.where(scale < 15, scale * 1000 / 15, 1000 * 6.4 ** ((scale - 15) / 27))
    low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    hertz = np.fft.rfftfreq(settings.fft or settings.window, 1 / settings.sample_rate)
    dense = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    if settings.scale == "slaney":
        dense *= 2 / (high - low)
    width = int((dense > 0).sum(axis=1).max())
    bins = np.minimum((dense > 0).argmax(axis=1), len(hertz) - width)[:, None] + np.arange(width)
    return bins, np.take_along_axis(dense, bins, axis=1).astype(np.float32)
