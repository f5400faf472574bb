"""The twin of `maths/bins.py`, for whole minibatches. Outputs are [M, size], and a size of 1 is a plain critic."""

import math

import numpy as np
from numpy import float32

from tropism.kernels.jit import inlined, lean, reduction
from tropism.kernels.matmul import inner_of_rows
from tropism.kernels.vectors import flat

_LEAST = float32(-30)  # a logit further than this below the greatest counts as this


@inlined
def _exp(x: float32) -> float32:
    """For x from -30 to 0, in a form that vectorises: Taylor's series at x / 32, squared five times."""
    x *= float32(1 / 32)
    y = float32(1 / 40320) * x + float32(1 / 5040)
    y = ((y * x + float32(1 / 720)) * x + float32(1 / 120)) * x + float32(1 / 24)
    y = (((y * x + float32(1 / 6)) * x + float32(0.5)) * x + float32(1)) * x + float32(1)
    for _ in range(5):
        y *= y
    return y


@reduction
def _moments(weights: np.ndarray, i: int) -> tuple[float32, float32]:
    """The sum of a row, and of each entry times its number."""
    total, weighted = float32(0), float32(0)
    for k in range(weights.shape[1]):
        total += weights[i, k]
        weighted += weights[i, k] * float32(np.int32(k))
    return total, weighted


@lean
def expect(outputs: np.ndarray, reach: float, probabilities: np.ndarray, means: np.ndarray) -> None:
    """Fill `means` [M], and `probabilities` [M, size]. The outputs become log-probabilities, in place."""
    rows, size = outputs.shape
    if size == 1:
        for i in range(rows):
            means[i] = probabilities[i, 0] = outputs[i, 0]
        return
    for i in range(rows):
        peak = outputs[i, 0]
        for k in range(size):
            peak = outputs[i, k] if outputs[i, k] > peak else peak
        for k in range(size):
            outputs[i, k] -= peak
    logits, weights = flat(outputs), flat(probabilities)
    for j in range(len(logits)):
        weights[j] = _exp(_LEAST if logits[j] < _LEAST else logits[j])  # NaN passes through
    for i in range(rows):
        total, weighted = _moments(probabilities, i)
        share, log_total = float32(1) / total, float32(math.log(total))
        means[i] = float32(reach) * (weighted * share * float32(2 / (size - 1)) - float32(1))
        for k in range(size):
            probabilities[i, k] *= share
            outputs[i, k] -= log_total


@inlined
def aim(following: np.ndarray, i: int, reward: float32, discount: float32, reach: float, target: np.ndarray) -> float:
    """Fill target[i] from the probabilities of what follows, and give its probability at the edges."""
    size = target.shape[1]
    if size == 1:
        target[i, 0] = reward + discount * following[i, 0]
        return 0.0
    for k in range(size):
        target[i, k] = 0
    last = float32(size - 1)
    lowest = (reward / float32(reach) - discount + float32(1)) * last * float32(0.5)  # where bin 0 moves to
    for k in range(size):
        place = lowest + discount * float32(k)
        inside = min(place, last) if place > 0 else float32(0)  # NaN must not become an index
        below = min(int(inside), size - 2)
        upper = following[i, k] * (inside - float32(below)) + float32(0) * place
        target[i, below] += following[i, k] - upper
        target[i, below + 1] += upper
    return target[i, 0] + target[i, size - 1]


@inlined
def learn(outputs: np.ndarray, probabilities: np.ndarray, d: np.ndarray) -> float:
    """After `expect`: turn the targets in `d` into the mean loss's gradient for the outputs, and give that loss."""
    rows, size = d.shape
    loss, share = 0.0, float32(1) / float32(rows)
    for i in range(rows):
        loss += float(0.5 * (outputs[i, 0] - d[i, 0]) ** 2 if size == 1 else -inner_of_rows(d, i, outputs, i))
        for k in range(size):
            d[i, k] = (probabilities[i, k] - d[i, k]) * share
    return loss / rows


@inlined
def through_mean(probabilities: np.ndarray, i: int, mean: float32, slope: float32, reach: float, d: np.ndarray) -> None:
    """Fill d[i], the gradient for the outputs, from `slope`, the gradient for their mean."""
    size = d.shape[1]
    if size == 1:
        d[i, 0] = slope
        return
    step, lowest = float32(2 * reach / (size - 1)), float32(-reach) - mean
    for k in range(size):
        d[i, k] = slope * probabilities[i, k] * (lowest + step * float32(np.int32(k)))
