"""All the plan's randomness: hashes and permutations that are fixed functions of their arguments."""

import numpy as np
import xxhash

from jaxdata.jit import bare_kernel, inner_kernel

_ROUNDS = 6
_MIN_BITS = 6


def key(seed: int, *purpose: str | int) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest("\0".join(map(str, (seed, *purpose))).encode()))


@inner_kernel
def _mix(x: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inner_kernel
def _fold(state: np.uint64, value: int) -> np.uint64:
    return _mix(state + np.uint64(0x9E3779B97F4A7C15) * np.uint64(value + 1))


def hashes(seed: np.uint64, epochs: np.ndarray, items: np.ndarray) -> np.ndarray:
    """63 random bits per (epoch, item), as int64. One epoch may stand for all."""
    out = np.empty(len(items), np.int64)
    _write_hashes(seed, epochs, items, out)
    return out


@bare_kernel
def _write_hashes(seed: np.uint64, epochs: np.ndarray, items: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(items)):
        epoch = epochs[i] if len(epochs) > 1 else epochs[0]
        out[i] = _fold(_fold(seed, epoch), items[i]) >> np.uint64(1)


def noise(seed: np.uint64, items: np.ndarray) -> np.ndarray:
    """`hashes` that are the same in every epoch."""
    return hashes(seed, np.zeros(1, np.int64), items)


def permuted(seed: np.uint64, epochs: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    """What stands at each place of each epoch's permutation of `range(size)`.

    A Feistel network permutes the next power of two; applied again until the value is in range, it permutes `size`.
    """
    out, bits = places.astype(np.uint64), max(int(size - 1).bit_length(), _MIN_BITS)
    keys, waiting = np.empty(_ROUNDS, np.uint64), np.empty(len(out), np.int64)
    _permute(seed, epochs, out, size, bits, keys, waiting, np.empty_like(out))
    return out.view(np.int64)


@bare_kernel
def _permute(
    seed: np.uint64,
    epochs: np.ndarray,
    out: np.ndarray,
    size: int,
    bits: int,
    keys: np.ndarray,
    waiting: np.ndarray,
    values: np.ndarray,
) -> None:
    """Permutes `out` in place, an epoch at a time. `keys`, `waiting` and `values` are scratch space."""
    at = 0
    while at < len(out):
        epoch, count = epochs[at], 0
        while at < len(out) and epochs[at] == epoch:
            waiting[count], values[count] = at, out[at]
            at, count = at + 1, count + 1
        for number in range(_ROUNDS):
            keys[number] = _fold(_fold(seed, epoch), number)
        while count:
            _feistel(values, count, keys, bits)
            left = 0
            for i in range(count):
                value = out[waiting[i]] = values[i]
                waiting[left], values[left] = waiting[i], value
                left += value >= np.uint64(size)
            count = left


@inner_kernel
def _feistel(values: np.ndarray, count: int, keys: np.ndarray, bits: int) -> None:
    """The first `count` values in place, with no branch, so that it vectorises."""
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
    for number in range(0, _ROUNDS, 2):
        one, other = keys[number], keys[number + 1]
        for i in range(count):
            high, low = values[i] >> low_bits, values[i] & low_mask
            high ^= _scramble(low + one) >> (np.uint64(64) - high_bits)
            low ^= _scramble(high + other) >> (np.uint64(64) - low_bits)
            values[i] = high << low_bits | low


@inner_kernel
def _scramble(x: np.uint64) -> np.uint64:
    """The round function of the Feistel network. Only the top bits of its result are well mixed."""
    x *= np.uint64(0xBF58476D1CE4E5B9)
    return (x ^ (x >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
