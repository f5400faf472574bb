"""What surrounds the network when acting: normalising an observation, and drawing an action."""

import math
from typing import NamedTuple

import numpy as np

from tropism.kernels.jit import inlined, kernel, lean

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
BEST, EVENLY = -1.0, 1.0
"""A categorical group's noise samples from the policy. `BEST` in its place is greedy, and with `EVENLY` added to it,
it gives every legal action the same chance."""


class Statistics(NamedTuple):
    """A normaliser's. A disabled one has mean 0, scale and tail 1, and an infinite clip."""

    mean: np.ndarray
    scale: np.ndarray  # 1 over the deviation
    tail: np.ndarray  # the slope beyond the knee
    knee: float
    clip: float
    reward: tuple[float, float]  # the mean and scale of a reward that is an input


class Head(NamedTuple):
    edges: np.ndarray  # where each categorical group's logits begin and end. Any means follow the last
    log_std: np.ndarray  # a Gaussian's free deviations; empty if the network gives them after the means
    log_std_range: tuple[float, float]
    squash: bool


@lean
def normalize(statistics: Statistics, raw: np.ndarray, out: np.ndarray) -> None:
    """Standardise raw [N, D] into the first D columns of `out`."""
    mean, scale, tail, knee, clip, _ = statistics
    for i in range(len(raw)):
        for j in range(raw.shape[1]):
            score = (raw[i, j] - mean[j]) * scale[j]
            if abs(score) > knee:
                near = math.copysign(knee, score)
                score = min(max(near + tail[j] * (score - near), -clip), clip)
            out[i, j] = score


@inlined
def softmax(logits: np.ndarray, i: int, mask: np.ndarray, row: int, first: int, last: int, p: np.ndarray) -> float:
    """Fill p[first:last] from logits[i], with 0 where mask[row] forbids (if there is a mask). Returns log-sum-exp."""
    peak, weight = -np.inf, 0.0
    for k in range(first, last):
        if not len(mask) or mask[row, k]:
            peak = max(peak, logits[i, k])
    for k in range(first, last):
        p[k] = math.exp(logits[i, k] - peak) if not len(mask) or mask[row, k] else 0.0
        weight += p[k]
    for k in range(first, last):
        p[k] /= weight
    return peak + math.log(weight)


@kernel
def choose(
    head: Head, outputs: np.ndarray, mask: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
) -> None:
    """Fill raw `actions` [N, size] and their `log_probs` [N] (before any squashing) from the network's outputs.

    `noise` [N, size] is uniform for categorical groups and standard normal for a Gaussian. Empty noise acts greedily.
    """
    choose_rows(head, outputs, mask, noise, actions, log_probs, np.empty(outputs.shape[1]))


@inlined
def choose_rows(
    head: Head,
    outputs: np.ndarray,
    mask: np.ndarray,
    noise: np.ndarray,
    actions: np.ndarray,
    log_probs: np.ndarray,
    p: np.ndarray,
) -> None:
    """`choose`, given room for a row's probabilities. It allocates nothing, so a GPU's thread can call it too."""
    size, greedy, choices = actions.shape[1], len(noise) == 0, len(head.edges) - 1
    for i in range(len(outputs)):
        log_prob = 0.0
        for g in range(size):
            if g < choices:
                first, last = head.edges[g], head.edges[g + 1]
                log_total = softmax(outputs, i, mask, i, first, last, p)
                chosen, below, drawn = first, 0.0, BEST if greedy else noise[i, g]
                if drawn >= EVENLY:
                    legal = 0.0
                    for k in range(first, last):
                        p[k] = 1.0 if not len(mask) or mask[i, k] else 0.0
                        legal += p[k]
                    drawn = (drawn - EVENLY) * legal
                for k in range(first, last):
                    if p[k] > p[chosen] if drawn == BEST else p[k] > 0 and below <= drawn:
                        chosen = k
                    below += p[k]
                actions[i, g] = chosen - first
                log_prob += outputs[i, chosen] - log_total
            else:
                low, high = head.log_std_range
                j, mean = g - choices, head.edges[choices] + g - choices
                given = mean + size - choices  # where the deviation is, if the network gives it
                log_std = head.log_std[j] if len(head.log_std) else min(max(outputs[i, given], low), high)
                z = 0.0 if greedy else noise[i, g]
                u = outputs[i, mean] + math.exp(log_std) * z
                actions[i, g] = math.tanh(u) if head.squash else u
                log_prob -= 0.5 * z * z + log_std + LOG_SQRT_2PI
        log_probs[i] = log_prob
