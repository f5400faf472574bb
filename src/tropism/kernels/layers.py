"""A network as a list of layer operations. Each kind of layer is a forward function and a backward one.

An operation's weights lie in one flat vector, in the order of its module's `parameters()`, and its gradient in the same
place of another. `fused/layers.py` works out every offset once.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from tropism.kernels.activations import LEAKY_RELU, activate, through_activation
from tropism.kernels.jit import kernel, lean
from tropism.kernels.matmul import multiply, multiply_transposed
from tropism.kernels.vectors import add_rows_to, add_to_rows, inner, matrix, total

LINEAR, LAYER_NORM = range(LEAKY_RELU + 1, LEAKY_RELU + 3)
"""Kinds of operation. The nonlinearities come first, and are numbered in `activations`."""
NORM_EPSILON = float32(1e-5)

OPERATION = np.dtype(
    [
        ("kind", np.int64),
        ("inputs", np.int64),  # units
        ("outputs", np.int64),
        ("weights", np.int64),  # where its own begin
        # Places in the workspace, to be multiplied by the number of rows:
        ("x", np.int64),  # its input, unless it is the first operation
        ("y", np.int64),  # its output, which is `x` where it works in place
        ("kept", np.int64),  # what else its backward function needs
    ]
)


class Net(NamedTuple):
    """Its workspace holds, for each row, `activity` floats and two gradients of `widest`, and then a weight matrix."""

    weights: np.ndarray
    operations: np.ndarray
    activity: int
    widest: int


@lean
def _linear(w: np.ndarray, x: np.ndarray, y: np.ndarray, spare: np.ndarray) -> None:
    """`w` begins with the weight [out, in], and then the bias."""
    inputs, outputs = x.shape[1], y.shape[1]
    multiply_transposed(x, matrix(w, 0, outputs, inputs), y, matrix(spare, 0, inputs, outputs))
    add_to_rows(y, w[outputs * inputs :])


@lean
def _through_linear(w: np.ndarray, x: np.ndarray, d: np.ndarray, gradient: np.ndarray, d_x: np.ndarray) -> None:
    """An empty `gradient` or `d_x` is not wanted."""
    inputs, outputs = x.shape[1], d.shape[1]
    if len(gradient):
        multiply(d.T, x, matrix(gradient, 0, outputs, inputs), True)
        add_rows_to(gradient[outputs * inputs :], d)
    if len(d_x):
        multiply(d, matrix(w, 0, outputs, inputs), d_x, False)


@lean
def _layer_norm(w: np.ndarray, y: np.ndarray, unit: np.ndarray, inverse_std: np.ndarray) -> None:
    """Normalise each row in place, and keep the unit-variance rows. `w` begins with the scale, and then the shift."""
    n = y.shape[1]
    shift = w[n:]
    for i in range(len(y)):
        mean = total(y[i]) / float32(n)
        for j in range(n):
            unit[i, j] = y[i, j] - mean
        scale = float32(1) / np.sqrt(inner(unit[i], unit[i]) / float32(n) + NORM_EPSILON)
        inverse_std[i] = scale
        for j in range(n):
            unit[i, j] *= scale
            y[i, j] = unit[i, j] * w[j] + shift[j]


@lean
def _through_layer_norm(
    w: np.ndarray, unit: np.ndarray, inverse_std: np.ndarray, d: np.ndarray, gradient: np.ndarray
) -> None:
    n = d.shape[1]
    if len(gradient):
        for i in range(len(d)):
            for j in range(n):
                gradient[j] += d[i, j] * unit[i, j]
        add_rows_to(gradient[n:], d)
    for i in range(len(d)):
        for j in range(n):
            d[i, j] *= w[j]
        mean, slope = total(d[i]) / float32(n), inner(d[i], unit[i]) / float32(n)
        for j in range(n):
            d[i, j] = (d[i, j] - mean - unit[i, j] * slope) * inverse_std[i]


@kernel
def forward(net: Net, x: np.ndarray, work: np.ndarray) -> np.ndarray:
    """The output [N, out] for x [N, in]. It lives in `work`, beside what `backward` will need."""
    rows = len(x)
    for op in net.operations:
        w, start, size = net.weights[op.weights :], op.y * rows, op.outputs * rows
        if op.kind == LINEAR:
            y = matrix(work, start, rows, op.outputs)
            _linear(w, x, y, work[net.activity * rows :])
            x = y
            continue
        if op.y != op.x:  # the rest work in place, and the layer before still needs its output
            for i in range(size):
                work[start + i] = work[op.x * rows + i]
            x = matrix(work, start, rows, op.outputs)
        if op.kind == LAYER_NORM:
            _layer_norm(w, x, matrix(work, op.kept * rows, rows, op.outputs), work[op.kept * rows + size :])
        elif op.kind <= LEAKY_RELU:
            activate(op.kind, work[start : start + size])
        else:
            raise NotImplementedError("This kind of layer has no forward function.")
    return x


@kernel
def backward(
    net: Net, x: np.ndarray, work: np.ndarray, d: np.ndarray, gradient: np.ndarray, to_input: bool
) -> np.ndarray:
    """After `forward`, take d = dL/d(output), which is overwritten, back through the layers.

    Adds dL/d(weights) to `gradient` unless that is empty. Returns dL/dx if `to_input`.
    """
    rows, side = len(x), 0  # the two gradients in the workspace take turns
    for index in range(len(net.operations) - 1, -1, -1):
        op = net.operations[index]
        w, own_gradient, size = net.weights[op.weights :], gradient[op.weights :], op.outputs * rows
        if op.kind == LINEAR:
            d_x = matrix(work, (net.activity + side * net.widest) * rows, rows if index or to_input else 0, op.inputs)
            _through_linear(w, matrix(work, op.x * rows, rows, op.inputs) if index else x, d, own_gradient, d_x)
            d, side = d_x, 1 - side
        elif op.kind == LAYER_NORM:
            unit = matrix(work, op.kept * rows, rows, op.outputs)
            _through_layer_norm(w, unit, work[op.kept * rows + size :], d, own_gradient)
        elif op.kind <= LEAKY_RELU:
            through_activation(op.kind, work[op.y * rows : op.y * rows + size], d.reshape(-1))
        else:
            raise NotImplementedError("This kind of layer has no backward function.")
    return d
