"""What `augment` does to one mono float32 waveform: another speed, a room's reverberation, and noise."""

import fractions
import math

import numpy as np

from jaxdata.audio.resampling import resample_stretch

_STEP_IN_RESPONSES, _SMALLEST_STEP = 5, 1 << 11
"""A block of the convolution gives up to so many times as many samples as the room's response has."""
_BLOCKS_AT_ONCE = 4
"""The FFT takes so many blocks at once with vector instructions, and any others one by one."""


def change_speed(samples: np.ndarray, factor: float, output: np.ndarray) -> None:
    """Fills `output` with the waveform played `factor` times as fast, which changes its pitch too, as in Kaldi."""
    ratio = fractions.Fraction(factor).limit_denominator(1000)
    resample_stretch(samples, 0, ratio.numerator, output, 0, ratio.denominator)


def reverberate(samples: np.ndarray, response: np.ndarray) -> None:
    """Convolves the waveform in place with a room's impulse response.

    It keeps its length and its power, and is moved back by the response's peak, so that words stay at their times.
    """
    import scipy.fft  # it takes a while to load

    if not (len(samples) and response.any()):
        return
    peak, before = int(np.abs(response).argmax()), _power(samples)
    response = response[: peak + len(samples)]  # the rest reaches only beyond the clip's end
    overlap = len(response) - 1
    longest_step = max(_STEP_IN_RESPONSES * len(response), _SMALLEST_STEP)
    blocks = _BLOCKS_AT_ONCE * -(-len(samples) // (_BLOCKS_AT_ONCE * longest_step))
    size = scipy.fft.next_fast_len(-(-len(samples) // blocks) + overlap, real=True)
    step = size - overlap

    # Overlap-save: each block begins with the samples whose echo reaches into it, and those outputs are dropped.
    padded = np.zeros(max(blocks * step + overlap, overlap - peak + len(samples)), np.float32)
    padded[overlap - peak :][: len(samples)] = samples
    spectra = scipy.fft.rfft(np.lib.stride_tricks.sliding_window_view(padded, size)[::step][:blocks])
    spectra *= scipy.fft.rfft(response, size)
    samples[:] = scipy.fft.irfft(spectra, size, overwrite_x=True)[:, overlap:].reshape(-1)[: len(samples)]
    if after := _power(samples):
        samples *= math.sqrt(before / after)


def add_noise(samples: np.ndarray, noise: np.ndarray, snr: float) -> None:
    """Adds noise in place, so that the waveform's power is `snr` dB above the noise's. A short noise is repeated."""
    if len(noise) < len(samples):
        noise = np.resize(noise, len(samples))
    if noise_power := _power(noise := noise[: len(samples)]):
        samples += noise * math.sqrt(_power(samples) / noise_power / 10 ** (snr / 10))


def _power(samples: np.ndarray) -> float:
    # A dot product would go to BLAS, whose rounding depends on its number of threads.
    return float(np.square(samples).sum()) / max(len(samples), 1)
