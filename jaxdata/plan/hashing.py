"""All the plan's randomness: hashes and permutations that are fixed functions of their arguments."""

import numpy as np
import xxhash

from jaxdata.jit import kernel

_ROUNDS = 6
_MIN_BITS = 6


def key(seed: int, *purpose: str | int) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest("\0".join(map(str, (seed, *purpose))).encode()))


@kernel
def _mix(x: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def _fold(state: np.uint64, value: int) -> np.uint64:
    return _mix(state + np.uint64(0x9E3779B97F4A7C15) * np.uint64(value + 1))


@kernel
def hashes(seed: np.uint64, epochs: np.ndarray, items: np.ndarray) -> np.ndarray:
    """63 random bits per (epoch, item), as int64. One epoch may stand for all."""
    out = np.empty(len(items), np.int64)
    for i, item in enumerate(items):
        out[i] = _fold(_fold(seed, epochs[min(i, len(epochs) - 1)]), item) >> np.uint64(1)
    return out


def noise(seed: np.uint64, items: np.ndarray) -> np.ndarray:
    """`hashes` that are the same in every epoch."""
    return hashes(seed, np.zeros(1, np.int64), items)


def chance(seed: np.uint64, epochs: np.ndarray, items: np.ndarray, probability: float) -> np.ndarray:
    return hashes(seed, epochs, items) >> 10 < probability * 2**53


@kernel
def permuted(seed: np.uint64, epochs: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """What stands at each place of each epoch's permutation of `range(size)`.

    A Feistel network permutes the next power of two; applied again until the value is in range, it permutes `size`.
    """
    bits = _MIN_BITS
    while 1 << bits < size:
        bits += 1
    keys, out = np.empty(_ROUNDS, np.uint64), places.astype(np.uint64)
    first = 0
    while first < len(out):
        end = first + 1
        while end < len(out) and epochs[end] == epochs[first]:
            end += 1
        for turn in range(_ROUNDS):
            keys[turn] = _fold(_fold(seed, epochs[first]), turn)
        waiting = np.arange(first, end)
        while len(waiting):
            values, left = out[waiting], 0
            _feistel(values, keys, bits)
            for i, value in enumerate(values):
                out[waiting[i]], waiting[left] = value, waiting[i]
                left += value >= np.uint64(size)
            waiting = waiting[:left]
        first = end
    return out.view(np.int64)


@kernel
def _feistel(values: np.ndarray, keys: np.ndarray, bits: int) -> None:
    """In place, with no branch, so that it vectorises."""
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
    for turn in range(0, _ROUNDS, 2):
        one, other = keys[turn], keys[turn + 1]
        for i in range(len(values)):
            high, low = values[i] >> low_bits, values[i] & low_mask
            high ^= _scramble(low + one) >> (np.uint64(64) - high_bits)
            low ^= _scramble(high + other) >> (np.uint64(64) - low_bits)
            values[i] = high << low_bits | low


@kernel
def _scramble(x: np.uint64) -> np.uint64:
    """Only the top bits are of use."""
    x *= np.uint64(0xBF58476D1CE4E5B9)
    return (x ^ (x >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
