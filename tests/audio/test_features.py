import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torchaudio
import transformers

from jaxdata import ConfigError
from jaxdata.audio import MelSettings, log_mel

CASES = json.loads((Path(__file__).parents[1] / "golden/whisper_features.json").read_text())["cases"]


def signal(samples, gain):
    n = np.arange(samples)
    noise = (7919 * n**2 + 104729 * n) % 65537 / 32768 - 1
    return (gain * (0.4 * np.sin(0.1 * n) + 0.2 * np.sin(0.73 * n + 1) + 0.1 * noise)).astype(np.float32)


def in_torch(device):
    def run(audio, mels):
        with torch.autocast(device, torch.bfloat16):
            features = log_mel(torch.tensor(audio, device=device), mels)
        assert features.device.type == device
        return features.cpu().numpy()

    return run


LIBRARIES = [
    pytest.param(log_mel, id="numpy"),
    pytest.param(jax.jit(log_mel, static_argnums=1), id="jax"),
    pytest.param(in_torch("cpu"), id="torch"),
    pytest.param(in_torch("cuda"), id="cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("run", LIBRARIES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_features_are_whispers(case, run):
    inputs, expected = case["inputs"], case["expected"]
    audio = signal(inputs["samples"], inputs["gain"])
    features = np.asarray(run(np.stack([audio, np.ones_like(audio)]), inputs["mels"]))[0]  # a loud neighbour
    assert list(features.shape) == expected["shape"] and features.dtype == np.float32
    for frame, values in expected["frames"].items():
        np.testing.assert_allclose(features[:, int(frame)], values, atol=1e-4)
    summary = [features.min(), features.max(), features.mean()]
    np.testing.assert_allclose(summary, [expected[key] for key in ("min", "max", "mean")], atol=1e-4)


def whisper_unpadded(clip):
    return transformers.WhisperFeatureExtractor(128)(clip, padding=True, sampling_rate=16000)["input_features"][0]


def gemma4(clip):
    made = transformers.Gemma4AudioFeatureExtractor()([clip])
    return made["input_features"][0][made["input_features_mask"][0]].T


def f5_tts(clip):
    mel = torchaudio.transforms.MelSpectrogram(24000, n_fft=1024, hop_length=256, n_mels=100, power=1)
    return mel(torch.tensor(clip)).clamp(min=1e-5).log().numpy()


def bigvgan(clip, rate=24000, mels=100, lowest=0, highest=12000):
    padded = torch.tensor(np.pad(clip, 384, "reflect"))
    spectrum = torch.stft(padded, 1024, 256, window=torch.hann_window(1024), center=False, return_complex=True)
    filters = torchaudio.functional.melscale_fbanks(513, lowest, highest, mels, rate, "slaney", "slaney")
    return (filters.T @ (spectrum.abs() ** 2 + 1e-9).sqrt()).clamp(min=1e-5).log().numpy()


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize("library", ["numpy", "jax", "torch"])
@pytest.mark.parametrize(
    ("settings", "owners"),
    [
        ("qwen3_omni", whisper_unpadded),
        ("gemma4", gemma4),
        ("f5_tts", f5_tts),
        ("bigvgan", bigvgan),
        (MelSettings(sample_rate=22050, mels=80, lowest=40, highest=8000), lambda x: bigvgan(x, 22050, 80, 40, 8000)),
    ],
)
def test_each_clip_of_a_padded_batch_gets_what_its_models_own_code_gives_it_alone(settings, owners, library):
    clips = [signal(samples, gain) for samples, gain in [(5000, 1), (3200, 0.01), (1601, 1)]]
    batch = np.stack([np.pad(clip, (0, 5000 - len(clip))) for clip in [*clips, np.zeros(0, np.float32)]])
    run, lengths = functools.partial(log_mel, settings=settings), np.array([*map(len, clips), 0])
    if library == "torch":
        batch, lengths = torch.tensor(batch), torch.tensor(lengths)
    features = np.asarray((jax.jit(run) if library == "jax" else run)(batch, lengths=lengths))
    alone = run(clips[0])
    if settings == "gemma4":
        features, alone = features.swapaxes(1, 2), alone.T
    for found, clip in zip(features, clips, strict=False):
        expected = owners(clip)
        np.testing.assert_allclose(found[:, : expected.shape[1]], expected, atol=2e-3)
        assert not found[:, expected.shape[1] :].any()
    np.testing.assert_allclose(alone, owners(clips[0]), atol=2e-3)
    assert features.dtype == np.float32 and not features[-1].any()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"settings": "gemma"}, "mean 'gemma4'"), ({"lengths": np.array(9)}, "no effect"), ({"samples": 99}, "too few")],
)
def test_wrong_arguments_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        log_mel(np.zeros(1000), **keys)


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
def test_a_cpu_that_takes_a_few_clips_at_a_time_gives_the_features_of_the_whole_batch(library, monkeypatch):
    monkeypatch.setattr("jaxdata.audio.features._CACHED_SAMPLES", 20_000)
    lengths = np.random.default_rng(0).integers(1000, 4000, (5, 2))
    audio = signal(40_000, 1).reshape(5, 2, 4000) * (np.arange(4000) < lengths[..., None])
    whole = log_mel(jax.numpy.asarray(audio), settings="qwen3_omni", lengths=jax.numpy.asarray(lengths))
    found = log_mel(library(audio), settings="qwen3_omni", lengths=library(lengths))
    np.testing.assert_allclose(found, whole, atol=1e-4)
