"""Records of stored audio, made as a conversion makes them."""

import io

import numpy as np
import pytest
import scipy.signal
import soundfile

from converters.audio import Clip
from converters.audio.clip import MAX_CLIP_BYTES
from converters.audio.segments import OpenClip, open_recording
from jaxdata import DataError
from jaxdata.audio import stored
from tests.converters.audio.sounds import audio_file, decoded_by_packets, ffmpeg_file, sound
from tests.converters.audio.test_decoding import LOSSY, lossy_file, stereo


def record_of(clip, channel=None):
    recording = open_recording(clip.source, MAX_CLIP_BYTES)
    try:
        return OpenClip(recording, clip).record(channel)
    finally:
        recording.close()


def signal(kind, length, rng):
    """Each kind makes the encoder choose another coding."""
    steps = np.arange(length)
    return {
        "tones": sound(length, 3),
        "silence": np.zeros(length),
        "constant": np.full(length, -0.25),
        "noise": rng.uniform(-1, 0.9999, length),
        "clicks": (steps % 997 == 0) * 0.99,
        "ramp": steps % 5000 / 5001,
        "extremes": np.where(rng.random(length) < 0.5, -1, 0.99999),
    }[kind]


@pytest.mark.parametrize("kind", ["tones", "silence", "constant", "noise", "clicks", "ramp", "extremes"])
@pytest.mark.parametrize("bits", [8, 16, 17, 24, 32])
def test_any_samples_come_back_exactly(kind, bits):
    rng, scale = np.random.default_rng(bits), 2.0 ** (bits - 1)
    for length in (1, 3, 31, 192, 257, 4096, 4097, 9001):
        own, other = signal(kind, length, rng), 0.01 * rng.uniform(-1, 0, length)
        for channels in ([own], [own, own], [own / 2 + other, own / 2], [own / 2, own / 2 + other], [own, other, own]):
            samples = (np.floor(np.stack(channels) * scale) / scale).astype(np.float32)
            record = stored.encode_samples(np.array_split(samples, 3, axis=1), 16000, len(samples))
            np.testing.assert_array_equal(np.atleast_2d(stored.decode(record).T), samples)


def test_a_long_clip_numbers_its_frames_in_several_bytes():
    samples = np.tile(np.round(sound(4096) * 128) / 128, 130)
    np.testing.assert_array_equal(stored.decode(stored.encode_samples([samples[None]], 8000, 1)), samples)


@pytest.mark.parametrize("channel", [None, 1, (0, 1)])
def test_a_record_is_no_larger_than_flac_and_crops_are_its_slices(channel):
    voice = scipy.signal.lfilter([0.02], [1, -1.6, 0.8], sound(60_000))
    data = audio_file(np.stack([voice, 0.9 * voice], axis=1), 22050, "FLAC")
    source = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    expected = {None: source.mean(axis=1), 1: source[:, 1], (0, 1): source}[channel]
    record = record_of(Clip(data), channel)
    assert len(record) < 1.01 * len(data)
    for rate in (22050, 16000, 48000):
        whole = scipy.signal.resample_poly(expected, rate, 22050)
        np.testing.assert_array_equal(stored.decode(record, rate), whole)
        for start, stop in np.sort(np.random.default_rng(0).integers(0, len(whole), (6, 2))).tolist():
            np.testing.assert_array_equal(stored.decode(record, rate, start, stop), whole[start:stop])


@pytest.mark.parametrize("name", [*LOSSY, "vorbis", "speech opus"])
def test_a_lossy_source_keeps_its_own_packets(name):
    samples = stereo(5 * 48000 + 77)
    if name == "speech opus":
        data = ffmpeg_file(samples[:80_000], 16000, *LOSSY["opus"], bit_rate=16000)
    else:
        data = lossy_file(name, samples)
    whole, record = decoded_by_packets(data), record_of(Clip(data), (0, 1))
    whole = whole[: len(samples)] if name == "m4a" else whole  # PyAV's plain loop keeps the encoder's padding
    assert len(record) < 1.03 * len(data)
    np.testing.assert_array_equal(stored.decode(record), whole)
    for found, expected in (
        (stored.decode(record, start=200_001), whole[200_001:]),
        (stored.decode(record, start=131_000, stop=131_100), whole[131_000:131_100]),
    ):
        # AAC fills some bands with noise, which it draws anew from wherever it starts.
        tolerance = {"m4a": 0.1, "aac": 0.1, "mp3": 0, "vorbis": 0}.get(name, 1e-3)
        assert found.shape == expected.shape and np.sqrt(np.mean((found - expected) ** 2)) <= tolerance


@pytest.mark.parametrize(("offset", "duration", "channel"), [(0, None, 1), (0.5, None, None), (0, 0.5, None)])
def test_a_share_of_a_lossy_file_holds_nothing_of_the_rest(offset, duration, channel):
    data = lossy_file("mp3", stereo(48000))
    whole = decoded_by_packets(data)[round(48000 * offset) : duration and round(48000 * duration)]
    record = record_of(Clip(data, offset, duration, channel))
    header = stored.Header.parse(np.frombuffer(record, np.uint8))
    assert (header.setup, header.channels, header.samples) == (None, 1, len(whole)) and len(record) < 2 * len(whole)
    np.testing.assert_allclose(stored.decode(record), whole[:, 1] if channel else whole.mean(1), atol=2**-16, rtol=0)
    assert record_of(Clip(data, 0, 1.0)) == record_of(Clip(data))


def test_a_record_is_a_source_again():
    data = audio_file(stereo(20_000), 22050)
    again = record_of(Clip(record_of(Clip(data), (0, 1)), 0.2, 0.5), 1)
    assert again == record_of(Clip(data, 0.2, 0.5), 1)


def test_a_damaged_record_stays_within_its_memory():
    rng = np.random.default_rng(0)
    record = np.frombuffer(record_of(Clip(audio_file(stereo(9000), 16000)), (0, 1)), np.uint8)
    refused = 0
    for _ in range(300):
        damaged = record.copy()
        damaged[rng.integers(20, rng.choice([60, len(record)]), 3)] = rng.integers(0, 256, 3)
        try:
            assert stored.decode(damaged).shape == (9000, 2)
        except DataError:
            refused += 1
    assert refused > 100
