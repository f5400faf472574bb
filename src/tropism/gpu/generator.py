"""NumPy's generator in plain 64-bit arithmetic, for a GPU. Its state and its numbers are those of `kernels/pcg.py`.

So an episode is the same on either device, a GPU's steps can be checked on the CPU, and a checkpoint suits both.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.np.random import _constants as ziggurat
from numpy import int64, uint64

_ZERO, _ONE, _HALF, _LOW = uint64(0), uint64(1), uint64(32), uint64(0xFFFFFFFF)
_MULTIPLIER = uint64(0x4385DF649FCCF645), uint64(0x2360ED051FC65DA4)  # a 128-bit number is its low and high words
_WIDTHS, _LIMITS, _HEIGHTS = ziggurat.wi_double, ziggurat.ki_double, ziggurat.fi_double
_TAIL = ziggurat.ziggurat_nor_r


def _high_word(a: Any, b: Any) -> Any:
    """Of the product of two words."""
    middle = (a >> _HALF) * (b & _LOW) + ((a & _LOW) * (b & _LOW) >> _HALF)
    return (a >> _HALF) * (b >> _HALF) + (middle >> _HALF) + ((a & _LOW) * (b >> _HALF) + (middle & _LOW) >> _HALF)


def _add_to_state(words: Any, low: Any, high: Any) -> None:
    total = uint64(words[0]) + low
    words[0], words[1] = int64(total), int64(uint64(words[1]) + high + uint64(total < low))


def _next_uint64(words: Any) -> Any:
    low, high = uint64(words[0]), uint64(words[1])
    words[0], words[1] = words[2], words[3]
    carried = _high_word(low, _MULTIPLIER[0]) + low * _MULTIPLIER[1] + high * _MULTIPLIER[0]
    _add_to_state(words, low * _MULTIPLIER[0], carried)
    folded, turn = uint64(words[0]) ^ uint64(words[1]), uint64(words[1]) >> uint64(58)
    return folded >> turn | folded << (_ZERO - turn & uint64(63))


def _next_uint32(words: Any) -> Any:
    left_over, words[4] = uint64(words[4]), 0
    if left_over:
        return left_over & _LOW
    bits = _next_uint64(words)
    words[4] = int64(bits >> _HALF | _ONE << _HALF)
    return bits & _LOW


def _uniform(words: Any) -> float:
    return (_next_uint64(words) >> uint64(11)) * 2.0**-53


def _normal(words: Any) -> float:
    """By the ziggurat method (Marsaglia and Tsang 2000), with NumPy's tables."""
    while True:
        bits = _next_uint64(words)
        layer, size = int64(bits & uint64(0xFF)), bits >> uint64(9) & uint64(2**52 - 1)
        x = size * (-_WIDTHS[layer] if bits >> uint64(8) & _ONE else _WIDTHS[layer])
        if size < _LIMITS[layer]:
            return x
        while layer == 0:
            beyond = -math.log1p(-_uniform(words)) / _TAIL
            if -2 * math.log1p(-_uniform(words)) > beyond * beyond:
                return -(_TAIL + beyond) if size >> uint64(8) & _ONE else _TAIL + beyond
        if (_HEIGHTS[layer - 1] - _HEIGHTS[layer]) * _uniform(words) + _HEIGHTS[layer] < math.exp(-0.5 * x * x):
            return x


def _below(words: Any, count: Any) -> Any:
    """A whole number under `count`, without bias (Lemire 2019)."""
    while count > _ONE << _HALF:
        bits = _next_uint64(words)
        if bits * count >= (_ZERO - count) % count:
            return _high_word(bits, count)
    while count > _ONE:
        product = _next_uint32(words) * count
        if product & _LOW >= (_ONE << _HALF) % count:
            return product >> _HALF
    return _ZERO


class Generator(NamedTuple):
    words: np.ndarray  # int64 [pcg.WORDS]

    def random(self) -> float:
        return _uniform(self.words)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * _uniform(self.words)

    def standard_normal(self) -> float:
        return _normal(self.words)

    def normal(self, loc: float = 0.0, scale: float = 1.0) -> float:
        return loc + scale * _normal(self.words)

    def integers(self, low: int, high: int) -> Any:
        if high <= low:
            raise ValueError("low >= high")
        return low + int64(_below(self.words, uint64(high - low)))


def _hashed(word: Any, key: Any, factor: int) -> tuple[Any, Any]:
    """A 32-bit word under the next key, and that key."""
    following = key * uint64(factor) & _LOW
    word = (word ^ key) * following & _LOW
    return word ^ word >> uint64(16), following


def seed_words(words: Any, seed: int) -> None:
    """Put the words in the state of `np.random.default_rng(seed)`. Until then they hold SeedSequence's pool."""
    key = uint64(0x43B0D7E5)
    for k in range(4):
        word, key = _hashed(uint64(seed) >> uint64(32 * k) & _LOW if k < 2 else _ZERO, key, 0x931E8875)
        words[k] = int64(word)
    for source in range(4):
        for target in range(4):
            if source != target:
                word, key = _hashed(uint64(words[source]), key, 0x931E8875)
                word = uint64(words[target]) * uint64(0xCA01F9DD) - word * uint64(0x4973F715) & _LOW
                words[target] = int64(word ^ word >> uint64(16))
    start_high, key = _two_words(words, 0, uint64(0x8B51F9DD))
    start_low, key = _two_words(words, 2, key)
    high, key = _two_words(words, 0, key)
    low, key = _two_words(words, 2, key)
    words[0] = words[2] = int64(low << _ONE | _ONE)
    words[1] = words[3] = int64(high << _ONE | low >> uint64(63))
    words[4] = 0
    _add_to_state(words, start_low, start_high)
    _next_uint64(words)


def _two_words(pool: Any, first: int, key: Any) -> tuple[Any, Any]:
    low, key = _hashed(uint64(pool[first]), key, 0x58F38DED)
    high, key = _hashed(uint64(pool[first + 1]), key, 0x58F38DED)
    return low | high << _HALF, key
