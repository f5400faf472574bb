"""Every kind of layer that kernels can run. Each is a forward function and a backward one:

    forward(w, x, y, kept, changed)            fills y [N, out] from x [N, in]
    backward(w, x, y, kept, d, d_x, gradient)  takes d = dL/dy to d_x = dL/dx, and adds dL/dw to `gradient`

`w` and `gradient` begin with the layer's own, in the order of its module's `parameters()`. `kept` is room of its own,
and `changed` says that the weights may have changed since the last call. An empty `gradient` or `d_x` is not wanted.
For a layer that works in place, y is x and d_x is d.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32
from numpy import ndarray as Array

from tropism.kernels import batch_norm, linear, lookup
from tropism.kernels.activations import LEAK, LEAKY_RELU, RELU, TANH, tanh
from tropism.kernels.jit import addressed
from tropism.kernels.vectors import add_rows_to, flat, inner, matrix, total

LINEAR, LAYER_NORM, COPY, LOOKUP, BATCH_NORM = range(LEAKY_RELU + 1, LEAKY_RELU + 6)
"""The nonlinearities come first, and are numbered in `activations`."""
NORM_EPSILON = float32(1e-5)


@addressed
def _tanh(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    values = flat(y)
    for i in range(len(values)):
        values[i] = tanh(values[i])


@addressed
def _through_tanh(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    values, slopes = flat(y), flat(d)
    for i in range(len(values)):
        slopes[i] *= float32(1) - values[i] * values[i]


@addressed
def _relu(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    values = flat(y)
    for i in range(len(values)):
        values[i] = float32(0) if values[i] < 0 else values[i]  # NaN passes through


@addressed
def _through_relu(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    values, slopes = flat(y), flat(d)
    for i in range(len(values)):
        slopes[i] *= float32(1) if values[i] > 0 else float32(0)


@addressed
def _leaky_relu(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    values = flat(y)
    for i in range(len(values)):
        values[i] *= float32(1) if values[i] > 0 else LEAK


@addressed
def _through_leaky_relu(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    values, slopes = flat(y), flat(d)
    for i in range(len(values)):
        slopes[i] *= float32(1) if values[i] > 0 else LEAK


@addressed
def _layer_norm(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    """The weights are a scale and then a shift. It keeps the unit-variance rows, and 1 over each one's deviation."""
    rows, n = y.shape
    shift, unit, inverse_std = w[n:], matrix(kept, 0, rows, n), kept[rows * n :]
    for i in range(rows):
        mean = total(y[i]) / float32(n)
        for j in range(n):
            unit[i, j] = y[i, j] - mean
        scale = float32(1) / np.sqrt(inner(unit[i], unit[i]) / float32(n) + NORM_EPSILON)
        inverse_std[i] = scale
        for j in range(n):
            unit[i, j] *= scale
            y[i, j] = unit[i, j] * w[j] + shift[j]


@addressed
def _through_layer_norm(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    rows, n = d.shape
    unit, inverse_std = matrix(kept, 0, rows, n), kept[rows * n :]
    if len(gradient):
        for i in range(rows):
            for j in range(n):
                gradient[j] += d[i, j] * unit[i, j]
        add_rows_to(gradient[n:], d)
    for i in range(rows):
        for j in range(n):
            d[i, j] *= w[j]
        mean, slope = total(d[i]) / float32(n), inner(d[i], unit[i]) / float32(n)
        for j in range(n):
            d[i, j] = (d[i, j] - mean - unit[i, j] * slope) * inverse_std[i]


@addressed
def _copy(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    source, target = flat(x), flat(y)
    for i in range(len(source)):
        target[i] = source[i]


@addressed
def _through_copy(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    source, target = flat(d), flat(d_x)
    for i in range(len(target)):
        target[i] = source[i]


class Kind(NamedTuple):
    forward: Any
    backward: Any
    in_place: bool = False
    reads_output: bool = False  # whether `backward` reads y, which the next layer then may not overwrite
    room: Callable[[int, int, int], int] = lambda rows, inputs, outputs: 0  # floats in `kept`


KINDS = {
    TANH: Kind(_tanh, _through_tanh, in_place=True, reads_output=True),
    RELU: Kind(_relu, _through_relu, in_place=True, reads_output=True),
    LEAKY_RELU: Kind(_leaky_relu, _through_leaky_relu, in_place=True, reads_output=True),
    LINEAR: Kind(linear.forward, linear.backward, room=linear.room),
    LAYER_NORM: Kind(_layer_norm, _through_layer_norm, in_place=True, room=lambda rows, units, _: rows * (units + 1)),
    COPY: Kind(_copy, _through_copy),
    LOOKUP: Kind(lookup.forward, lookup.backward, room=lookup.room),
    BATCH_NORM: Kind(batch_norm.by_batch, batch_norm.through_batch, in_place=True, room=batch_norm.room),
}
