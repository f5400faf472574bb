"""The MLP's forward and backward passes, on a flat float32 vector in the order of the module's `parameters()`:
for each layer the weight [out, in] and the bias, then LayerNorm's scale and shift if it has them.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from tropism.kernels.activations import activate, through_activation
from tropism.kernels.jit import kernel, lean, reduction
from tropism.kernels.matmul import multiply, multiply_transposed

NORM_EPSILON = float32(1e-5)


class Net(NamedTuple):
    weights: np.ndarray
    sizes: np.ndarray  # int64, the input's first
    hidden_layers: int  # how many layers have a nonlinearity
    activation: int
    layer_norm: bool


def workspace_size(net: Net, rows: int) -> int:
    """Floats for each layer's activity (and LayerNorm's), then two rows of gradients and one weight matrix."""
    sizes = net.sizes.tolist()
    largest_matrix = max((a * b for a, b in zip(sizes, sizes[1:])), default=0)  # noqa: RUF007
    return rows * (2 * sum(sizes[1:]) + len(sizes) + 2 * max(sizes)) + largest_matrix


@reduction
def total(x: np.ndarray) -> float32:
    result = float32(0)
    for i in range(len(x)):
        result += x[i]
    return result


@reduction
def inner(x: np.ndarray, y: np.ndarray) -> float32:
    result = float32(0)
    for i in range(len(x)):
        result += x[i] * y[i]
    return result


@kernel
def _matrix(vector: np.ndarray, start: int, rows: int, columns: int) -> np.ndarray:
    return vector[start : start + rows * columns].reshape(rows, columns)


@lean
def add_to_rows(matrix: np.ndarray, vector: np.ndarray) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] += vector[j]


@lean
def add_rows_to(vector: np.ndarray, matrix: np.ndarray) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            vector[j] += matrix[i, j]


@lean
def _layer_norm(z: np.ndarray, affine: np.ndarray, unit: np.ndarray, inverse_std: np.ndarray) -> None:
    """Normalise each row of z in place, and keep the unit-variance rows for the backward pass."""
    n = z.shape[1]
    for i in range(len(z)):
        mean = total(z[i]) / float32(n)
        for j in range(n):
            unit[i, j] = z[i, j] - mean
        scale = float32(1) / np.sqrt(inner(unit[i], unit[i]) / float32(n) + NORM_EPSILON)
        inverse_std[i] = scale
        for j in range(n):
            unit[i, j] *= scale
            z[i, j] = unit[i, j] * affine[0, j] + affine[1, j]


@lean
def _through_layer_norm(d: np.ndarray, scale: np.ndarray, unit: np.ndarray, inverse_std: np.ndarray) -> None:
    n = d.shape[1]
    for i in range(len(d)):
        for j in range(n):
            d[i, j] *= scale[j]
        mean, slope = total(d[i]) / float32(n), inner(d[i], unit[i]) / float32(n)
        for j in range(n):
            d[i, j] = (d[i, j] - mean - unit[i, j] * slope) * inverse_std[i]


@kernel
def forward(net: Net, x: np.ndarray, work: np.ndarray) -> np.ndarray:
    """The output [N, out] for x [N, in]. It lives in `work`, beside what `backward` will need."""
    rows, w, at = len(x), 0, 0  # w walks the weights, and `at` the workspace
    for layer in range(len(net.sizes) - 1):
        inputs, outputs = net.sizes[layer], net.sizes[layer + 1]
        z = _matrix(work, at, rows, outputs)
        multiply_transposed(x, _matrix(net.weights, w, outputs, inputs), z, _matrix(work, at + z.size, inputs, outputs))
        w += outputs * inputs
        add_to_rows(z, net.weights[w : w + outputs])
        w, at = w + outputs, at + z.size
        if layer < net.hidden_layers:
            if net.layer_norm:
                _layer_norm(
                    z, _matrix(net.weights, w, 2, outputs), _matrix(work, at, rows, outputs), work[at + z.size :]
                )
                w, at = w + 2 * outputs, at + z.size + rows
            activate(net.activation, z.reshape(-1))
        x = z
    return x


@kernel
def backward(
    net: Net, x: np.ndarray, work: np.ndarray, d: np.ndarray, gradient: np.ndarray, to_input: bool
) -> np.ndarray:
    """After `forward`, take d = dL/d(output), which is overwritten, back through the layers.

    Adds dL/d(weights) to `gradient` unless that is empty. Returns dL/dx if `to_input`.
    """
    rows, layers, widest = len(x), len(net.sizes) - 1, net.sizes.max()
    normed = net.hidden_layers if net.layer_norm else 0
    at = rows * (net.sizes[1:].sum() + net.sizes[1 : normed + 1].sum() + normed)
    w, spare = len(net.weights), at
    for layer in range(layers - 1, -1, -1):
        inputs, outputs = net.sizes[layer], net.sizes[layer + 1]
        at -= rows * (2 * outputs + 1 if layer < normed else outputs)
        if layer < net.hidden_layers:
            through_activation(net.activation, work[at : at + d.size], d.reshape(-1))
        if layer < normed:
            w -= 2 * outputs
            unit = _matrix(work, at + d.size, rows, outputs)
            if len(gradient):
                d_scale = gradient[w : w + outputs]
                for i in range(rows):
                    for j in range(outputs):
                        d_scale[j] += d[i, j] * unit[i, j]
                add_rows_to(gradient[w + outputs : w + 2 * outputs], d)
            _through_layer_norm(d, net.weights[w : w + outputs], unit, work[at + 2 * d.size :])
        w -= outputs * (inputs + 1)
        if len(gradient):
            below = at - rows * (2 * inputs + 1 if layer - 1 < normed else inputs)
            multiply(
                d.T, _matrix(work, below, rows, inputs) if layer else x, _matrix(gradient, w, outputs, inputs), True
            )
            add_rows_to(gradient[w + outputs * inputs :], d)
        if layer or to_input:
            d_below = _matrix(work, spare + (layer % 2) * rows * widest, rows, inputs)
            multiply(d, _matrix(net.weights, w, outputs, inputs), d_below, False)
            d = d_below
    return d
