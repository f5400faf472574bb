"""Compiles an environment's functions so that they stay inside arrays, and give Python's result or else fail.

Numba's `boundscheck` covers indices, but `a += b` and `np.add(b, c, a)` read past the end of a `b` that is smaller than
`a`, and `a[1:] += a[:-1]` reads what it has just written. Its integers have 64 bits and stay whole, so `2 ** -1`,
`7 // 0` and `10 ** 20` give numbers that Python would not.
"""

import operator
from typing import Any

import numpy as np
from numba import njit, types
from numba.core import cgutils, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.imputils import impl_ret_borrowed
from numba.core.ir_utils import build_definitions, find_callname, guard
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import IRProcessing
from numba.extending import intrinsic, register_jitable

from tropism.envs.compiled.functions import place

_OVERFLOW = "a whole number has outgrown the 64 bits that compiled code has. Make it a float, as in `2.0`."
_NEGATIVE_POWER = "a whole number has a negative power, which compiled code rounds to 0. Make it a float, as in `2.0`."
_WITH_OVERFLOW = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_POWERS = (operator.pow, pow)

_COMPLAINTS: list[str] = [""]  # one for each check that has been compiled
_FAILED = np.zeros(1, np.int64)  # compiled code writes the number of its complaint here


def last_complaint() -> str:
    """Why the latest failed check failed, and its line. It is given once."""
    complaint, _FAILED[0] = _COMPLAINTS[_FAILED[0]], 0
    return complaint


_Mixin: Any = object  # for the `Lower` of the CPU, or of CUDA


class CheckingShapes(_Mixin):
    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op == "inplace_binop":
            self.check_fit(expr.lhs, [expr.rhs])
        elif expr.op == "call" and isinstance(ufunc := getattr(self.typeof(expr.func.name), "typing_key", 0), np.ufunc):
            for output in expr.args[ufunc.nin :]:
                self.check_fit(output, expr.args[: ufunc.nin])
        return super().lower_expr(resty, expr)

    def check_fit(self, output: Any, inputs: list[Any]) -> None:
        builder = self.builder
        for given in inputs:
            for size, room in zip(reversed(self.shape(given)), reversed(self.shape(output))):
                differs, is_not_one = (builder.icmp_signed("!=", size, other) for other in (room, size.type(1)))
                with cgutils.if_unlikely(builder, builder.and_(differs, is_not_one)):
                    self.return_exception(ValueError, ("operands could not be broadcast together",), loc=self.loc)

    def shape(self, variable: Any) -> list[Any]:
        kind = self.typeof(variable.name)
        if not isinstance(kind, types.Array):
            return []
        array = self.context.make_array(kind)(self.context, self.builder, self.loadvar(variable.name))
        return cgutils.unpack_tuple(self.builder, array.shape)


class CheckingIntegers(CheckingShapes):
    """For a user's functions alone. These checks hold an address, which code cached on disk cannot."""

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if resty == types.int64 and expr.op in ("binop", "inplace_binop"):
            self._check(expr.fn if expr.op == "binop" else expr.immutable_fn, expr.lhs, expr.rhs)
        elif resty == types.int64 and expr.op == "call" and len(expr.args) == 2:
            self._check(getattr(self.typeof(expr.func.name), "typing_key", None), *expr.args)
        return super().lower_expr(resty, expr)

    def _check(self, operation: Any, *operands: Any) -> None:
        kinds, builder = [self.typeof(each.name) for each in operands], self.builder
        if not all(isinstance(kind, types.Integer) for kind in kinds):
            return
        values = [self.loadvar(each.name) for each in operands]
        left, right = (self.context.cast(builder, value, kind, types.int64) for value, kind in zip(values, kinds))
        zero = right.type(0)
        if operation in _WITH_OVERFLOW:
            result = getattr(builder, f"{_WITH_OVERFLOW[operation]}_with_overflow")(left, right)
            self.fail_if(builder.extract_value(result, 1), _OVERFLOW)
        elif operation in (operator.floordiv, operator.mod):
            self.fail_if(builder.icmp_signed("==", right, zero), "a whole number is divided by zero.")
        elif operation in _POWERS:
            is_fraction = builder.icmp_unsigned(">", builder.add(left, left.type(1)), left.type(2))  # not -1, 0 or 1
            self.fail_if(builder.and_(builder.icmp_signed("<", right, zero), is_fraction), _NEGATIVE_POWER)
            self.fail_if(self._holds(_power_overflows, left, right), _OVERFLOW)
        elif operation is operator.lshift:
            self.fail_if(self._holds(_shift_overflows, left, right), _OVERFLOW)

    def _holds(self, test: Any, *integers: Any) -> Any:
        return self.context.compile_internal(self.builder, test, types.boolean(types.int64, types.int64), integers)

    def fail_if(self, condition: Any, cause: str) -> None:
        _COMPLAINTS.append(cause + place(self.loc.filename, self.loc.line))
        with cgutils.if_unlikely(self.builder, condition):
            number = cgutils.intp_t(len(_COMPLAINTS) - 1)
            address = self.builder.inttoptr(cgutils.intp_t(_FAILED.ctypes.data), number.type.as_pointer())
            self.builder.store(number, address)
            self.return_exception(ArithmeticError, (cause,), loc=self.loc)


