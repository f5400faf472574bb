"""Adam, Polyak averaging and the normalising of weights, on flat vectors."""

import math
from typing import NamedTuple

import numpy as np
from numba import types
from numpy import float32

from tropism.kernels.addresses import VECTOR, by_address
from tropism.kernels.jit import lean
from tropism.kernels.matmul import inner_of_rows
from tropism.kernels.vectors import inner, matrix

BETAS = (0.9, 0.999)
_TINY = float32(1e-30)  # moments that decay below this become 0: arithmetic on subnormal floats is very slow
_call_find_rows, finder_address = by_address(VECTOR, types.int64[:, ::1], types.int64[:, ::1], types.float64[::1])


class Adam(NamedTuple):
    """A row of a lookup's table moves, and its moments decay, only in a step where it has a gradient."""

    weights: np.ndarray
    gradient: np.ndarray
    moments: np.ndarray  # [2, N]
    stretches: np.ndarray  # [K, 2]: where each parameter but the tables starts and stops, then room for every row
    rates: np.ndarray  # [K]
    steps: np.ndarray  # [1]: how many it has taken
    epsilon: float
    max_norm: float
    tables: np.ndarray  # [tables, 3]: where each starts, its rows, and the address of its marks
    find_rows: int  # the address of `lookup.find_rows`, or 0 with no tables
    found: np.ndarray  # [2]: it leaves here how many stretches are in use, and their gradient's squared norm


@lean
def adam_step(adam: Adam, scale: float) -> float:
    """Clip the gradient's norm, take a step at `scale` times the rates (Kingma and Ba 2015), and zero the gradient.

    Returns the norm before clipping, and leaves the weights alone if that is not finite.
    """
    if adam.find_rows:
        _call_find_rows(adam.find_rows, (adam.gradient, adam.tables, adam.stretches, adam.found))
        count, norm = int(adam.found[0]), math.sqrt(adam.found[1])
    else:
        count, norm = len(adam.rates), math.sqrt(inner(adam.gradient, adam.gradient))
    if not math.isfinite(norm):
        return norm
    adam.steps[0] += 1
    shrink, epsilon = float32(min(1.0, adam.max_norm / (norm + 1e-6))), float32(adam.epsilon)
    keep1, keep2, take1, take2 = float32(BETAS[0]), float32(BETAS[1]), float32(1 - BETAS[0]), float32(1 - BETAS[1])
    unbias = float32(1 / math.sqrt(1 - BETAS[1] ** adam.steps[0]))
    bias = 1 - BETAS[0] ** adam.steps[0]
    for k in range(count):
        rate = float32(scale * adam.rates[k] / bias)
        first, last = adam.stretches[k, 0], adam.stretches[k, 1]
        w, g = adam.weights[first:last], adam.gradient[first:last]
        mean, square = adam.moments[0][first:last], adam.moments[1][first:last]
        for i in range(len(w)):
            clipped = g[i] * shrink
            m = keep1 * mean[i] + take1 * clipped
            v = keep2 * square[i] + take2 * (clipped * clipped)
            mean[i] = m if abs(m) > _TINY else float32(0)
            square[i] = v if v > _TINY else float32(0)
            w[i] -= rate * m / (np.sqrt(v) * unbias + epsilon)
            g[i] = 0
    return norm


@lean
def follow(target: np.ndarray, weights: np.ndarray, tau: float) -> None:
    """Polyak averaging: move `target` a share `tau` of the way to `weights`."""
    for i in range(len(target)):
        target[i] += float32(tau) * (weights[i] - target[i])


@lean
def unit_rows(weights: np.ndarray, matrices: np.ndarray) -> None:
    """Scale each row of some matrices to length 1. `matrices` [K, 3] has where each starts, and its shape."""
    for k in range(len(matrices)):
        rows = matrix(weights, matrices[k, 0], matrices[k, 1], matrices[k, 2])
        for i in range(len(rows)):
            scale = float32(1) / max(np.sqrt(inner_of_rows(rows, i, rows, i)), float32(1e-12))
            for j in range(rows.shape[1]):
                rows[i, j] *= scale
