"""A `np.random.Generator` for compiled code, whose whole state is a row of an array.

NumPy hashes a seed with SeedSequence and feeds the result to PCG64 (O'Neill 2014). Both are written here in LLVM's
instructions, which have 128-bit integers and take no time to compile. Numba's own `Generator` methods do the rest.
"""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils

from tropism.kernels.jit import instructions

WORDS = 5
"""A generator is this many int64s: two of state, two of increment, and any 32 bits left over from the last draw."""
GENERATOR = typeof(np.random.default_rng(0))

_I32, _I64, _I128 = ir.IntType(32), ir.IntType(64), ir.IntType(128)
_STATE, _INCREMENT, _LEFT_OVER = 0, 2, 4  # places among the words
_PRESENT = 1 << 32  # marks the bits that are left over
_MULTIPLIER = _I128(0x2360ED051FC65DA44385DF649FCCF645)


def as_numpy(words: np.ndarray) -> np.random.Generator:
    """NumPy's own generator in the same state."""
    state, increment = (int.from_bytes(words[at : at + 2].tobytes(), "little") for at in (_STATE, _INCREMENT))
    present, bits = divmod(int(words[_LEFT_OVER]), _PRESENT)
    pcg = np.random.PCG64()
    pcg.state = {
        "bit_generator": "PCG64",
        "state": {"state": state, "inc": increment},
        "has_uint32": present,
        "uinteger": bits,
    }
    return np.random.Generator(pcg)


def _place(b: Any, words: Any, index: int, kind: Any) -> Any:
    return b.bitcast(b.gep(words, [_I64(index)]), kind.as_pointer())


def _hasher(b: Any, key: int, factor: int) -> Callable[[Any], Any]:
    """Hashes 32-bit words, each under the next key."""

    def hashed(word: Any) -> Any:
        nonlocal key
        word = b.xor(word, _I32(key))
        key = key * factor % 2**32
        word = b.mul(word, _I32(key))
        return b.xor(word, b.lshr(word, _I32(16)))

    return hashed


def _seed_sequence(b: Any, seed: Any) -> list[Any]:
    """Two 128-bit numbers from a 64-bit seed."""
    hashed = _hasher(b, 0x43B0D7E5, 0x931E8875)
    pool = [hashed(word) for word in (b.trunc(seed, _I32), b.trunc(b.lshr(seed, _I64(32)), _I32), _I32(0), _I32(0))]
    for source, target in permutations(range(4), 2):
        word = b.sub(b.mul(pool[target], _I32(0xCA01F9DD)), b.mul(hashed(pool[source]), _I32(0x4973F715)))
        pool[target] = b.xor(word, b.lshr(word, _I32(16)))
    hashed, numbers = _hasher(b, 0x8B51F9DD, 0x58F38DED), [_I128(0), _I128(0)]
    for i in range(2):
        for word, shift in zip(pool, (64, 96, 0, 32)):
            numbers[i] = b.or_(numbers[i], b.shl(b.zext(hashed(word), _I128), _I128(shift)))
    return numbers


@instructions
def seed_words(_: Any, words: Any, seed: Any) -> Any:
    """Put the words at a pointer in the state of `np.random.default_rng(seed)`."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        start, stream = _seed_sequence(b, values[1])
        increment = b.or_(b.shl(stream, _I128(1)), _I128(1))
        state = b.add(b.mul(b.add(increment, start), _MULTIPLIER), increment)
        for index, value in ((_STATE, state), (_INCREMENT, increment), (_LEFT_OVER, _I64(0))):
            b.store(value, _place(b, values[0], index, value.type), align=8)
        return context.get_dummy_value()

    return types.none(words, types.int64), emit


def _next_uint64(b: Any, words: Any) -> Any:
    state, increment = (b.load(_place(b, words, at, _I128), align=8) for at in (_STATE, _INCREMENT))
    state = b.add(b.mul(state, _MULTIPLIER), increment)
    b.store(state, _place(b, words, _STATE, _I128), align=8)
    high = b.trunc(b.lshr(state, _I128(64)), _I64)
    folded, turn = b.xor(high, b.trunc(state, _I64)), b.lshr(high, _I64(58))
    return b.or_(b.lshr(folded, turn), b.shl(folded, b.and_(b.neg(turn), _I64(63))))


def _next_uint32(b: Any, words: Any) -> Any:
    place = _place(b, words, _LEFT_OVER, _I64)
    left_over = b.load(place)
    with b.if_then(b.icmp_unsigned("!=", left_over, _I64(0))):
        b.store(_I64(0), place)
        b.ret(b.trunc(left_over, _I32))
    bits = _next_uint64(b, words)
    b.store(b.or_(b.lshr(bits, _I64(32)), _I64(_PRESENT)), place)
    return b.trunc(bits, _I32)


def _next_double(b: Any, words: Any) -> Any:
    return b.fmul(b.uitofp(b.lshr(_next_uint64(b, words), _I64(11)), ir.DoubleType()), ir.DoubleType()(2.0**-53))


@instructions
def generator_at(_: Any, words: Any) -> Any:
    """The generator that draws from the words at a pointer, and moves them on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = cgutils.create_struct_proxy(types.NumPyRandomBitGeneratorType("bit_generator"))(context, builder)
        source.state = source.state_address = builder.ptrtoint(values[0], _I64)
        for draw, result in ((_next_uint64, _I64), (_next_uint32, _I32), (_next_double, ir.DoubleType())):
            name = builder.module.get_unique_name(draw.__name__)
            function = ir.Function(builder.module, ir.FunctionType(result, [_I64]), name)
            function.linkage = "internal"
            body = ir.IRBuilder(function.append_basic_block())
            body.ret(draw(body, body.inttoptr(function.args[0], _I64.as_pointer())))
            setattr(source, f"fnptr{draw.__name__}", builder.ptrtoint(function, _I64))
        generator = cgutils.create_struct_proxy(GENERATOR)(context, builder)
        generator.bit_generator = source._getvalue()
        return generator._getvalue()

    return GENERATOR(words), emit
