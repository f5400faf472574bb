"""ATen's operations in terms of primitives and of one another. Each has ATen's name and arguments.

A rule that does not take the arguments that it is given, or whose `need` is not met, leaves that use to PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tropism.capture.primitives import NoRule, Primitives, as_tensor, need
from tropism.kernels.formulas import FORMULAS

Dims = Sequence[int] | int | None
_LARGEST = torch.finfo(torch.float32).max
_GELU = math.sqrt(2 / math.pi), 0.044715  # in its approximation by a tanh

SHORT: dict[str, Callable[..., Any]] = {
    # Arithmetic
    "add": lambda t, a, b, alpha=1: t.each("add", a, t.scaled(b, alpha)),
    "sub": lambda t, a, b, alpha=1: t.each("sub", a, t.scaled(b, alpha)),
    "rsub": lambda t, a, b, alpha=1: t.sub(b, a, alpha),
    "scaled": lambda t, x, factor: x if not isinstance(factor, Tensor) and factor == 1 else t.mul(x, factor),
    "neg": lambda t, x: t.mul(x, -1),
    "reciprocal": lambda t, x: t.div(1, x),
    "rsqrt": lambda t, x: t.div(1, t.sqrt(x)),
    "sign": lambda t, x: t.sub(t.lt(0, x), t.lt(x, 0)),
    "sgn": lambda t, x: t.sign(x),
    "ceil": lambda t, x: t.neg(t.floor(t.neg(x))),
    "atanh": lambda t, x: t.mul(t.sub(t.log1p(x), t.log1p(t.neg(x))), 0.5),
    "log2": lambda t, x: t.mul(t.log(x), 1 / math.log(2)),
    "lerp": lambda t, a, b, weight: t.add(t.mul(t.sub(b, a), weight), a),
    "addcmul": lambda t, a, b, c, value=1: t.add(a, t.mul(b, c), value),
    "addcdiv": lambda t, a, b, c, value=1: t.add(a, t.div(b, c), value),
    "clamp_min": lambda t, x, low: t.maximum(x, low),
    "clamp_max": lambda t, x, high: t.minimum(x, high),
    # Truth
    "gt": lambda t, a, b: t.lt(b, a),
    "ge": lambda t, a, b: t.le(b, a),
    "ne": lambda t, a, b: t.eq(t.eq(a, b), 0),
    "isnan": lambda t, x: t.ne(x, x),
    "isinf": lambda t, x: t.eq(t.abs(x), math.inf),
    "logical_not": lambda t, x: t.eq(x, 0),
    "logical_and": lambda t, a, b: t.where(a, t.where(b, 1, 0), 0),
    "logical_or": lambda t, a, b: t.where(a, 1, t.where(b, 1, 0)),
    "bitwise_not": lambda t, x: t.eq(x, 0),
    "bitwise_and": lambda t, a, b: t.mul(a, b),
    "bitwise_or": lambda t, a, b: t.maximum(a, b),
    "bitwise_xor": lambda t, a, b: t.ne(a, b),
    "masked_fill": lambda t, x, mask, value: t.where(mask, value, x),
    "any": lambda t, x, dims=None, keepdim=False: t.lt(0, t.sum(t.ne(x, 0), dims, keepdim)),
    "all": lambda t, x, dims=None, keepdim=False: t.eq(t.sum(t.eq(x, 0), dims, keepdim), 0),
    # Activations
    "hardtanh": lambda t, x, low=-1, high=1: t.clamp(x, low, high),
    "hardtanh_backward": lambda t, d, x, low, high: t.where(t.mul(t.lt(low, x), t.lt(x, high)), d, 0),
    "hardsigmoid": lambda t, x: t.clamp(t.add(t.mul(x, 1 / 6), 0.5), 0, 1),
    "hardsigmoid_backward": lambda t, d, x: t.where(t.lt(t.abs(x), 3), t.mul(d, 1 / 6), 0),
    "hardswish": lambda t, x: t.mul(t.hardsigmoid(x), x),
    "hardswish_backward": lambda t, d, x: t.add(t.mul(d, t.hardsigmoid(x)), t.hardsigmoid_backward(t.mul(d, x), x)),
    "leaky_relu": lambda t, x, slope=0.01: t.each("leaky_relu", x, slope),
    "leaky_relu_backward": lambda t, d, x, slope, _: t.each("leaky_relu_backward", d, x, slope),
    "prelu_kernel": lambda t, x, slope: t.each("leaky_relu", x, slope),
    "prelu_kernel_backward": lambda t, d, x, a: (t.leaky_relu_backward(d, x, a, False), t.mul(d, t.minimum(x, 0))),
    "threshold": lambda t, x, level, value: t.where(t.le(x, level), value, x),
    "mish": lambda t, x: t.mul(x, t.tanh(t.softplus(x))),
    "log_sigmoid_forward": lambda t, x: (t.neg(t.softplus(t.neg(x))), t.clone(x)),
    "log_sigmoid_backward": lambda t, d, x, _: t.mul(d, t.sigmoid(t.neg(x))),
    "glu": lambda t, x, dim=-1: t.mul(t.sigmoid(x.chunk(2, dim)[1]), x.chunk(2, dim)[0]),
    "softmax_backward_data": lambda t, d, y, dim, _: t.mul(t.sub(d, t.reduce(t.mul(d, y), dim)), y),
    "log_softmax_backward_data": lambda t, d, y, dim, _: t.add(t.mul(t.exp(y), t.neg(t.reduce(d, dim))), d),
    # Reductions
    "amax": lambda t, x, dims=(), keepdim=False: _kept(t.reduce(x, dims, "maximum", -math.inf), dims, keepdim),
    "amin": lambda t, x, dims=(), keepdim=False: _kept(t.reduce(x, dims, "minimum", math.inf), dims, keepdim),
    "max": lambda t, x, *dim, **keep: (t.amax(x, *dim, **keep), t.argmax(x, *dim, **keep)) if dim else t.amax(x),
    "min": lambda t, x, *dim, **keep: (t.amin(x, *dim, **keep), t.argmin(x, *dim, **keep)) if dim else t.amin(x),
    "argmin": lambda t, x, dim, keepdim=False: t.argmax(t.neg(x), dim, keepdim),
    "var": lambda t, *args, **kwargs: t.var_mean(*args, **kwargs)[0],
    "std": lambda t, *args, **kwargs: t.sqrt(t.var(*args, **kwargs)),
    "norm": lambda t, x, order=2: t.linalg_vector_norm(x, order),
    # Products
    "mm": lambda t, a, b: t.bmm(a[None], b[None])[0],
    "mv": lambda t, a, b: t.mm(a, b[:, None])[:, 0],
    "dot": lambda t, a, b: t.sum(t.mul(a, b)),
    "addmm": lambda t, bias, a, b: t.bmm(a[None], b[None], bias)[0],
    "baddbmm": lambda t, bias, a, b: t.bmm(a, b, bias),
    # Losses. Their `reduction` is 0 for none, 1 for the mean and 2 for the sum
    "reduced": lambda t, x, reduction: (x, t.mean(x), t.sum(x))[reduction],
    "unreduced": lambda t, d, slope, reduction: t.mul(slope, t.scaled(d, 1 / slope.numel() if reduction == 1 else 1)),
    "mse_loss": lambda t, x, y, reduction=1: t.reduced(t.pow(t.sub(x, y), 2), reduction),
    "mse_loss_backward": lambda t, d, x, y, reduction: t.unreduced(t.mul(d, 2), t.sub(x, y), reduction),
    "huber_loss_backward": lambda t, d, x, y, how, delta: t.unreduced(d, t.clamp(t.sub(x, y), -delta, delta), how),
    "smooth_l1_loss": lambda t, x, y, how=1, beta=1.0: t.scaled(t.huber_loss(x, y, how, beta), 1 / beta),
    "smooth_l1_loss_backward": lambda t, d, x, y, how, b: t.huber_loss_backward(t.scaled(d, 1 / b), x, y, how, b),
    # Moving numbers
    "clone": lambda t, x, memory_format=None: t.each("copy", x),
    "zero": lambda t, x: as_tensor(0).expand(x.shape),
    "stack": lambda t, parts, dim=0: t.cat([x.unsqueeze(dim) for x in parts], dim),
    "gather": lambda t, x, dim, index, sparse_grad=False: t.take(x, dim, index),
    "scatter_add": lambda t, x, dim, index, source: t.add_at(x, dim, index, source),
    "index_select": lambda t, x, dim, index: t.take(x, dim, _spread(index, x, dim)),
    "index_add": lambda t, x, dim, index, source: t.add_at(x, dim, _spread(index, x, dim), source),
    "embedding": lambda t, table, index, *_: t.rows(table, index, wraps=False),
    "select_backward": lambda t, d, shape, dim, i: t.slice_backward(d.unsqueeze(dim), shape, dim, i, i + 1 or None, 1),
}


def _kept(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    """A reduction's result, with or without the dimensions that were reduced."""
    return x if keepdim or not x.ndim else x.squeeze(dims if isinstance(dims, int) else tuple(dims or range(x.ndim)))


