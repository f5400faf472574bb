"""The linear layer's operation. Its weights are the matrix [out, in], and then the bias."""

import numpy as np

from tropism.kernels.jit import addressed
from tropism.kernels.matmul import ADD, SET, inner_of_rows, multiply, transpose
from tropism.kernels.vectors import add_rows_to, add_to_rows, matrix

_FEW = 2  # outputs, up to which each is an inner product


def room(rows: int, inputs: int, outputs: int) -> int:
    """It keeps its matrix transposed."""
    return inputs * outputs


@addressed
def forward(w: np.ndarray, x: np.ndarray, y: np.ndarray, kept: np.ndarray, changed: bool) -> None:
    """A row's result has the same bits however many rows there are, so workers can share a batch out."""
    inputs, outputs = x.shape[1], y.shape[1]
    weight, transposed = matrix(w, 0, outputs, inputs), matrix(kept, 0, inputs, outputs)
    if outputs <= _FEW:
        for i in range(len(y)):
            for j in range(outputs):
                y[i, j] = inner_of_rows(x, i, weight, j)
    else:
        if changed:
            transpose(weight, transposed)
        multiply(x, transposed, y, SET)
    add_to_rows(y, w[outputs * inputs :])


@addressed
def backward(
    w: np.ndarray, x: np.ndarray, y: np.ndarray, kept: np.ndarray, d: np.ndarray, d_x: np.ndarray, gradient: np.ndarray
) -> None:
    inputs, outputs = x.shape[1], d.shape[1]
    if len(gradient):
        multiply(d.T, x, matrix(gradient, 0, outputs, inputs), ADD)
        add_rows_to(gradient[outputs * inputs :], d)
    if len(d_x):
        multiply(d, matrix(w, 0, outputs, inputs), d_x, SET)
