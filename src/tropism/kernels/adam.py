"""Adam and Polyak averaging, on flat vectors."""

import math

import numpy as np
from numpy import float32

from tropism.kernels.jit import kernel
from tropism.kernels.vectors import inner

BETAS = (0.9, 0.999)
_TINY = float32(1e-30)  # moments that decay below this become 0: arithmetic on subnormal floats is very slow


@kernel
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    moments: np.ndarray,
    stretches: np.ndarray,
    rates: np.ndarray,
    scale: float,
    step: int,
    epsilon: float,
    max_norm: float,
) -> float:
    """Clip the gradient's norm, take step number `step` (Kingma and Ba 2015) and zero the gradient.

    `moments` is [2, N]. The weights from stretches[k] to stretches[k + 1] learn at scale * rates[k].
    Returns the norm before clipping, and leaves the weights alone if that is not finite.
    """
    norm = math.sqrt(inner(gradient, gradient))
    if not math.isfinite(norm):
        return norm
    shrink = float32(min(1.0, max_norm / (norm + 1e-6)))
    keep1, keep2, take1, take2 = float32(BETAS[0]), float32(BETAS[1]), float32(1 - BETAS[0]), float32(1 - BETAS[1])
    unbias = float32(1 / math.sqrt(1 - BETAS[1] ** step))
    for k in range(len(rates)):
        rate = float32(scale * rates[k] / (1 - BETAS[0] ** step))
        first, last = stretches[k], stretches[k + 1]
        w, g, mean, square = weights[first:last], gradient[first:last], moments[0][first:last], moments[1][first:last]
        for i in range(len(w)):
            clipped = g[i] * shrink
            m = keep1 * mean[i] + take1 * clipped
            v = keep2 * square[i] + take2 * (clipped * clipped)
            mean[i] = m if abs(m) > _TINY else float32(0)
            square[i] = v if v > _TINY else float32(0)
            w[i] -= rate * m / (np.sqrt(v) * unbias + float32(epsilon))
            g[i] = 0
    return norm


@kernel
def follow(target: np.ndarray, weights: np.ndarray, tau: float) -> None:
    """Polyak averaging: move `target` a share `tau` of the way to `weights`."""
    for i in range(len(target)):
        target[i] += float32(tau) * (weights[i] - target[i])
