"""Each effect against scipy's plain way to the same result."""

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from jaxdata.audio.effects import add_noise, change_speed, reverberate


def sound(samples, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, samples).astype(np.float32)


@pytest.mark.parametrize(("factor", "up", "down"), [(0.9, 10, 9), (1.1, 10, 11), (1.05, 20, 21)])
def test_speed(factor, up, down):
    expected = scipy.signal.resample_poly(sound(5003), up, down)
    change_speed(sound(5003), factor, found := np.empty_like(expected))
    np.testing.assert_array_equal(found, expected)


@given(st.integers(1, 30_000), st.integers(1, 3000), st.floats(0, 0.999))
def test_reverberation_is_a_convolution_that_keeps_length_power_and_timing(samples, length, where):
    clip, response, peak = sound(samples), sound(length, seed=1), int(where * length)
    response[peak] = -2
    expected = scipy.signal.convolve(clip.astype(float), response)[peak : peak + samples]
    expected *= np.linalg.norm(clip) / np.linalg.norm(expected)
    reverberate(clip, response)
    np.testing.assert_allclose(clip, expected, atol=1e-5)


@pytest.mark.parametrize("length", [7, 4000, 9000])
def test_noise_has_the_ratio_that_was_asked_for(length):
    add_noise(noisy := sound(4000), sound(length, seed=1), 12.5)
    assert 20 * np.log10(np.linalg.norm(sound(4000)) / np.linalg.norm(noisy - sound(4000))) == pytest.approx(12.5, 1e-4)


def test_silence_changes_nothing_and_stays_silent():
    clip, silence = sound(100), np.zeros(100, np.float32)
    for own, other in ((clip, silence), (silence, clip), (clip, silence[:0]), (clip[:0], clip)):
        add_noise(own, other, 10)
        reverberate(own, other)
    assert (clip == sound(100)).all() and not silence.any()
