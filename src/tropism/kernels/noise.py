"""Gaussian noise addressed by (key, row), so that any machine can regenerate any row, with the same bits."""

from functools import cache
from statistics import NormalDist

import numpy as np

from tropism.kernels.jit import exact

_LEVELS = 1 << 16
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXING = tuple((np.uint64(n), np.uint64(x)) for n, x in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)])


def gaussian_rows(key: int, rows: np.ndarray, size: int) -> np.ndarray:
    """Standard normal float32 [len(rows), size]. Looking up hashed bits in a table of quantiles is several times
    faster than NumPy's sampler, at the price of tails that end at 4.3."""
    out = np.empty((len(rows), size), np.float32)
    _fill(np.uint64(key), rows.astype(np.uint64), quantiles(), out)
    return out


@cache
def quantiles() -> np.ndarray:
    inverse = NormalDist().inv_cdf
    lower = np.array([inverse((level + 0.5) / _LEVELS) for level in range(_LEVELS // 2)], np.float32)
    return np.concatenate([lower, -lower])


@exact
def splitmix(key: np.uint64, counter: np.uint64) -> np.uint64:
    """The 64 bits at position `counter` of the SplitMix64 stream that starts from `key`."""
    z = key + (counter + np.uint64(1)) * GOLDEN
    for shift, factor in MIXING:
        z = (z ^ (z >> shift)) * factor
    return z


@exact
def _fill(key: np.uint64, rows: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    size = out.shape[1]
    words = np.empty((size + 3) // 4, np.uint64)
    levels = words.view(np.uint16)
    for i in range(len(rows)):
        stream, row = splitmix(key, rows[i]), out[i]
        for j in range(len(words)):
            words[j] = splitmix(stream, np.uint64(j))
        for j in range(size):
            row[j] = table[levels[j]]
