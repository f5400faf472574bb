"""The few operations that kernels do, and the layouts that they need.

They work on stand-ins: float32 tensors that are never filled, and say only where numbers will lie. Each result's
layout is chosen afresh, with the batch innermost, so that narrow tensors, norms and softmax all vectorise.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.capture.recording import home
from tropism.kernels import interpreter
from tropism.kernels.blocks import LANES, PANEL, STRIP
from tropism.kernels.formulas import ARITY
from tropism.kernels.interpreter import DEPTH, EXACT
from tropism.kernels.vectors import LINE

READABLE = {
    torch.float32: interpreter.FLOAT32,
    torch.float64: interpreter.FLOAT64,
    torch.int64: interpreter.INT64,
    torch.int32: interpreter.INT32,
    torch.uint8: interpreter.BYTE,
    torch.bool: interpreter.BYTE,
}
ZERO, ONE = torch.zeros(()), torch.ones(())


class NoRule(Exception):
    """This use of an operation is left to PyTorch."""


def need(condition: Any) -> None:
    if not condition:
        raise NoRule


class Op(NamedTuple):
    """A primitive. By the name "call" it is something that Python does, and by "kernel" an `OwnKernel`."""

    name: str
    outs: list[Tensor]  # a primitive has one
    ins: list[Tensor]
    extra: Any = (0, 0, 0, 0)  # the last four fields of an instruction's header, or what is called

    @property
    def out(self) -> Tensor:
        return self.outs[0]


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else ONE if x == 1 else torch.tensor(float(x), dtype=torch.float32)


def inner(x: Tensor) -> int | None:
    """The dimension along which it is contiguous."""
    return next((d for d, (n, stride) in enumerate(zip(x.shape, x.stride())) if n > 1 and stride == 1), None)


def compact(x: Tensor) -> Tensor:
    """Without its broadcasting."""
    return x.as_strided([n if stride else min(n, 1) for n, stride in zip(x.shape, x.stride())], x.stride())


class Primitives:
    def __init__(self, weights_are_fixed: bool = False) -> None:
        """If weights are fixed, laying them out another way costs nothing."""
        self.ops: list[Op] = []
        self.scratch: dict[int, Tensor] = {}  # home: buffer
        self.weights_are_fixed = weights_are_fixed

    def buffer(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        buffer = torch.empty(
            max(1 + sum((n - 1) * stride for n, stride in zip(shape, strides)), 1), dtype=torch.float32
        )
        self.scratch[home(buffer)] = buffer
        return buffer.as_strided(shape, strides)

    def fresh(
        self, shape: Sequence[int], like: Iterable[Tensor] = (), order: Iterable[int] | None = None, pad: bool = True
    ) -> Tensor:
        """A buffer. It follows the largest operand that vectorises, or else has its longest dimension innermost."""
        strides, size = [0] * len(shape), 1
        for d in reversed(list(order_for(shape, like) if order is None else order)):
            if shape[d] > 1 and size % 128 == 0 and pad:  # such rows would compete for a few sets of the cache
                size, pad = size + LINE, False
            strides[d], size = size, size * max(shape[d], 1)
        return self.buffer(shape, strides)

    def relaid(self, x: Tensor, order: Iterable[int], pad: bool = True) -> Tensor:
        return self.each("copy", x, out=self.fresh(x.shape, order=order, pad=pad))

    def _along(self, x: Tensor, dim: int | None) -> Tensor:
        """x, copied if it is neither contiguous nor constant along `dim`."""
        if dim is None or x.stride(dim) <= 1 or x.shape[dim] == 1:
            return x
        order = sorted(range(x.ndim), key=lambda d: (d == dim, -x.stride()[d]))
        return self.relaid(compact(x), order).expand(x.shape)

    def load(self, x: Tensor) -> Tensor:
        """The numbers of a real tensor of another dtype."""
        need(x.dtype in READABLE)
        out = self.fresh(compact(x).shape)
        self.ops.append(Op("move", [out], [compact(x)], (0, 0, READABLE[x.dtype], 0)))
        return out.expand(x.shape)

    def each(self, name: str, *given: Any, out: Tensor | None = None) -> Tensor:
        """An elementwise formula."""
        need(len(given) == ARITY[name])
        operands = [as_tensor(x) for x in given]
        shape = np.broadcast_shapes(*(x.shape for x in operands)) if out is None else out.shape
        operands = [x.expand(shape) for x in operands]
        out = self.fresh(shape, operands) if out is None else out
        self.ops.append(Op(name, [out], operands if name == "copy" else [self._along(x, inner(out)) for x in operands]))
        return out

    def require(self, x: Tensor) -> None:
        """The replay stops unless all of x is true."""
        self.ops.append(Op("require", [compact(x)], [compact(x)]))

    def reduce(self, x: Tensor, dims: Iterable[int] | int | None, name: str = "dot", start: float = 0.0) -> Tensor:
        """Sums, or by a formula's name maxima or minima, keeping the dimensions."""
        reduced = {d % max(x.ndim, 1) for d in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
        shape = [1 if d in reduced else n for d, n in enumerate(x.shape)]
        out = self.each("copy", start, out=self.fresh(shape, [x]))
        across = inner(x) if name == "dot" and inner(x) in reduced else inner(out)
        x, spread = self._along(x, across), out.expand(x.shape)  # the primitive accumulates where `out` repeats
        self.ops.append(Op(name, [spread], [x, ONE.expand(x.shape)] if name == "dot" else [spread, x]))
        return out

    def standardized_row(self, x: Tensor, epsilon: float) -> Tensor:
        """A norm of one contiguous row in one instruction, where it is the number of instructions that costs time."""
        out = self.fresh(x.shape)
        self.ops.append(Op("standardize", [out], [x, as_tensor(epsilon).expand(x.shape)]))
        return out

    def bmm(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        """Rows of b and of the result must be contiguous. Either may be met by transposing the whole product."""
        (batch, m, k), n = a.shape, b.shape[2]
        need(k)
        by_rows = self.weights_are_fixed and n >= LANES and k > 1
        if min(m, n) <= 4 and a.stride(2) == b.stride(1) == 1 and k >= 2 * LANES and not by_rows:
            out = self.fresh((batch, m, n), order=[0, 1, 2] if m <= 4 else [0, 2, 1])
            self.each("copy", 0 if bias is None else bias, out=out)
            spread = [x.expand(batch, m, n, k) for x in (out[..., None], a[:, :, None], b.mT[:, None])]
            self.ops.append(Op("dot", spread[:1], spread[1:]))
            return out

        if by_rows and m <= 2 and n % STRIP:  # whole strips are the faster, so the columns are padded
            bias = None if bias is None else self._in_whole_strips(bias.expand(batch, m, n))
            return self.bmm(a, self._in_whole_strips(b), bias)[..., :n]

        def cost(right: Tensor, rows: int, columns: int) -> float:
            rest = columns % PANEL  # which goes a vector at a time
            products = rows * k * (columns - rest + 1.4 * (rest + -rest % LANES))
            return products + (right.stride(2) != 1 and columns > 1) * 8 * k * columns

        is_layer = home(b) not in self.scratch  # then the batch should be innermost, as the next layer will want it
        flipped = not by_rows and cost(a.mT, n, m) * (0.93 if is_layer or a.stride(1) == 1 else 1.07) < cost(b, m, n)
        if flipped:
            a, b, m, n = b.mT, a.mT, n, m
        if b.stride(2) != 1 and n > 1:
            b = self.relaid(b if b.stride(0) else b[:1], [0, 1, 2]).expand(b.shape)
        out, columns = self.fresh((batch, m, n), order=[0, 1, 2]), max(4096 // min(k, DEPTH) // PANEL, 1) * PANEL
        self.ops.append(Op("matmul", [out], [a, b, ZERO.expand(out.shape)], (k, columns if m > 2 else n, 0, 0)))
        out = out.mT if flipped else out
        return out if bias is None else self.each("add", out, bias)

    def _in_whole_strips(self, x: Tensor) -> Tensor:
        n = x.shape[2]
        wide = self.each("copy", 0, out=self.fresh((*x.shape[:2], n + -n % STRIP), order=[0, 1, 2], pad=False))
        self.each("copy", x, out=wide[..., :n])
        return wide

    def take(self, x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Tensor:
        """PyTorch's `gather`. `x` may be a real tensor of another dtype. If indices `wrap`, they may be negative."""
        need(x.ndim and x.shape[dim] <= EXACT and x.dtype in READABLE)
        by_rows = x.ndim > 1 and x.stride(-1) == 1 and not index.stride(-1) and index.shape[-1] >= LANES
        out, strides = self.fresh(index.shape, [index], range(x.ndim) if by_rows else None), list(x.stride())
        step, strides[dim] = strides[dim] * x.element_size(), 0
        extra = x.shape[dim], step, READABLE[x.dtype], wraps
        self.ops.append(Op("gather", [out], [x.as_strided(index.shape, strides), index], extra))
        return out

    def add_at(self, x: Tensor, dim: int, index: Tensor, source: Tensor, wraps: bool = False) -> Tensor:
        """PyTorch's `scatter_add`."""
        need(x.ndim and x.shape[dim] <= EXACT)
        by_rows = x.ndim == 2 and not index.stride(1)  # as an embedding's gradient is
        out = self.each("copy", x, out=self.fresh(x.shape, [x, source], order=[0, 1] if by_rows else None))
        strides, source = list(out.stride()), source.as_strided(index.shape, source.stride())
        step, strides[dim] = 4 * strides[dim], 0
        spread = out.as_strided(index.shape, strides)
        self.ops.append(Op("scatter_add", [spread], [source, index], (x.shape[dim], step, 0, wraps)))
        return out


def order_for(shape: Sequence[int], like: Iterable[Tensor]) -> list[int]:
    """Dimensions from the outermost to the innermost."""
    guides = [x for x in like if x.ndim == len(shape) and (d := inner(x)) is not None and shape[d] >= LANES]
    guide = max(guides, key=lambda x: compact(x).numel(), default=None)
    if guide is None or (4 * compact(guide).numel() < math.prod(shape) and shape[inner(guide) or 0] < max(shape)):
        return sorted(range(len(shape)), key=shape.__getitem__)
    return sorted(range(len(shape)), key=lambda d: -(guide.stride()[d] or math.inf))
