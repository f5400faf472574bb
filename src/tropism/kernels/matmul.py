"""Products of small float32 matrices, a register-sized block at a time.

BLAS first copies both operands into a packed layout, which at these sizes takes as long as the arithmetic, and its
builds often leave AVX-512 unused. Numba cannot be told to keep a block in registers, so the two innermost steps are
written as LLVM vector code, which LLVM lowers to whatever the processor has.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32

from tropism.kernels.jit import lean, reduction

_FLOAT, _INT, _BIT = ir.FloatType(), ir.IntType(32), ir.IntType(1)
_AVX512 = binding.get_process_triple().startswith("x86") and binding.get_host_cpu_features().get("avx512f", False)
_WIDE, _NARROW = (64, 16) if _AVX512 else (16, 8)  # columns in a block, for as many accumulators as there are registers
_WIDE_ROWS, _NARROW_ROWS = 4 if _AVX512 else 6, 8
_SQUARE = 8
SET: Any = np.bool_(False)
ADD: Any = np.bool_(True)
"""For `multiply`. Numba would compile it once more for each of Python's own True and False."""


class _Matrix:
    """Emits code that reads and writes a two-dimensional array."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.data = builder, builder.bitcast(array.data, ir.IntType(8).as_pointer())
        self.shape, self.strides = (cgutils.unpack_tuple(builder, field) for field in (array.shape, array.strides))

    def at(self, row: Any, column: Any, kind: ir.Type) -> Any:
        builder = self.builder
        offset = builder.add(builder.mul(row, self.strides[0]), builder.mul(column, self.strides[1]))
        return builder.bitcast(builder.gep(self.data, [offset]), kind.as_pointer())

    def load(self, row: Any, column: Any, kind: ir.VectorType, mask: Any = None) -> Any:
        if mask is None:
            return self.builder.load(self.at(row, column, kind), align=4)
        arguments = self.at(row, column, kind), _INT(4), mask, kind(None)
        return _call(self.builder, f"llvm.masked.load.v{kind.count}f32.p0", kind, *arguments)

    def store(self, row: Any, column: Any, value: Any, mask: Any = None) -> None:
        if mask is None:
            self.builder.store(value, self.at(row, column, value.type), align=4)
        else:
            arguments = value, self.at(row, column, value.type), _INT(4), mask
            _call(self.builder, f"llvm.masked.store.v{value.type.count}f32.p0", ir.VoidType(), *arguments)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _lanes(indices: Any) -> ir.Constant:
    return ir.VectorType(_INT, len(indices))([_INT(index) for index in indices])


def _broadcast(builder: ir.IRBuilder, scalar: Any, width: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, _INT(0))
    return builder.shuffle_vector(vector, vector, _lanes([0] * width))


def _block_product(rows: int, width: int, ragged: bool) -> Any:
    """A function that sets, or adds to, the block of c = a @ b at (i, j). If `ragged`, it may overhang c's columns."""
    vector = ir.VectorType(_FLOAT, width)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        a, b, c = (_Matrix(context, builder, *pair) for pair in zip(signature.args[:3], arguments))
        i, j, add = arguments[3:]
        # Rows past the end repeat the last one, and so store the same numbers to it again.
        last = builder.sub(c.shape[0], i.type(1))
        block = [builder.add(i, i.type(r)) for r in range(rows)]
        block = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in block]
        left = _broadcast(builder, builder.trunc(builder.sub(c.shape[1], j), _INT), width)
        mask = builder.icmp_signed("<", _lanes(range(width)), left) if ragged else None
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in block]
        with builder.if_then(add):
            for row, total in zip(block, sums):
                builder.store(c.load(row, j, vector, mask), total)
        with cgutils.for_range(builder, a.shape[1]) as loop:
            right = b.load(loop.index, j, vector, mask)
            for row, total in zip(block, sums):
                factor = _broadcast(builder, builder.load(a.at(row, loop.index, _FLOAT)), width)
                terms = factor, right, builder.load(total)
                builder.store(_call(builder, f"llvm.fmuladd.v{width}f32", vector, *terms), total)
        for row, total in zip(block, sums):
            c.store(row, j, builder.load(total), mask)

    @intrinsic
    def block_product(_: Any, a: Any, b: Any, c: Any, i: Any, j: Any, add: Any) -> Any:
        return types.void(a, b, c, types.intp, types.intp, types.boolean), emit

    return block_product


_wide_block = _block_product(_WIDE_ROWS, _WIDE, ragged=False)
_narrow_block = _block_product(_NARROW_ROWS, _NARROW, ragged=True)


@intrinsic
def _transpose_square(_: Any, source: Any, target: Any, i: Any, j: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        source, target = (_Matrix(context, builder, *pair) for pair in zip(signature.args[:2], arguments))
        (i, j), n = arguments[2:], _SQUARE
        lines = [source.load(builder.add(i, i.type(r)), j, ir.VectorType(_FLOAT, n)) for r in range(n)]
        halves = [_lanes([start + k // 2 + k % 2 * n for k in range(n)]) for start in (0, n // 2)]
        for _ in range(3):  # three perfect shuffles transpose eight lines
            lines = [builder.shuffle_vector(x, y, half) for x, y in zip(lines, lines[n // 2 :]) for half in halves]
        for r, line in enumerate(lines):
            target.store(builder.add(j, j.type(r)), i, line)

    return types.void(source, target, types.intp, types.intp), emit


@lean
def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """c = a @ b, or c += a @ b if `add`. `a` may have any strides; the rows of `b` and `c` must be contiguous."""
    rows, columns = c.shape
    whole = columns - columns % _WIDE
    for j in range(0, whole, _WIDE):
        for i in range(0, rows, _WIDE_ROWS):
            _wide_block(a, b, c, i, j, add)
    for j in range(whole, columns, _NARROW):
        for i in range(0, rows, _NARROW_ROWS):
            _narrow_block(a, b, c, i, j, add)


@lean
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    rows, columns = source.shape
    whole_rows, whole_columns = rows - rows % _SQUARE, columns - columns % _SQUARE
    for j in range(0, whole_columns, _SQUARE):
        for i in range(0, whole_rows, _SQUARE):
            _transpose_square(source, target, i, j)  # type: ignore[call-arg]  # Numba supplies the first argument
    for j in range(0 if whole_rows < rows else whole_columns, columns):
        for i in range(whole_rows if j < whole_columns else 0, rows):
            target[j, i] = source[i, j]


@reduction
def inner_of_rows(a: np.ndarray, i: int, b: np.ndarray, j: int) -> float32:
    result = float32(0)
    for k in range(a.shape[1]):
        result += a[i, k] * b[j, k]
    return result


@lean
def multiply_transposed(a: np.ndarray, b: np.ndarray, c: np.ndarray, spare: np.ndarray) -> None:
    """c = a @ b.T, for contiguous matrices. `spare` has the shape of b.T, and is overwritten."""
    if min(c.shape) <= 2:
        for i in range(c.shape[0]):
            for j in range(c.shape[1]):
                c[i, j] = inner_of_rows(a, i, b, j)
    else:
        transpose(b, spare)
        multiply(a, spare, c, SET)