def _power_overflows(base: int, exponent: int) -> bool:
    return abs(float(base)) ** exponent >= 2.0**63


def _shift_overflows(value: int, bits: int) -> bool:
    return bits < 0 or (value != 0 and (bits > 62 or value << bits >> bits != value))


@register_jitable
def _extent(array: Any) -> tuple[Any, Any]:
    first = last = np.int64(array.ctypes.data)
    for axis in range(array.ndim):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        first, last = first + min(reach, 0), last + max(reach, 0)
    return first, last


def _copy_if_overlapping(given: Any, output: Any) -> Any:
    (first, last), (lowest, highest) = _extent(given), _extent(output)
    if first <= highest and lowest <= last:
        return given.copy()
    return given


@intrinsic
def _apart_from(_: Any, given: Any, output: Any) -> Any:
    """`given`, or a copy of it if writing to `output` could change it."""
    arrays = all(isinstance(kind, types.Array) and kind.ndim for kind in (given, output))
    if arrays and given.mutable and given.dtype == output.dtype:
        result = given if given.layout == "C" else given.copy(layout="A")

        def copy(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return context.compile_internal(builder, _copy_if_overlapping, signature, values)

        return result(given, output), copy
    return given(given, output), lambda context, builder, _, values: impl_ret_borrowed(
        context, builder, given, values[0]
    )


@register_pass(mutates_CFG=False, analysis_only=False)
class _CopyOverlaps(FunctionPass):
    """Turns `a += b` into `a += _apart_from(b, a)`, and likewise for a ufunc that is given its output."""

    _name = "tropism_copy_overlaps"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            statements, block.body = block.body, []
            for statement in statements:
                expr = getattr(statement, "value", None)
                if isinstance(expr, ir.Expr) and expr.op == "inplace_binop":
                    expr.rhs = _guarded(block, expr.rhs, expr.lhs)
                elif isinstance(expr, ir.Expr) and expr.op == "call" and (inputs := _ufunc_inputs(state, expr)):
                    guarded = [_guarded(block, given, expr.args[inputs]) for given in expr.args[:inputs]]
                    expr.args = [*guarded, *expr.args[inputs:]]
                block.body.append(statement)
        state.func_ir._definitions = build_definitions(state.func_ir.blocks)
        return True


def _ufunc_inputs(state: Any, call: Any) -> int:
    """How many inputs a call has, if it is of a ufunc and is also given an output. Otherwise 0."""
    found = guard(find_callname, state.func_ir, call)
    ufunc = getattr(np, found[0], None) if found and found[1:] == ("numpy",) else None
    return ufunc.nin if isinstance(ufunc, np.ufunc) and len(call.args) > ufunc.nin else 0


def _guarded(block: Any, given: Any, output: Any) -> Any:
    where = given.loc
    function, result = (block.scope.redefine(name, where) for name in ("$apart_from", "$apart"))
    block.body.append(ir.Assign(ir.Global("_apart_from", _apart_from, where), function, where))
    block.body.append(ir.Assign(ir.Expr.call(function, [given, output], (), where), result, where))
    return result


def _compiler(checks: type, *passes: Any) -> type[CompilerBase]:
    members = {"_name": f"tropism_{checks.__name__}", "lowering_class": type("Checking", (checks, Lower), {})}
    lower = register_pass(mutates_CFG=True, analysis_only=False)(type("Lowering", (NativeLowering,), members))

    class Compiler(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
            manager.passes = [(lower if step is NativeLowering else step, text) for step, text in manager.passes]
            for step in passes:
                manager.add_pass_after(step, IRProcessing)
            manager.finalize()
            return [manager]

    return Compiler


_BUILT_IN, _USERS = _compiler(CheckingShapes), _compiler(CheckingIntegers, _CopyOverlaps)


def checked(function: Any, built_in: bool) -> Any:
    """Inlined, it sees the driver's constant sizes. Python never calls it, so it needs no wrapper."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    pipeline = _BUILT_IN if built_in else _USERS
    return njit(function, boundscheck=True, error_model="numpy", pipeline_class=pipeline, **options)
