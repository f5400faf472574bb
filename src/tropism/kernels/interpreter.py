"""The kernel that replays a tape. It needs no PyTorch.

A program is an int64 array with a row for each instruction: `HEADER` fields, and then for each of four operands an
address and three strides in bytes. The first operand is the result. An instruction works on `batch` matrices.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tropism.kernels.addresses import by_address
from tropism.kernels.blocks import LANES, joined_product
from tropism.kernels.formulas import ARITY, FLOATS, FORMULAS, Vector
from tropism.kernels.jit import inlined, lean
from tropism.kernels.matmul import transposition
from tropism.kernels.simd import FLOAT, INDEX, Matrix, broadcast, call, loop, mask_from, matrices, round_down
from tropism.kernels.vectors import inner, total, vector_at

PRIMITIVES = [
    *FORMULAS,
    "dot",
    "matmul",
    "transpose",
    "move",
    "gather",
    "scatter_add",
    "require",
    "standardize",
    "kernel",
]
DOT, MATMUL, TRANSPOSE, MOVE, GATHER, SCATTER_ADD, REQUIRE, STANDARDIZE, KERNEL = range(len(FORMULAS), len(PRIMITIVES))
FLOAT32, FLOAT64, INT64, INT32, BYTE = range(5)
"""What `move` and `gather` can read. They write float32."""
HEADER = 8
"""The primitive, batch, rows and columns; a size and a step; the type that it reads, or whether a product ends in a
ReLU; and whether negative indices wrap."""
FIELDS = HEADER + 16
_call_kernel, kernel_address = by_address(types.int64[::1])
"""The instruction "kernel" has a function's address in its second field, and calls it with the fields that follow."""
DEPTH = 256  # of a product, taken at once
EXACT = 2**24  # float32 holds every integer up to this


def _along_row(builder: ir.IRBuilder, operands: list[Matrix], i: Any, columns: Any, body: Callable) -> None:
    """Emit `body(j, mask, vectors)` for each vector of row i. An operand whose stride is 0 repeats its one number."""
    starts = []
    for x in operands:
        first, repeats = x.at(i, INDEX(0), FLOAT), builder.icmp_signed("==", x.strides[1], INDEX(0))
        spare = cgutils.alloca_once(builder, FLOATS)
        builder.store(broadcast(builder, builder.load(first), LANES), spare)
        starts.append(builder.select(repeats, builder.bitcast(spare, FLOAT.as_pointer()), first))

    def places(j: Any) -> list[Any]:
        pairs = zip(starts, operands)
        return [cgutils.pointer_add(builder, s, builder.mul(j, x.strides[1]), FLOATS.as_pointer()) for s, x in pairs]

    whole = round_down(builder, columns, LANES)
    with loop(builder, INDEX(0), whole, INDEX(LANES)) as j:
        body(j, None, [Vector(builder, builder.load(p, align=4)) for p in places(j)])
    with builder.if_then(builder.icmp_signed("<", whole, columns)):
        mask = mask_from(builder, whole, columns, LANES)
        load = partial(call, builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS)
        body(whole, mask, [Vector(builder, load(p, ir.IntType(32)(4), mask, FLOATS(None))) for p in places(whole)])


def _emit_formula(builder: ir.IRBuilder, name: str, out: Matrix, operands: list[Matrix]) -> None:
    with loop(builder, INDEX(0), out.shape[0], INDEX(1)) as i:

        def store(j: Any, mask: Any, x: list[Vector]) -> None:
            out.store(i, j, FORMULAS[name](*x).value, mask)

        _along_row(builder, operands[: ARITY[name]], i, out.shape[1], store)


