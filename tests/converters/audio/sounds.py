"""Clips and codecs for tests of audio conversion."""

import io

import numpy as np

from converters.audio import CodecInfo

TINY = {
    "hidden_size": 32,
    "num_filters": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 32,
    "codebook_size": 64,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
    "num_quantizers": 8,
    "upsample_groups": 32,
    "layer_scale_initial_scale": 1.0,
}


def sound(samples, seed=0):
    """A few tones in noise."""
    rng = np.random.default_rng(seed)
    tones = np.sin(np.arange(samples)[:, None] * rng.uniform(0.01, 0.5, 3)).mean(axis=1)
    return (0.4 * tones + 0.1 * rng.standard_normal(samples)).astype(np.float32)


def audio_file(samples, rate=24000, format="WAV", subtype=None):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def save_random_mimi(folder, seed=0, **config):
    """A new Mimi has all-zero codebooks, so they are drawn at the scale of its own residuals."""
    import torch
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(seed)
    model = MimiModel(MimiConfig(**config)).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("embed_sum"):
            buffer.copy_(0.05 * torch.nn.functional.normalize(torch.randn_like(buffer), dim=1))
    model.save_pretrained(folder)
    return str(folder)


class Loudness:
    """A codec that anyone can check by hand: per 100 samples, their peak in tenths, and their mean."""

    calls = 0

    def __init__(self, codebooks, device):
        self.info = CodecInfo("loudness", "1", 8000, 80.0, codebooks=1, codebook_size=11, latent_dim=1, max_seconds=60)

    def encode(self, waveforms):
        Loudness.calls += len(waveforms)
        frames = [np.pad(each, (0, -len(each) % 100)).reshape(-1, 100) for each in waveforms]
        return [((10 * abs(each).max(1, keepdims=True)).astype(int), each.mean(1, keepdims=True)) for each in frames]


LOUDNESS = "tests.converters.audio.sounds:Loudness"
