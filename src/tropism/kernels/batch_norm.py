"""The two operations of `nets/batch_norm.py`: by the batch's statistics, and by the running ones.

The weights are a scale, a shift, the running mean and the running variance. Both work in place, in the same room.
"""

import numpy as np
from numpy import float32
from numpy import ndarray as Array

from tropism.kernels.blocks import add_rows
from tropism.kernels.jit import addressed, inlined
from tropism.kernels.vectors import matrix

EPSILON, MOMENTUM = float32(1e-5), float32(0.03)
_SCALE, _FIRST, _SECOND, _ROWS, _UNIT = range(5)
"""The rows of its room: 1 over each unit's deviation, two sums, the batch's size, and then the standardised batch."""


def room(rows: int, inputs: int, outputs: int) -> int:
    return (_UNIT + rows) * inputs


@inlined
def _start_sums(values: Array, kept: Array) -> None:
    """Make the first sum that of each column of `values`, and the second zero."""
    n = values.shape[1]
    both = kept[_FIRST * n :]
    for j in range(2 * n):
        both[j] = 0
    add_rows(values, matrix(both, 0, 1, n))


@addressed
def by_batch(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    rows, n = y.shape
    shift, running_mean, running_var = w[n:], w[2 * n :], w[3 * n :]
    unit, share = matrix(kept, _UNIT * n, rows, n), float32(1) / float32(rows)
    mean, squares = kept[_FIRST * n :], kept[_SECOND * n :]
    _start_sums(y, kept)
    kept[_ROWS * n] = share
    for j in range(n):
        mean[j] *= share
    for i in range(rows):
        for j in range(n):
            squares[j] += (y[i, j] - mean[j]) * (y[i, j] - mean[j])
    for j in range(n):
        running_mean[j] += MOMENTUM * (mean[j] - running_mean[j])
        running_var[j] += MOMENTUM * (squares[j] * share - running_var[j])
        kept[j] = float32(1) / np.sqrt(squares[j] * share + EPSILON)
    for i in range(rows):
        for j in range(n):
            standard = (y[i, j] - mean[j]) * kept[j]
            unit[i, j], y[i, j] = standard, standard * w[j] + shift[j]


@addressed
def through_batch(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    """It may be given only the first rows of the batch. The others then count as constants."""
    rows, n = d.shape
    unit, share = matrix(kept, _UNIT * n, rows, n), kept[_ROWS * n]
    total, slope = kept[_FIRST * n :], kept[_SECOND * n :]
    _start_sums(d, kept)
    for i in range(rows):
        for j in range(n):
            slope[j] += d[i, j] * unit[i, j]
    for j in range(n if len(gradient) else 0):
        gradient[j] += slope[j]
        gradient[n + j] += total[j]
    for j in range(n):
        total[j], slope[j] = total[j] * share, slope[j] * share
    for i in range(rows):
        for j in range(n):
            d[i, j] = (d[i, j] - total[j] - unit[i, j] * slope[j]) * (w[j] * kept[j])


@addressed
def by_running(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    rows, n = y.shape
    shift, mean, var = w[n:], w[2 * n :], w[3 * n :]
    for j in range(n):
        kept[j] = w[j] / np.sqrt(var[j] + EPSILON)
    for i in range(rows):
        for j in range(n):
            y[i, j] = (y[i, j] - mean[j]) * kept[j] + shift[j]


@addressed
def through_running(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    """Only to the inputs: nothing learns through this operation."""
    for i in range(d.shape[0]):
        for j in range(d.shape[1]):
            d[i, j] *= kept[j]