@intrinsic
def _elementwise(_: Any, code: Any, out: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, *arguments: Any) -> None:
        code, out, *operands = matrices(context, builder, *arguments)
        end = builder.append_basic_block()
        switch = builder.switch(code, end)
        for number, name in enumerate(FORMULAS):
            switch.add_case(INDEX(number), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_formula(builder, name, out, operands)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(code, out, a, b, c), emit


@intrinsic
def _row_products(_: Any, out: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, *arguments: Any) -> None:
        out, a, b = matrices(context, builder, *arguments)
        with loop(builder, INDEX(0), out.shape[0], INDEX(1)) as i:
            slots = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(4)]

            def sums() -> list[Vector]:
                return [Vector(builder, builder.load(slot)) for slot in slots]

            def add(j: Any, mask: Any, x: list[Vector]) -> None:
                """The sums take turns, so that no addition waits for the last. Lanes past the end add nothing."""
                first, *others = sums()
                summed = (x[0] * x[1] + first).value
                summed = summed if mask is None else builder.select(mask, summed, first.value)
                for slot, value in zip(slots, [*(each.value for each in others), summed]):
                    builder.store(value, slot)

            _along_row(builder, [a, b], i, out.shape[1], add)
            p, q, r, s = sums()
            summed = call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(-0.0), (p + q + (r + s)).value)
            summed.fastmath.add("reassoc")
            out.store(i, INDEX(0), builder.fadd(out.load(i, INDEX(0), FLOAT), summed))

    return types.void(out, a, b), emit


@intrinsic
def _matrix_at(_: Any, address: Any, rows: Any, columns: Any, row_stride: Any, column_stride: Any) -> Any:
    kind = types.float32[:, :]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        view, data = context.make_array(kind)(context, builder), builder.inttoptr(values[0], FLOAT.as_pointer())
        context.populate_array(view, data=data, shape=values[1:3], strides=values[3:], itemsize=INDEX(4), meminfo=None)
        return view._getvalue()

    return kind(*[types.int64] * 5), emit


@intrinsic
def _program_at(_: Any, address: Any, count: Any) -> Any:
    kind = types.int64[:, ::1]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        view, data = context.make_array(kind)(context, builder), builder.inttoptr(values[0], INDEX.as_pointer())
        shape, strides = [values[1], INDEX(FIELDS)], [INDEX(8 * FIELDS), INDEX(8)]
        context.populate_array(view, data=data, shape=shape, strides=strides, itemsize=INDEX(8), meminfo=None)
        return view._getvalue()

    return kind(types.int64, types.int64), emit


