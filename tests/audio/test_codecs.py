"""Each built-in codec against its owner's own calls, on a small model with random weights."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from converters.fields.numeric import snac_frames
from jaxdata import ConfigError
from jaxdata.audio import load_codec
from jaxdata.audio.codecs.pretrained import PretrainedCodec
from tests.audio.test_mimi import DEVICES
from tests.converters.audio.sounds import TINY, save_random_mimi, sound

WAVEFORMS = [sound(4801), sound(1920, seed=1)]
ONE_LAYER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SNAC = {
    "sampling_rate": 24000,
    "encoder_dim": 4,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 32,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 64,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": False,
}


def saved(config, folder):
    """New models have all-zero codebooks or tiny weights, with which every clip would get the same codes."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for name, values in model.state_dict().items():
        if name.endswith("codebook.embed"):
            values.normal_(std=0.1)
        elif name.endswith("weight") and values.ndim > 1:
            values.normal_(std=values[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return model


def mimi(folder):
    model = transformers.MimiModel.from_pretrained(save_random_mimi(folder, **TINY))
    return lambda audio: model.encode(audio[None, None]).audio_codes, lambda codes: model.decode(codes).audio_values


def encodec(folder):
    model = saved(transformers.EncodecConfig(hidden_size=16, num_filters=4, num_lstm_layers=1), folder)
    return (
        lambda audio: model.encode(audio[None, None], bandwidth=6.0).audio_codes[0],
        lambda codes: model.decode(codes[None], [None]).audio_values,
    )


def dac(folder):
    model = saved(transformers.DacConfig(encoder_hidden_size=4, decoder_hidden_size=32, n_codebooks=3), folder)
    extractor = transformers.DacFeatureExtractor(hop_length=512)
    return (
        lambda audio: model.encode(torch.tensor(extractor(audio.numpy()).input_values[0]).view(1, 1, -1)).audio_codes,
        lambda codes: model.decode(audio_codes=codes).audio_values,
    )


def higgs(folder):
    ratios = [8, 5, 4, 2, 3]
    config = transformers.HiggsAudioV2TokenizerConfig(
        acoustic_model_config={
            "model_type": "dac",
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 64,
            "downsampling_ratios": ratios,
            "upsampling_ratios": ratios,
            "hidden_size": 16,
        },
        semantic_model_config={"model_type": "hubert", "conv_dim": [8] * 7, **ONE_LAYER},
        target_bandwidths=[0.5, 1, 2],
    )
    model, extractor = saved(config, folder), transformers.DacFeatureExtractor(sampling_rate=24000, hop_length=960)
    return (
        lambda audio: model.encode(torch.tensor(extractor(audio.numpy()).input_values[0]).view(1, 1, -1)).audio_codes,
        lambda codes: model.decode(codes).audio_values,
    )


def xcodec2(folder, family="Xcodec2"):
    config = getattr(transformers, f"{family}Config")(
        semantic_model_config={"model_type": "wav2vec2-bert", **ONE_LAYER},
        encoder_hidden_size=2,
        quantization_dim=64,
        num_key_value_heads=2,
        head_dim=16,
        **ONE_LAYER,
    )
    model, extractor = saved(config, folder), getattr(transformers, f"{family}FeatureExtractor")()
    return (
        lambda audio: model.encode(**extractor(audio.numpy(), return_tensors="pt")).audio_codes,
        lambda codes: model.decode(codes).audio_values,
    )


def neucodec(folder):
    return xcodec2(folder, "NeuCodec")


def snac(folder):
    torch.manual_seed(0)
    model = pytest.importorskip("snac").SNAC(**SNAC).eval()
    (folder / "config.json").write_text(json.dumps(SNAC))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return (
        lambda audio: torch.tensor(snac_frames(*(level[0] for level in model.encode(audio[None, None]))).T[None]),
        lambda codes: model.decode([codes[0, rows].T.reshape(1, -1) for rows in ([0], [1, 4], [2, 3, 5, 6])]),
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("owner", [mimi, encodec, dac, higgs, xcodec2, neucodec, snac])
def test_a_codec_equals_its_owner(owner, device, tmp_path):
    encode, decode = owner(tmp_path)
    codec = load_codec(str(tmp_path), device=device)
    info = codec.info
    for waveform, (codes, latents) in zip(WAVEFORMS, codec.encode(WAVEFORMS), strict=True):
        with torch.no_grad():
            expected = encode(torch.from_numpy(waveform))
            heard = decode(expected.long()).ravel()
        np.testing.assert_array_equal(codes, expected[0].T)
        np.testing.assert_allclose(codec.decode(codes), heard, atol=1e-3 * float(abs(heard).max()))
        assert len(np.unique(codes)) > 2 and codes.max() < info.codebook_size and codes.shape[1] == info.codebooks
        seconds = len(waveform) / info.sample_rate
        assert abs(len(codes) - seconds * info.frame_rate) <= 1
        assert len(heard) == pytest.approx(len(codes) / info.frame_rate * (info.decoded_rate or info.sample_rate), 0.01)
        assert latents is None if not info.latent_dim else latents.shape == (len(codes), info.latent_dim)
    shortest = sound(max(1, int(info.min_seconds * info.sample_rate)))
    assert len(codec.encode([shortest])[0][0]) >= 1


@pytest.mark.parametrize("owner", [encodec, dac])
def test_fewer_codebooks_are_the_first_ones(owner, tmp_path):
    owner(tmp_path)
    [(codes, _)], [(fewer, _)] = (load_codec(str(tmp_path), count).encode(WAVEFORMS[:1]) for count in (None, 2))
    np.testing.assert_array_equal(fewer, codes[:, :2])
    assert len(load_codec(str(tmp_path)).decode(fewer)) >= len(WAVEFORMS[0])


def test_snacs_weights_hold_nothing_but_tensors(tmp_path):
    snac(tmp_path)
    torch.save({"weight": json.dumps}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="does not hold SNAC's weights"):
        load_codec(str(tmp_path)).encode(WAVEFORMS)


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_the_current_gpu_is_named_by_its_number_for_the_pools_threads(name):
    codec = PretrainedCodec.__new__(PretrainedCodec)
    codec.torch = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True, current_device=lambda: 1))
    codec._device_name = name
    assert codec.device == "cuda:1"


def test_a_codec_of_the_users_must_have_an_info():
    with pytest.raises(ConfigError, match="CodecInfo"):
        load_codec("builtins:dict")
