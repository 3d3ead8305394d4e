"""Kyutai's Mimi, through transformers.

`MimiModel.encode` ignores padding masks, and float sums round differently in tensors of other shapes.
So that a clip's codes depend on nothing else, the shape in which it is encoded follows from its own length:
on a CPU it goes alone, and on a GPU into a batch whose size and length are fixed for its bucket.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from converters.audio.codec import CodecInfo
from jaxdata.errors import ConfigError, require
from jaxdata.store.manifest import file_checksum

DEFAULT_CODEBOOKS = 8
GPU_BATCH_FRAMES = 1024


class Mimi:
    """Latents are the encoder's output before the quantizer. The weights load at the first `encode`.

    With `batch_frames`, clips are batched up to that many frames. The default is by device.
    """

    def __init__(
        self, name: str, codebooks: int | None = None, device: str = "auto", batch_frames: int | None = None
    ) -> None:
        self._torch, self._transformers = require("torch", "audio"), require("transformers", "audio")
        self._folder, self._device_name, self._batch_frames = _fetch(name), device, batch_frames
        kind = self._transformers.MimiConfig.get_config_dict(self._folder)[0].get("model_type")
        if kind != "mimi":
            raise ConfigError(
                f"codec: {name} is a {kind!r} model, and only Mimi is built in. "
                "Wrap any other codec in a class of your own, and name it as `package.module:Class`."
            )
        config = self._config = self._transformers.MimiConfig.from_pretrained(self._folder)
        codebooks = min(DEFAULT_CODEBOOKS, config.num_quantizers) if codebooks is None else codebooks
        if not config.num_semantic_quantizers <= codebooks <= config.num_quantizers:
            span = f"{config.num_semantic_quantizers} to {config.num_quantizers}"
            raise ConfigError(f"codebooks: {name} has {span} codebooks, found {codebooks}.")
        identity = file_checksum(self._folder / "config.json", *sorted(self._folder.glob("*.safetensors")))
        self.info = CodecInfo(
            name=f"mimi-{identity[:12]}" if Path(name).is_dir() else name,
            identity=identity,
            sample_rate=config.sampling_rate,
            frame_rate=float(config.frame_rate),
            codebooks=codebooks,
            codebook_size=config.codebook_size,
            latent_dim=config.hidden_size,
            max_seconds=config.max_position_embeddings / config.encodec_frame_rate,
        )
        self._hop = round(config.sampling_rate / config.frame_rate)
        self._pass = threading.local()

    def encode(self, waveforms: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        buckets = defaultdict(list)
        for clip, waveform in enumerate(waveforms):
            buckets[self._shape(len(waveform))].append(clip)
        batches = [
            (clips[first : first + shape[0]], shape)
            for shape, clips in sorted(buckets.items(), key=lambda bucket: -bucket[0][1])
            for first in range(0, len(clips), shape[0])
        ]
        with self._threads() as pool:
            outputs = pool.map(lambda batch: self._run([waveforms[clip] for clip in batch[0]], batch[1]), batches)
            results = dict(zip(chain.from_iterable(clips for clips, _ in batches), chain(*outputs), strict=True))
        return [results[clip] for clip in range(len(waveforms))]

    def _shape(self, samples: int) -> tuple[int, int]:
        """Rows and samples of the batch for a clip. Buckets hold 8, 12, 16, 24, 32, 48 ... frames."""
        budget = self._batch_frames or (GPU_BATCH_FRAMES if self._model.device.type == "cuda" else 0)
        frames = max(-(-samples // self._hop), 8)
        step = 1 << (frames.bit_length() - 2)
        frames = -(-frames // step) * step
        paddable = self._config.use_causal_conv and self._config.pad_mode == "constant"
        return (budget // frames, frames * self._hop) if paddable and budget >= 2 * frames else (1, samples)

    def _run(self, waveforms: list[np.ndarray], shape: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
        batch, lengths = np.zeros(shape, np.float32), np.full(shape[0], shape[1])
        for row, waveform in enumerate(waveforms):
            batch[row, : len(waveform)], lengths[row] = waveform, len(waveform)
        audio, ends = (self._torch.from_numpy(each).to(self._model.device) for each in (batch, lengths))
        self._pass.ends = ends if shape[0] > 1 else None
        with self._torch.no_grad():
            codes = self._model.encode(audio[:, None], num_quantizers=self.info.codebooks).audio_codes
        codes, latents = codes.cpu().numpy(), self._pass.latents.cpu().numpy()
        frames = (-(-lengths[: len(waveforms)] // self._hop)).tolist()
        return [(codes[i, :, :n].T.astype(np.int32, "C"), latents[i, :, :n].T.copy()) for i, n in enumerate(frames)]

    def _pad_as_if_alone(self, layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The model is causal, so only a strided layer's last step sees past a clip's end."""
        values, ends = inputs[0], self._pass.ends
        if ends is None:
            return inputs
        last = ends[:, None, None] - 1
        edge = values.take_along_dim(last, 2) if layer.pad_mode == "replicate" else 0.0
        inside = self._torch.arange(values.shape[2], device=values.device) <= last
        self._pass.ends = -(-ends // layer.conv.stride[0])
        return (values.where(inside, edge), *inputs[1:])

    @contextlib.contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """Cores take a clip each, so that sums run in one order however many there are, and in full float32."""
        torch, cores = self._torch, self._torch.get_num_threads()
        pool = ThreadPoolExecutor(cores if self._model.device.type == "cpu" else 1, "mimi", torch.set_num_threads, (1,))
        try:
            with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
                yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)

    @functools.cached_property
    def _model(self) -> Any:
        device = self._device_name
        if device == "auto":
            device = "cuda" if self._torch.cuda.is_available() else "cpu"
        self._transformers.logging.disable_progress_bar()
        model, loading = self._transformers.MimiModel.from_pretrained(
            self._folder, use_safetensors=True, dtype=self._torch.float32, output_loading_info=True
        )
        if missing := sorted(name for name in loading["missing_keys"] if "decoder" not in name):
            raise ConfigError(f"codec: {self._folder} lacks {len(missing)} of Mimi's weights, such as {missing[0]}.")
        for name, layer in model.named_modules():
            if type(layer).__name__ == "MimiConv1d" and layer.conv.stride[0] > 1:
                layer.register_forward_pre_hook(self._pad_as_if_alone)
            if name.endswith("downsample"):
                layer.register_forward_hook(lambda _, __, latents: setattr(self._pass, "latents", latents))
        try:
            return model.to(device).eval()
        except (RuntimeError, AssertionError) as error:  # torch asserts that it was built with CUDA
            raise ConfigError(f"device: cannot use {device!r}: {error}. Expected auto, cpu, cuda or cuda:N.") from None


def _fetch(name: str) -> Path:
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise ConfigError(f"codec: {name!r} is no folder, and cannot be fetched from the hub: {cause}") from None
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise ConfigError(f"codec: expected config.json and .safetensors weights in {name}. Pickles are never read.")
    return folder