def _pointer_to(kind: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(kind)(types.int64), emit

    return pointer


elementwise: Any = _elementwise
"""`elementwise(code, out, a, b, c)` is out = FORMULAS[code](a, b, c)."""
row_products: Any = _row_products
"""`row_products(out, a, b)` is out[i, 0] += a[i] . b[i], in an order that does not depend on addresses."""
matrix_at: Any = _matrix_at
program_at: Any = _program_at
floats_at, _doubles_at, _longs_at, _ints_at, _bytes_at = (
    _pointer_to(kind) for kind in (types.float32, types.float64, types.int64, types.int32, types.uint8)
)


@inlined
def _move_row(target: int, target_step: int, source: int, source_step: int, count: int, kind: int) -> bool:
    """False if an integer is too large to be exact."""
    if kind == FLOAT32 and target_step == source_step == 4:
        row, given = vector_at(target, count), vector_at(source, count)
        for k in range(count):
            row[k] = given[k]
        return True
    for _ in range(count):
        if kind == FLOAT32:
            value = floats_at(source)[0]
        elif kind == FLOAT64:
            value = np.float32(_doubles_at(source)[0])
        elif kind == BYTE:
            value = np.float32(_bytes_at(source)[0])
        else:
            whole = _longs_at(source)[0] if kind == INT64 else np.int64(_ints_at(source)[0])
            if not -EXACT <= whole <= EXACT:
                return False
            value = np.float32(whole)
        floats_at(target)[0] = value
        target, source = target + target_step, source + source_step
    return True


@inlined
def _standardize(out: np.ndarray, x: np.ndarray, epsilon: float) -> None:
    mean = total(x) / np.float32(len(x))
    for j in range(len(x)):
        out[j] = x[j] - mean
    scale = np.float32(1) / np.sqrt(inner(out, out) / np.float32(len(x)) + epsilon)
    for j in range(len(x)):
        out[j] *= scale


@inlined
def _by_index(line: np.ndarray, out: int, a: int, index: int) -> bool:
    """Gather or scatter one row. An index is below `size`, and moves the source or the target on by `step` bytes."""
    columns, size, step, kind, wraps = line[3], line[4], line[5], line[6], line[7]
    out_step, a_step, index_step = line[HEADER + 3], line[HEADER + 7], line[HEADER + 11]
    offset = size if wraps else 0  # for a negative index
    if index_step and line[0] == SCATTER_ADD:
        for j in range(columns):
            chosen = _checked(index + j * index_step, offset, size)
            if chosen < 0:
                return False
            floats_at(out + j * out_step + chosen * step)[0] += floats_at(a + j * a_step)[0]
    elif index_step and kind == FLOAT32:
        for j in range(columns):
            chosen = _checked(index + j * index_step, offset, size)
            if chosen < 0:
                return False
            floats_at(out + j * out_step)[0] = floats_at(a + j * a_step + chosen * step)[0]
    else:
        run = 1 if index_step else columns  # the columns that share an index
        for j in range(columns if index_step else 1):
            chosen = _checked(index + j * index_step, offset, size)
            if chosen < 0:
                return False
            if line[0] == SCATTER_ADD:
                for k in range(run):
                    floats_at(out + chosen * step + k * out_step)[0] += floats_at(a + k * a_step)[0]
            elif not _move_row(out + j * out_step, out_step, a + j * a_step + chosen * step, a_step, run, kind):
                return False
    return True


@inlined
def _checked(address: int, offset: int, size: int) -> int:
    """The index at an address, or a negative number if it is out of range."""
    index = floats_at(address)[0]
    whole = int(index) if abs(index) <= EXACT else size
    whole += offset if whole < 0 else 0
    return whole if whole < size else -1


@lean
def interpret(program: np.ndarray, base: int) -> int:
    """Run the instructions, with `base` added to every address, and give how many were done.

    It stops at an index that is out of range, an integer that is too large, or a requirement that is not met.
    """
    for number in range(len(program)):
        line = program[number]
        code, rows, columns, size, step = line[0], line[2], line[3], line[4], line[5]
        if code == KERNEL:
            _call_kernel(line[1], (line[2:],))
            continue
        for n in range(line[1]):
            o, a, b, c = HEADER, HEADER + 4, HEADER + 8, HEADER + 12
            at_o, at_a = base + line[o] + n * line[o + 1], base + line[a] + n * line[a + 1]
            at_b, at_c = base + line[b] + n * line[b + 1], base + line[c] + n * line[c + 1]
            out = matrix_at(at_o, rows, columns, line[o + 2], line[o + 3])
            left = matrix_at(at_a, rows, columns, line[a + 2], line[a + 3])
            right = matrix_at(at_b, rows, columns, line[b + 2], line[b + 3])
            if code < DOT:
                elementwise(code, out, left, right, matrix_at(at_c, rows, columns, line[c + 2], line[c + 3]))
            elif code == DOT:
                row_products(out, left, right)
            elif code == MATMUL:  # `size` is the depth, and `step` columns of b stay in the first-level cache
                for k in range(0, size, DEPTH):
                    floor = np.float32(0 if line[6] and k + DEPTH >= size else -np.inf)  # a ReLU
                    at_start, row_step, column_step = (at_o, line[o + 2], 4) if k else (at_c, line[c + 2], line[c + 3])
                    for j in range(0, columns, step):
                        depth, width = min(DEPTH, size - k), min(step, columns - j)
                        left = matrix_at(at_a + k * line[a + 3], rows, depth, line[a + 2], line[a + 3])
                        right = matrix_at(at_b + k * line[b + 2] + 4 * j, depth, width, line[b + 2], 4)
                        start = matrix_at(at_start + column_step * j, rows, width, row_step, column_step)
                        joined_product(left, right, matrix_at(at_o + 4 * j, rows, width, line[o + 2], 4), start, floor)
            elif code == STANDARDIZE:
                _standardize(vector_at(at_o, columns), vector_at(at_a, columns), floats_at(at_b)[0])
            elif code == TRANSPOSE:
                transposition(left.T, out)
            else:
                for i in range(rows):
                    target, source, fine = at_o + i * line[o + 2], at_a + i * line[a + 2], True
                    if code == MOVE:
                        fine = _move_row(target, line[o + 3], source, line[a + 3], columns, line[6])
                    elif code == REQUIRE and line[a + 3] == 4:
                        truths, false = vector_at(source, columns), np.int32(0)
                        for j in range(columns):
                            false |= np.int32(truths[j] == 0)
                        fine = not false
                    elif code == REQUIRE:
                        for j in range(columns):
                            fine &= left[i, j] != 0
                    else:
                        fine = _by_index(line, target, source, at_b + i * line[b + 2])
                    if not fine:
                        return number
    return len(program)
