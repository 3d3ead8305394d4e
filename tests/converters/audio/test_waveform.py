import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converters.audio import AudioEncoder, Refusal, is_audio
from converters.audio.waveform import decode
from jaxdata import ConfigError
from tests.converters.audio.sounds import LOUDNESS, audio_file, sound


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "format", "subtype", "error"),
    [
        (24000, "WAV", "FLOAT", 1e-6),
        (8000, "WAV", "PCM_16", 2e-3),
        (22050, "FLAC", "PCM_24", 2e-3),
        (44100, "AIFF", None, 2e-3),
        (48000, "OGG", "VORBIS", 0.05),
        (32000, "MP3", None, 0.05),
    ],
)
def test_a_tone_stays_that_tone_in_any_container_and_rate(rate, format, subtype, error):
    samples = decode(audio_file(tone(rate, 3), rate, format, subtype), 24000, 10)
    assert samples.dtype == np.float32 and len(samples) == 72000
    np.testing.assert_allclose(samples[1000:-1000], tone(24000, 3)[1000:-1000], atol=error)


def test_channels_are_averaged_in_every_kind_of_cell():
    stereo = np.stack([sound(500, 1), sound(500, 2)])
    data = audio_file(stereo.T, subtype="FLOAT")
    for cell in (data, memoryview(data), {"bytes": data, "path": "a.wav"}, {"array": stereo, "sampling_rate": 24000}):
        assert is_audio(cell)
        np.testing.assert_array_equal(decode(cell, 24000, 10), (stereo[0] + stereo[1]) / 2)
    assert is_audio("MP3") and not any(map(is_audio, ["codes.npy", b"\x93NUMPY", {"text": "a.wav"}, 3]))


def test_a_wav_written_to_a_pipe_is_whole():
    data = bytearray(audio_file(sound(500)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(decode(bytes(data), 24000, 10)) == 500


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (b"", "bad_audio"),
        (b"no audio at all" * 9, "bad_audio"),
        (audio_file(sound(9000))[:-100], "bad_audio"),
        (audio_file(sound(9000), format="FLAC")[:-100], "bad_audio"),
        (audio_file(sound(10), rate=7), "bad_audio"),
        (audio_file(sound(0)), "empty_audio"),
        (audio_file(np.array([0, np.nan]), subtype="FLOAT"), "non_finite_audio"),
        (audio_file(sound(30000)), "audio_too_large"),
        (audio_file(np.zeros(240001), format="FLAC"), "audio_too_long"),
        ({"bytes": None, "path": "elsewhere.wav"}, "audio_not_embedded"),
        ({"array": [1, 20000], "sampling_rate": 8000}, "bad_audio"),
        ({"array": [0.5]}, "bad_audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_clips_are_refused_by_name(cell, reason):
    assert decode(cell, 24000, max_seconds=10, max_bytes=50000).reason == reason


@given(st.sampled_from(["WAV", "FLAC", "OGG"]), st.dictionaries(st.integers(0, 120), st.integers(0, 255), max_size=4))
def test_a_damaged_header_gives_samples_or_a_refusal(format, damage):
    data = bytearray(audio_file(sound(2000), format=format))
    for place, value in damage.items():
        data[place] = value
    result = decode(bytes(data), 24000, 10)
    assert isinstance(result, Refusal) or (0 < len(result) <= 240000 and np.isfinite(result).all())


def test_results_keep_their_rows_across_flushes(monkeypatch):
    monkeypatch.setattr("converters.audio.encoder._HELD_SAMPLES", 250)
    cells = [audio_file(np.full(100 * peak, peak / 10 + 0.01), 8000) for peak in (1, 2, 3, 1)]
    results = AudioEncoder(LOUDNESS).encode([cells[0], None, cells[1], b"junk", *cells[2:]])
    assert results[1] is None and results[3].reason == "bad_audio"
    assert [results[row].codes.ravel().tolist() for row in (0, 2, 4, 5)] == [[1], [2, 2], [3, 3, 3], [1]]


def test_an_unknown_codec_is_named():
    with pytest.raises(ConfigError, match="cannot import 'no_such_module:Codec'"):
        AudioEncoder("no_such_module:Codec").encode([b""])