def _spread(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """Indices [N] as `gather` takes them, to pick along `dim`."""
    need(index.ndim == 1 and x.ndim)
    dim %= x.ndim
    return index[(None,) * dim + (..., *[None] * (x.ndim - dim - 1))].expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])


class Rules(Primitives):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in SHORT:
            return partial(SHORT[name], self)
        if name in FORMULAS:
            return partial(self.each, name)
        raise AttributeError(name)

    # Elementwise

    def clamp(self, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
        if isinstance(low, Tensor) or isinstance(high, Tensor):  # a bound's NaN passes too
            x = x if low is None else self.maximum(x, low)
            return x if high is None else self.minimum(x, high)
        return self.each("clamp", x, -math.inf if low is None else low, math.inf if high is None else high)

    def pow(self, x: Any, power: Any) -> Tensor:
        if not isinstance(x, Tensor):
            need(0 < x != 1)
            return self.exp(self.mul(power, math.log(x)))
        need(not isinstance(power, Tensor) and 2 * abs(power) in (0, 1, 2, 3, 4, 6, 8))
        if power < 0:
            return self.div(1, self.pow(x, -power))
        factors = [x] * int(power) + ([self.sqrt(x)] if power % 1 else [])
        return reduce(self.mul, factors) if len(factors) > 1 else self.clone(*factors or [as_tensor(1).expand(x.shape)])

    def remainder(self, x: Tensor, n: Any) -> Tensor:
        """Of whole numbers."""
        need(isinstance(n, int) and n > 0)
        rest = self.add(self.mul(self.floor(self.div(x, n)), -n), x)
        return self.add(self.mul(self.lt(rest, 0), n), rest)

    def nan_to_num(self, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
        y = self.where(self.eq(x, math.inf), _LARGEST if posinf is None else posinf, x)
        y = self.where(self.eq(x, -math.inf), -_LARGEST if neginf is None else neginf, y)
        return self.where(self.eq(x, x), y, nan or 0)

    def softplus(self, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
        need(threshold >= 20)  # beyond which it is x to rounding anyway
        x = self.scaled(x, beta)
        return self.scaled(self.add(self.relu(x), self.log1p(self.exp(self.neg(self.abs(x))))), 1 / beta)

    def softplus_backward(self, d: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
        need(threshold >= 20)
        return self.mul(d, self.sigmoid(self.scaled(x, beta)))

    def elu(self, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
        below = self.scaled(self.expm1(self.scaled(x, input_scale)), alpha)
        return self.scaled(self.where(self.lt(0, x), x, below), scale)

    def celu(self, x: Tensor, alpha: float = 1) -> Tensor:
        return self.elu(x, alpha, 1, 1 / alpha)

    def elu_backward(self, d: Tensor, alpha: float, scale: float, inward: float, is_result: bool, x: Tensor) -> Tensor:
        below = (
            self.add(x, alpha * scale) if is_result else self.scaled(self.exp(self.scaled(x, inward)), alpha * scale)
        )
        return self.mul(self.where(self.lt(0, x), scale, self.scaled(below, inward)), d)

    def gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.each("gelu", x) if approximate == "none" else self.mul(self._gelu_gate(x), x)

    def gelu_backward(self, d: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
        if approximate == "none":
            return self.each("gelu_backward", d, x)
        gate, (a, b) = self._gelu_gate(x), _GELU
        slope = self.mul(self.add(self.mul(self.mul(x, x), 6 * a * b), 2 * a), x)
        return self.mul(self.add(self.sigmoid_backward(slope, gate), gate), d)

    def _gelu_gate(self, x: Tensor) -> Tensor:
        a, b = _GELU
        return self.sigmoid(self.mul(self.add(self.mul(self.mul(x, x), 2 * a * b), 2 * a), x))

    def mish_backward(self, d: Tensor, x: Tensor) -> Tensor:
        gate = self.tanh(self.softplus(x))
        return self.mul(self.add(self.tanh_backward(self.mul(self.sigmoid(x), x), gate), gate), d)

    def glu_backward(self, d: Tensor, x: Tensor, dim: int) -> Tensor:
        value, gate = x.chunk(2, dim)
        gate = self.sigmoid(gate)
        return self.cat([self.mul(d, gate), self.sigmoid_backward(self.mul(d, value), gate)], dim)

    def huber_loss(self, x: Tensor, y: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
        slope = self.clamp(error := self.sub(x, y), -delta, delta)
        return self.reduced(self.mul(self.sub(error, slope, 0.5), slope), reduction)

    def binary_cross_entropy_with_logits(
        self, x: Tensor, y: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
    ) -> Tensor:
        need(weight is None and pos_weight is None)
        return self.reduced(self.sub(self.softplus(x), self.mul(x, y)), reduction)

    def _chosen(self, x: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor]:
        """For each row of x [N, C], whether it counts, and its target as a one-hot code if it does."""
        need(weight is None and x.ndim == 2)
        counts = self.ne(target, ignored)
        code = self.scatter(as_tensor(0).expand(x.shape), 1, self.mul(target, counts)[:, None], counts[:, None])
        return counts, code

    def nll_loss_forward(self, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple:
        counts, code = self._chosen(x, target, weight, ignored)
        losses, count = self.neg(self.sum(self.where(code, x, 0), [1])), self.sum(counts)
        if not reduction:
            return losses, as_tensor(0)
        return self.div(self.sum(losses), count if reduction == 1 else 1), count

    def nll_loss_backward(self, d: Tensor, x: Tensor, target: Tensor, weight: Any, *arguments: Any) -> Tensor:
        reduction, ignored, count = arguments
        d = self.neg(d[:, None] if not reduction else self.div(d, count) if reduction == 1 else d)
        return self.where(self._chosen(x, target, weight, ignored)[1], d, 0)

    # Reductions

    def sum(self, x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        need(dtype in (None, torch.float32))
        return _kept(self.reduce(x, dims), dims, keepdim)

    def mean(self, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        return self.mul(total := self.sum(x, dims, keepdim), total.numel() / x.numel())

    def var_mean(self, x: Tensor, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> tuple:
        mean = self.mean(x, dims, True)
        squares = self.sum(self.pow(self.sub(x, mean), 2), dims, keepdim)
        count = x.numel() // mean.numel() - (1 if correction is None else correction)
        return self.div(squares, max(count, 0)), _kept(mean, dims, keepdim)

    def linalg_vector_norm(self, x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False) -> Tensor:
        need(order in (1, 2, math.inf))
        if order == 2:
            return self.sqrt(self.sum(self.mul(x, x), dims, keepdim))
        return (self.sum if order == 1 else self.amax)(self.abs(x), dims, keepdim)

    def argmax(self, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        """The first of the largest, or of any NaN."""
        need(x.ndim and dim is not None)
        places = _spread(torch.arange(x.shape[dim], dtype=torch.float32), x, dim)
        is_largest = self.maximum(self.eq(x, self.amax(x, dim, True)), self.isnan(x))
        return self.amin(self.where(is_largest, places, math.inf), [dim], keepdim)

    def logsumexp(self, x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
        peak = self.amax(x, dims, True)
        peak = self.where(self.isinf(peak), 0, peak)
        return _kept(self.add(self.log(self.reduce(self.exp(self.sub(x, peak)), dims)), peak), dims, keepdim)

    def softmax(self, x: Tensor, dim: int, _: bool = False) -> Tensor:
        x = self.exp(self.sub(x, self.amax(x, [dim], True)))
        return self.mul(x, self.div(1, self.reduce(x, [dim])))

    def safe_softmax(self, x: Tensor, dim: int) -> Tensor:
        """Attention's, which gives 0 where everything is masked."""
        x = self.exp(self.sub(x, self.maximum(self.amax(x, [dim], True), -_LARGEST)))
        return self.mul(x, self.div(1, self.maximum(self.reduce(x, [dim]), 1)))

    def log_softmax(self, x: Tensor, dim: int, _: bool = False) -> Tensor:
        x = self.sub(x, self.amax(x, [dim], True))
        return self.sub(x, self.log(self.reduce(self.exp(x), [dim])))

    def cumsum(self, x: Tensor, dim: int) -> Tensor:
        need(x.ndim and x.shape[dim] <= 256)
        out = self.clone(x)
        for k in range(1, x.shape[dim]):
            self.each("copy", self.add(out.narrow(dim, k - 1, 1), out.narrow(dim, k, 1)), out=out.narrow(dim, k, 1))
        return out

    def is_all_true(self, x: Tensor) -> Tensor:
        self.require(x)
        return as_tensor(1)

    # Norms

    def _standardized(self, x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """With its mean, its variance, and 1 over its deviation."""
        centred = self.sub(x, mean := self.mean(x, dims, True))
        scale = self.rsqrt(self.add(var := self.mean(self.mul(centred, centred), dims, True), eps))
        return self.mul(centred, scale), mean, var, scale

    def _through_standardized(self, d: Tensor, y: Tensor, scale: Tensor, dims: Sequence[int]) -> Tensor:
        along, shift = self.neg(self.mean(self.mul(d, y), dims, True)), self.mean(d, dims, True)
        return self.mul(self.sub(self.add(self.mul(y, along), d), shift), scale)

    def _affine(self, y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y = y if weight is None else self.mul(y, weight)
        return y if bias is None else self.add(y, bias)

    def native_layer_norm(self, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple:
        y, mean, _, scale = self._standardized(x, range(-len(shape), 0), eps)
        if self.weights_are_fixed and x.numel() == x.shape[-1] and x.stride(-1) == 1:
            y = self.standardized_row(x, eps)  # the steps above are then dropped, unless something reads them
        return self._affine(y, weight, bias), mean, scale

    def native_layer_norm_backward(
        self, d: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
    ) -> tuple:
        need(rows := range(x.ndim - len(shape)))
        y = self.mul(self.sub(x, mean), scale)
        d_weight, d_bias = self.sum(self.mul(d, y), rows), self.sum(d, rows)
        return (
            self._through_standardized(self._affine(d, weight, None), y, scale, range(-len(shape), 0)),
            d_weight,
            d_bias,
        )

    def native_batch_norm(self, x: Tensor, *arguments: Any) -> tuple:
        *given, training, momentum, eps = arguments
        weight, bias, running_mean, running_var = _by_channel(x, *given)
        if not training:
            y = self.mul(self.sub(x, running_mean), self.rsqrt(self.add(running_var, eps)))
            return self._affine(y, weight, bias), None, None
        y, mean, var, scale = self._standardized(x, [0, *range(2, x.ndim)], eps)
        if running_mean is not None:
            count = x.numel() // x.shape[1]
            self.each("copy", self.lerp(running_mean, mean, momentum), out=running_mean)
            self.each("copy", self.lerp(running_var, self.mul(var, count / (count - 1)), momentum), out=running_var)
        others = [0, *range(2, x.ndim)]
        return self._affine(y, weight, bias), _kept(mean, others, False), _kept(scale, others, False)

    def native_batch_norm_backward(self, d: Tensor, x: Tensor, *arguments: Any) -> tuple:
        *given, training, eps, _ = arguments
        weight, *statistics = _by_channel(x, *given[:1], *(given[3:] if training else given[1:3]))
        mean, scale = statistics if training else (statistics[0], self.rsqrt(self.add(statistics[1], eps)))
        y, others = self.mul(self.sub(x, mean), scale), [0, *range(2, x.ndim)]
        d_weight, d_bias = self.reduce(self.mul(d, y), others), self.reduce(d, others)
        if training:
            share = x.shape[1] / x.numel()
            d = self.sub(self.add(self.mul(y, self.mul(d_weight, -share)), d), self.mul(d_bias, share))
        d = self.mul(d, self._affine(scale, weight, None))
        return d, _kept(d_weight, others, False), _kept(d_bias, others, False)

    def native_group_norm(self, x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple:
        *_, groups, eps = sizes
        grouped = x.unflatten(1, (groups, -1))
        y, mean, _, scale = self._standardized(grouped, others := range(2, grouped.ndim), eps)
        y = self._affine(self.merged(y, 1), *_by_channel(x, weight, bias))
        return y, _kept(mean, others, False), _kept(scale, others, False)

    def native_group_norm_backward(
        self, d: Tensor, x: Tensor, mean: Any, scale: Any, weight: Any, *sizes: Any
    ) -> tuple:
        shape, others = (sizes[-2], -1), [0, *range(2, x.ndim)]
        mean, scale = (each[(..., *[None] * (x.ndim - 1))] for each in (mean, scale))
        y = self.mul(self.sub(x.unflatten(1, shape), mean), scale)
        d_weight, d_bias = self.sum(self.mul(d, self.merged(y, 1)), others), self.sum(d, others)
        d = self._affine(d, *_by_channel(x, weight, None)).unflatten(1, shape)
        return self.merged(self._through_standardized(d, y, scale, range(2, y.ndim)), 1), d_weight, d_bias

    # Moving numbers

    def merged(self, x: Tensor, dim: int) -> Tensor:
        """With `dim` and the next as one dimension."""
        out = self.fresh([*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :]])
        self.each("copy", x, out=out.unflatten(dim, x.shape[dim : dim + 2]))
        return out

    def cat(self, parts: list[Tensor], dim: int = 0) -> Tensor:
        parts = [x for x in parts if x.numel()]
        shape, start = list(parts[0].shape), 0
        shape[dim] = sum(x.shape[dim] for x in parts)
        out = self.fresh(shape, parts)
        for x in parts:
            self.each("copy", x, out=out.narrow(dim, start, x.shape[dim]))
            start += x.shape[dim]
        return out

    def repeat(self, x: Tensor, counts: list[int]) -> Tensor:
        x = x[(None,) * (len(counts) - x.ndim)]
        out = tiles = self.fresh([count * n for count, n in zip(counts, x.shape)])
        for dim in reversed(range(x.ndim)):
            tiles, x = tiles.unflatten(dim, (counts[dim], -1)), x.unsqueeze(dim)
        self.each("copy", x, out=tiles)
        return out

    def constant_pad_nd(self, x: Tensor, pads: list[int], value: float = 0) -> Tensor:
        need(min(pads) >= 0)
        sides = [(0, 0)] * (x.ndim - len(pads) // 2) + [*zip(pads[::2], pads[1::2])][::-1]
        out = self.each("copy", value, out=self.fresh([n + sum(pad) for n, pad in zip(x.shape, sides)], [x]))
        self.each("copy", x, out=out[tuple(slice(pad[0], pad[0] + n) for n, pad in zip(x.shape, sides))])
        return out

    def flip(self, x: Tensor, dims: list[int]) -> Tensor:
        for dim in dims:
            x = self.index_select(x, dim, torch.arange(x.shape[dim] - 1, -1, -1, dtype=torch.float32))
        return self.clone(x)

    def tril(self, x: Tensor, diagonal: int = 0) -> Tensor:
        return self.where(torch.ones(x.shape[-2:], dtype=torch.float32).tril(diagonal), x, 0)

    def triu(self, x: Tensor, diagonal: int = 0) -> Tensor:
        return self.where(torch.ones(x.shape[-2:], dtype=torch.float32).triu(diagonal), x, 0)

    def slice_backward(self, d: Tensor, shape: list[int], dim: int, start: Any, end: Any, step: int) -> Tensor:
        out = self.each("copy", 0, out=self.fresh(shape, [d]))
        self.each("copy", d, out=torch.ops.aten.slice(out, dim, start, end, step))
        return out

    def rows(self, x: Tensor, index: Tensor, wraps: bool) -> Tensor:
        """x[index], for indices of any shape."""
        if not index.ndim:
            return self.rows(x, index[None], wraps)[0]
        shape = *index.shape, *x.shape[1:]
        x = x[(slice(None), *[None] * (index.ndim - 1))].expand(-1, *shape[1:])
        return self.take(x, 0, index[(..., *[None] * (len(shape) - index.ndim))].expand(shape), wraps)

    def index(self, x: Tensor, indices: list[Tensor | None]) -> Tensor:
        given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        first, count = given[0][0], len(given)
        need(given[-1][0] == first + count - 1)
        x = x.movedim(tuple(range(first, first + count)), tuple(range(count)))
        index = given[0][1] if count == 1 else self._flat_index(x, [index for _, index in given])
        if count > 1:
            is_mergeable = all(x.stride(d) == x.stride(d + 1) * x.shape[d + 1] for d in range(count - 1))
            need(is_mergeable or x.dtype == torch.float32)
            x = (x if is_mergeable else self.relaid(x, range(x.ndim), pad=False)).flatten(0, count - 1)
        picked = self.rows(x, index, wraps=True)
        return picked.movedim(tuple(range(index.ndim)), tuple(range(first, first + index.ndim)))

    def _flat_index(self, x: Tensor, indices: list[Tensor]) -> Tensor:
        """Indices of the leading dimensions, as one of them all."""
        flat = as_tensor(0)
        for size, index in zip(x.shape, indices):
            index = self.add(self.mul(self.lt(index, 0), size), index)
            self.require(self.mul(self.le(0, index), self.lt(index, size)))
            flat = self.add(self.mul(flat, size), index)
        return flat

    def index_put(self, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
        """As the gradient of `index` needs it."""
        need(accumulate and all(index is not None and index.ndim == 1 for index in indices))
        count, index = len(indices), self._flat_index(x, indices)
        flat = self.relaid(x, range(x.ndim), pad=False).flatten(0, count - 1)
        spread = _spread(index, flat, 0)
        return self.add_at(flat, 0, spread, values.expand(spread.shape)).unflatten(0, x.shape[:count])

    def embedding_dense_backward(
        self, d: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
    ) -> Tensor:
        need(not by_frequency)
        d, index = (self.relaid(x, range(x.ndim), pad=False) for x in (d, index))
        d, index = d.view(-1, d.shape[-1]), index.view(-1)
        table = self.add_at(blank := as_tensor(0).expand(count, d.shape[1]), 0, _spread(index, blank, 0), d)
        if padding >= 0:
            self.each("copy", 0, out=table[padding])
        return table

    def scatter(self, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
        """One number in each row, as the gradient of `max` and a one-hot code need."""
        need(x.ndim and index.shape == x.narrow(dim, 0, 1).shape)
        self.require(self.mul(self.le(0, index), self.lt(index, x.shape[dim])))
        source = source.as_strided(index.shape, source.stride()) if isinstance(source, Tensor) else source
        return self.where(self.eq(index, _spread(torch.arange(x.shape[dim], dtype=torch.float32), x, dim)), source, x)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """Vectors [C], to go with x [N, C, ...]."""
    return [each if each is None else each[(None, ..., *[None] * (x.ndim - 2))] for each in vectors]


def rule_for(rules: Rules, name: str) -> Callable[..., Any]:
    if name in ("rows", "merged", "scaled", "reduced", "take", "reduce") or not hasattr(rules, name):
        raise NoRule
    return getattr(rules, name)
