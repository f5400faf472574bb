"""The first draws of `np.random.default_rng(seed)`, in Numba and without allocating.

NumPy hashes the seed with SeedSequence and feeds the result to PCG64 (O'Neill 2014). Every integer here is a uint64,
and a 128-bit number is a (high, low) pair.
"""

from typing import Any

import numpy as np

from tropism.kernels.jit import exact

U = np.uint64
_WORD = U(0xFFFFFFFF)
_POOL_START, _POOL_FACTOR = U(0x43B0D7E5), U(0x931E8875)
_STATE_START, _STATE_FACTOR = U(0x8B51F9DD), U(0x58F38DED)
_MIX_LEFT, _MIX_RIGHT = U(0xCA01F9DD), U(0x4973F715)
_MULTIPLIER = (U(0x2360ED051FC65DA4), U(0x4385DF649FCCF645))


@exact
def _hash(word: Any, key: Any, factor: Any) -> Any:
    """A 32-bit word's hash, and the key for the next word."""
    following = key * factor & _WORD
    word = (word ^ key) * following & _WORD
    return word ^ word >> U(16), following


@exact
def _mix(word: Any, source: Any, key: Any) -> Any:
    hashed, key = _hash(source, key, _POOL_FACTOR)
    word = _MIX_LEFT * word - _MIX_RIGHT * hashed & _WORD
    return word ^ word >> U(16), key


@exact
def _stir(source: Any, x: Any, y: Any, z: Any, key: Any) -> Any:
    x, key = _mix(x, source, key)
    y, key = _mix(y, source, key)
    z, key = _mix(z, source, key)
    return x, y, z, key


@exact
def _expand(a: Any, b: Any, c: Any, d: Any, key: Any) -> Any:
    """The pool's next 128 bits."""
    a, key = _hash(a, key, _STATE_FACTOR)
    b, key = _hash(b, key, _STATE_FACTOR)
    c, key = _hash(c, key, _STATE_FACTOR)
    d, key = _hash(d, key, _STATE_FACTOR)
    return (b << U(32) | a, d << U(32) | c), key


@exact
def _seed_sequence(seed: Any) -> Any:
    a, key = _hash(seed & _WORD, _POOL_START, _POOL_FACTOR)
    b, key = _hash(seed >> U(32), key, _POOL_FACTOR)
    c, key = _hash(U(0), key, _POOL_FACTOR)
    d, key = _hash(U(0), key, _POOL_FACTOR)
    b, c, d, key = _stir(a, b, c, d, key)
    a, c, d, key = _stir(b, a, c, d, key)
    a, b, d, key = _stir(c, a, b, d, key)
    a, b, c, key = _stir(d, a, b, c, key)
    first, key = _expand(a, b, c, d, _STATE_START)
    second, key = _expand(a, b, c, d, key)
    return first, second


@exact
def _add(x: Any, y: Any) -> Any:
    low = x[1] + y[1]
    return x[0] + y[0] + U(low < x[1]), low


@exact
def _multiply(x: Any, y: Any) -> Any:
    x1, x0, y1, y0 = x[1] >> U(32), x[1] & _WORD, y[1] >> U(32), y[1] & _WORD
    middle = x1 * y0 + (x0 * y0 >> U(32))
    carry = x1 * y1 + (middle >> U(32)) + (x0 * y1 + (middle & _WORD) >> U(32))
    return x[0] * y[1] + x[1] * y[0] + carry, x[1] * y[1]


@exact
def fill_uniform(seed: int, out: np.ndarray) -> None:
    """Fill `out` as `np.random.default_rng(seed).random(len(out))` would."""
    start, stream = _seed_sequence(U(seed))
    increment = (stream[0] << U(1) | stream[1] >> U(63), stream[1] << U(1) | U(1))
    state = _add(_multiply(_add(increment, start), _MULTIPLIER), increment)
    for i in range(len(out)):
        state = _add(_multiply(state, _MULTIPLIER), increment)
        folded, turn = state[0] ^ state[1], state[0] >> U(58)
        bits = folded >> turn | folded << (U(64) - turn & U(63))
        out[i] = (bits >> U(11)) * 2.0**-53
