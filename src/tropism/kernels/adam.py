"""Adam and Polyak averaging, on flat vectors."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from tropism.kernels.jit import lean
from tropism.kernels.vectors import inner

BETAS = (0.9, 0.999)
_TINY = float32(1e-30)  # moments that decay below this become 0: arithmetic on subnormal floats is very slow


class Adam(NamedTuple):
    weights: np.ndarray
    gradient: np.ndarray
    moments: np.ndarray  # [2, N]
    edges: np.ndarray  # the weights from edges[k] to edges[k + 1] learn at rates[k]
    rates: np.ndarray
    steps: np.ndarray  # [1]: how many it has taken
    epsilon: float
    max_norm: float


@lean
def adam_step(adam: Adam, scale: float) -> float:
    """Clip the gradient's norm, take a step at `scale` times the rates (Kingma and Ba 2015), and zero the gradient.

    Returns the norm before clipping, and leaves the weights alone if that is not finite.
    """
    norm = math.sqrt(inner(adam.gradient, adam.gradient))
    if not math.isfinite(norm):
        return norm
    adam.steps[0] += 1
    shrink, epsilon = float32(min(1.0, adam.max_norm / (norm + 1e-6))), float32(adam.epsilon)
    keep1, keep2, take1, take2 = float32(BETAS[0]), float32(BETAS[1]), float32(1 - BETAS[0]), float32(1 - BETAS[1])
    unbias = float32(1 / math.sqrt(1 - BETAS[1] ** adam.steps[0]))
    for k in range(len(adam.rates)):
        rate = float32(scale * adam.rates[k] / (1 - BETAS[0] ** adam.steps[0]))
        first, last = adam.edges[k], adam.edges[k + 1]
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
