"""The tanh-squashed Gaussian of `maths.distributions.squashed_gaussian`, and its gradient."""

import math

import numpy as np

from tropism.kernels.acting import LOG_SQRT_2PI
from tropism.kernels.jit import kernel


@kernel
def sample(outputs: np.ndarray, limits: tuple[float, float], noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Actions [N, D] and their log-densities [N], from means and unclamped log standard deviations [N, 2 D]."""
    rows, size = noise.shape
    actions, log_probs = np.empty((rows, size), np.float32), np.zeros(rows, np.float32)
    for i in range(rows):
        for j in range(size):
            log_std = min(max(outputs[i, size + j], limits[0]), limits[1])
            u = outputs[i, j] + math.exp(log_std) * noise[i, j]
            decay = math.exp(-2 * abs(u))
            actions[i, j] = math.copysign((1 - decay) / (1 + decay), u)
            log_determinant = 2 * (math.log(2) - abs(u) - math.log(1 + decay))
            log_probs[i] -= 0.5 * noise[i, j] ** 2 + log_std + LOG_SQRT_2PI + log_determinant
    return actions, log_probs


@kernel
def through_sample(
    outputs: np.ndarray,
    limits: tuple[float, float],
    noise: np.ndarray,
    actions: np.ndarray,
    d_actions: np.ndarray,
    d_log_prob: float,
) -> np.ndarray:
    """dL/d(outputs), from dL/d(actions) and the dL/d(log-density) that all rows share."""
    rows, size = noise.shape
    d = np.zeros_like(outputs)
    for i in range(rows):
        for j in range(size):
            d[i, j] = d_actions[i, j] * (1 - actions[i, j] ** 2) + d_log_prob * 2 * actions[i, j]
            if limits[0] <= outputs[i, size + j] <= limits[1]:
                d[i, size + j] = d[i, j] * math.exp(outputs[i, size + j]) * noise[i, j] - d_log_prob
    return d
