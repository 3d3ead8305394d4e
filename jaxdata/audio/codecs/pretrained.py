"""The adapter that every built-in codec is written on."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxdata.audio.codecs.checkpoint import Checkpoint
from jaxdata.audio.codecs.precision import full_precision
from jaxdata.audio.codecs.protocol import CodecInfo, Frames
from jaxdata.errors import ConfigError, require


class Shape(NamedTuple):
    """What a model's config says of its input and output. See `CodecInfo` for the limits and rates."""

    sample_rate: int
    hop: int
    """Samples to a frame."""
    codebooks: range
    """How many may be kept."""
    codebook_size: int
    latent_dim: int = 0
    max_seconds: float = 600.0
    min_seconds: float = 0.0
    decoded_rate: int | None = None


class PretrainedCodec:
    """A torch model as a `Codec`. A subclass writes `shape`, `encode_tensor` and `decode_tensor`.

    Each clip goes through the model alone, since padding would change its codes. The weights load on first use.
    """

    model_type: ClassVar[str]
    """As in the model's config.json."""
    default_codebooks: ClassVar[int | None] = None
    """None keeps all."""
    latent_layer: ClassVar[str | None] = None
    """The submodule whose output, `[clips, latent_dim, frames]`, is the latents."""
    needs_torchaudio: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint, codebooks: int | None = None, device: str = "auto") -> None:
        self.torch = require("torch", "codecs")
        if self.needs_torchaudio:
            require("torchaudio", "codecs")
        self.checkpoint, self._device_name = checkpoint, device
        self.this_pass = threading.local()
        shape = self.shape()
        self.hop, self._allowed_codebooks = shape.hop, shape.codebooks
        if codebooks is None:
            codebooks = min(shape.codebooks[-1], self.default_codebooks or shape.codebooks[-1])
        self._check_codebooks(codebooks)
        identity = checkpoint.identity()
        self.info = CodecInfo(
            name=f"{self.model_type}-{identity[:12]}" if Path(checkpoint.name).is_dir() else checkpoint.name,
            identity=identity,
            sample_rate=shape.sample_rate,
            frame_rate=shape.sample_rate / shape.hop,
            codebooks=codebooks,
            codebook_size=shape.codebook_size,
            latent_dim=shape.latent_dim,
            max_seconds=shape.max_seconds,
            min_seconds=shape.min_seconds,
            decoded_rate=shape.decoded_rate,
        )

    def shape(self) -> Shape:
        raise NotImplementedError

    def encode_tensor(self, audio: Any) -> Any:
        """From `[clips, 1, samples]` to `[clips, codebooks, frames]`. Further codebooks are dropped."""
        raise NotImplementedError

    def decode_tensor(self, codes: Any) -> Any:
        """From `[1, codebooks, frames]` to samples."""
        raise NotImplementedError

    def encode(self, waveforms: Sequence[np.ndarray]) -> list[Frames]:
        longest_first = sorted(range(len(waveforms)), key=lambda clip: -len(waveforms[clip]))
        with self.threads() as pool:
            futures = {clip: pool.submit(self.encode_batch, waveforms[clip][None]) for clip in longest_first}
            return [futures[clip].result()[0] for clip in range(len(waveforms))]

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The waveform of one clip's `[frames, codebooks]`."""
        codes = np.asarray(codes)
        if codes.ndim != 2 or codes.dtype.kind not in "iu":
            raise ConfigError(f"codes: expected integers [frames, codebooks], found {codes.dtype}{list(codes.shape)}.")
        self._check_codebooks(codes.shape[1])
        if not len(codes):
            return np.zeros(0, np.float32)
        if codes.min() < 0 or codes.max() >= self.info.codebook_size:
            found = f"{codes.min()} to {codes.max()}"
            raise ConfigError(f"codes: {self.info.name} has codes 0 to {self.info.codebook_size - 1}, found {found}.")
        tensor = self.torch.tensor(codes.T[None].astype(np.int64), device=self.device)
        with self.torch.no_grad(), full_precision(self.torch):
            return self.decode_tensor(tensor).reshape(-1).float().cpu().numpy()

    def encode_batch(self, batch: np.ndarray) -> list[Frames]:
        """One pass over `[clips, samples]`. It runs on one of `threads`."""
        with self.torch.no_grad():
            audio = self.torch.tensor(batch[:, None], dtype=self.torch.float32, device=self.device)
            codes = self.encode_tensor(audio)[:, : self.info.codebooks].cpu().numpy()
        latents = self.this_pass.latents.cpu().numpy() if self.latent_layer else None
        return [
            (codes[clip].T.astype(np.int32, "C"), None if latents is None else latents[clip].T.copy())
            for clip in range(len(batch))
        ]

    def whole_frames(self, audio: Any) -> Any:
        """The audio with zeros up to the end of its last frame."""
        return self.torch.nn.functional.pad(audio, (0, -audio.shape[-1] % self.hop))

    @contextlib.contextmanager
    def threads(self) -> Iterator[ThreadPoolExecutor]:
        """Cores take a clip each, so that sums run in the same order however many cores there are."""
        torch, cores = self.torch, self.torch.get_num_threads()
        count = cores if next(self.model.parameters()).device.type == "cpu" else 1
        pool = ThreadPoolExecutor(count, "codec", torch.set_num_threads, (1,))
        with full_precision(torch):
            try:
                yield pool
            finally:
                pool.shutdown(cancel_futures=True)
                torch.set_num_threads(cores)

    @functools.cached_property
    def config(self) -> Any:
        return require("transformers", "codecs").AutoConfig.from_pretrained(self.checkpoint.folder)

    @functools.cached_property
    def device(self) -> str:
        """With its number, since a bare "cuda" is another GPU on a pool's thread than on the caller's."""
        if self._device_name in ("auto", "cuda") and self.torch.cuda.is_available():
            return f"cuda:{self.torch.cuda.current_device()}"
        return "cpu" if self._device_name == "auto" else self._device_name

    @functools.cached_property
    def model(self) -> Any:
        model = self.load_model()
        if self.latent_layer:
            # Versions of transformers nest the same layer differently.
            layer = next(each for name, each in model.named_modules() if name.split(".")[-1] == self.latent_layer)
            layer.register_forward_hook(self._keep_latents)
        try:
            return model.to(self.device).eval()
        except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
            expected = "Expected auto, cpu, cuda or cuda:N."
            raise ConfigError(f"device: cannot use {self.device!r}: {error}. {expected}") from None

    def load_model(self) -> Any:
        transformers = require("transformers", "codecs")
        transformers.logging.disable_progress_bar()
        model, loading = transformers.AutoModel.from_pretrained(
            self.checkpoint.folder, use_safetensors=True, dtype=self.torch.float32, output_loading_info=True
        )
        if missing := sorted(loading["missing_keys"]):
            raise ConfigError(f"codec: {self.checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}.")
        return model

    def _keep_latents(self, _layer: Any, _inputs: Any, latents: Any) -> None:
        self.this_pass.latents = latents

    def _check_codebooks(self, count: int) -> None:
        allowed = self._allowed_codebooks
        if count not in allowed:
            span = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else str(allowed[0])
            raise ConfigError(f"codebooks: {self.checkpoint.name} has {span} codebooks, found {count}.")
