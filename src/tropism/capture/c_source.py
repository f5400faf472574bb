"""A `OneRow` as C99 statements. In all C text, `$name` stands for a prefix that the caller fills in."""

import math
import textwrap
from typing import Any

import numpy as np
from torch import Tensor

from tropism.capture.one_row import OneRow
from tropism.capture.planner import allocate
from tropism.capture.primitives import Op
from tropism.capture.recording import home
from tropism.capture.schedule import Stage
from tropism.capture.watch import Refused
from tropism.kernels.formulas import ARITY

FORMULAS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "maximum": "fmaxf({0}, {1})",
    "minimum": "fminf({0}, {1})",
    "clamp": "fminf(fmaxf({0}, {1}), {2})",
    "where": "{0} != 0.0f ? {1} : {2}",
    "lt": "(float)({0} < {1})",
    "le": "(float)({0} <= {1})",
    "eq": "(float)({0} == {1})",
    "abs": "fabsf({0})",
    **{name: name + "f({0})" for name in ("floor", "trunc", "sqrt", "sin", "cos", "exp", "expm1", "log", "log1p")},
    "tanh": "tanhf({0})",
    "sigmoid": "1.0f / (1.0f + expf(-{0}))",
    "relu": "fmaxf({0}, 0.0f)",
    "leaky_relu": "{0} > 0.0f ? {0} : {0} * {1}",
    "gelu": "0.5f * {0} * erfcf(-0.70710678f * {0})",
    "silu": "{0} / (1.0f + expf(-{0}))",
}
"""Those of `kernels/formulas.py` that a forward pass can have."""


def literal(value: Any, ctype: str = "float") -> str:
    """The shortest text that C reads as just this number."""
    if not math.isfinite(value):
        return f"({ctype})" + {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(value, "NAN")
    return np.format_float_scientific(np.float32(value)) + "f" if ctype == "float" else repr(float(value))


def table(name: str, values: Any, ctype: str = "float") -> str:
    """The definition of a constant array."""
    words = [literal(number, ctype) + "," for number in np.ravel(values)]
    rows = "\n".join(" ".join(words[first : first + 6]) for first in range(0, len(words), 6))
    return f"\nstatic const {ctype} {name}[{len(words)}] = {{\n{textwrap.indent(rows, '    ')}\n}};"


class CSource:
    """The `statements` read the floats `x` and write `y`, with the help of `work_size` floats in `work`."""

    def __init__(self, program: OneRow) -> None:
        self._program, self._names = program, dict[bytes, str]()
        self.tables: list[str] = []
        self.statements: list[str] = []
        written = {home(op.out) for op in program.running if op.name != "require"} & program.scratch.keys()
        scratch = {buffer: program.scratch[buffer] for buffer in written}
        starts, self.work_size = allocate([Stage(program.running, [])], scratch)
        self._arrays = {buffer: ("work", start) for buffer, start in starts.items()}
        self._arrays |= {home(x): (name, 0) for name, x in zip("xy", program.ends)}
        for op in program.running:
            self._write(op)

    def _write(self, op: Op) -> None:
        """Where a result repeats along a dimension, its loop accumulates there, as the interpreter's does."""
        if op.name == "matmul":
            (a, b, start), (depth, _, has_relu, _) = op.ins, op.extra
            factors = [x.expand(*op.out.shape, depth) for x in (op.out[..., None], a[:, :, None], b.mT[:, None])]
            self._write(Op("copy", op.outs, [start]))
            self._write(Op("dot", factors[:1], factors[1:]))
            if has_relu:
                self._write(Op("relu", op.outs, op.outs))
        elif op.name != "require":
            indices = [f"i{d}" if n > 1 else "0" for d, n in enumerate(op.out.shape)]
            loops = [f"for (int {i} = 0; {i} < {n}; {i}++) " for i, n in zip(indices, op.out.shape) if n > 1]
            self.statements.append("".join(loops) + self._assignment(op, indices))

    def _assignment(self, op: Op, indices: list[str]) -> str:
        if op.name == "gather":
            return f"{self._entry(op.out, indices)} = {self._picked(op.ins[0], op, indices)};"
        if op.name == "scatter_add":
            return f"{self._picked(op.out, op, indices)} += {self._entry(op.ins[0], indices)};"
        out, *operands = (self._entry(x, indices) for x in (op.out, *op.ins))
        if op.name == "dot":
            return f"{out} += {operands[0]} * {operands[1]};"
        return f"{out} = {_formula(op.name, operands)};"

    def _picked(self, x: Tensor, op: Op, indices: list[str]) -> str:
        """The entry of x that an operation's index chooses. One that is out of range gets the nearest."""
        size, step, _, wraps = op.extra
        index = self._entry(op.ins[1], indices)
        index = f"({index} < 0.0f ? {index} + {literal(size)} : {index})" if wraps else index
        choices = x.as_strided([size, *x.shape], [step // x.element_size(), *x.stride()])
        return self._entry(choices, [f"(int)fminf(fmaxf({index}, 0.0f), {literal(size - 1)})", *indices])

    def _entry(self, x: Tensor, indices: list[str]) -> str:
        strides = [stride if n > 1 else 0 for n, stride in zip(x.shape, x.stride())]
        if home(x) in self._arrays:
            name, start = self._arrays[home(x)]
            start += int(x.storage_offset())
        else:
            distinct = tuple(slice(None if stride else 1) for stride in strides)
            values = np.array(self._program.constant(x)[distinct], np.float32, order="C")
            if values.size == 1:
                return f"({literal(values.item())})"
            name, start = self._table(values), 0
            strides = [own // 4 if stride else 0 for stride, own in zip(strides, values.strides)]
        terms = [i if stride == 1 else f"{stride} * {i}" for i, stride in zip(indices, strides) if stride]
        return f"{name}[{' + '.join([str(start), *terms] if start or not terms else terms)}]"

    def _table(self, values: np.ndarray) -> str:
        if values.tobytes() not in self._names:
            name = self._names[values.tobytes()] = f"$name_table{len(self._names)}"
            self.tables.append(table(name, values))
        return self._names[values.tobytes()]


def _formula(name: str, operands: list[str]) -> str:
    """In a joined one, such as "tanh(add)", the inner formula gives the outer one's first operand."""
    outer, _, inner = name.removesuffix(")").partition("(")
    if inner:
        operands = [f"({_formula(inner, operands[: ARITY[inner]])})", *operands[ARITY[inner] :]]
    if outer not in FORMULAS:
        raise Refused(f"it has no C for {outer}")
    return FORMULAS[outer].format(*operands)
