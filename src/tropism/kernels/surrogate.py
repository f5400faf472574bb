"""The gradient of the actor-critic loss in closed form. `ActorCritic.gradient` is its definition."""

import math
from typing import NamedTuple

import numpy as np

from tropism.kernels import layers
from tropism.kernels.acting import LOG_SQRT_2PI, Head, softmax
from tropism.kernels.jit import kernel

TILE = 128
"""Rows that go through the network together: few enough for their activity to stay in the cache."""
POLICY_LOSS, ENTROPY, KL, CLIP_FRACTION, VALUE_LOSS, REPORT_SIZE = range(6)
"""Places in a report, in the order of the learners' `Losses`."""


class Samples(NamedTuple):
    """A rollout with time and environment merged into rows."""

    mask: np.ndarray  # [N, width], or empty
    actions: np.ndarray  # [N, size]
    log_probs: np.ndarray  # [N]
    advantages: np.ndarray  # [N]
    returns: np.ndarray  # [N, streams]
    live: np.ndarray  # [N]


class Loss(NamedTuple):
    clip: float
    entropy_weight: float
    value_weight: float
    huber: bool
    share: float  # each live row's share of the mean


@kernel
def policy_loss(
    head: Head,
    outputs: np.ndarray,
    samples: Samples,
    rows: np.ndarray,
    loss: Loss,
    d_log_std: np.ndarray,
    report: np.ndarray,
) -> np.ndarray:
    """dL/d(outputs), where outputs[i] belongs to the sample rows[i]. Adds to `d_log_std` and to `report`."""
    d, size, continuous = np.zeros_like(outputs), samples.actions.shape[1], len(head.edges) == 1
    p, log_totals, entropies = np.empty(outputs.shape[1]), np.empty(size), np.empty(size)
    precision, z = np.exp(-head.log_std), np.empty(size)
    for i, row in enumerate(rows):
        if not samples.live[row]:
            continue
        log_prob, entropy = 0.0, 0.0
        for g in range(size):
            if continuous:
                z[g] = (samples.actions[row, g] - outputs[i, g]) * precision[g]
                log_prob -= 0.5 * z[g] * z[g] + head.log_std[g] + LOG_SQRT_2PI
                entropy += head.log_std[g] + 0.5 + LOG_SQRT_2PI
            else:
                first, last = head.edges[g], head.edges[g + 1]
                log_totals[g], entropies[g] = softmax(outputs, i, samples.mask, row, first, last, p), 0.0
                for k in range(first, last):
                    entropies[g] -= p[k] * (outputs[i, k] - log_totals[g])
                log_prob += outputs[i, first + int(samples.actions[row, g])] - log_totals[g]
                entropy += entropies[g]

        log_ratio, advantage = log_prob - samples.log_probs[row], samples.advantages[row]
        ratio = math.exp(log_ratio)
        plain, clipped = ratio * advantage, min(max(ratio, 1 - loss.clip), 1 + loss.clip) * advantage
        report[POLICY_LOSS] -= min(plain, clipped) * loss.share
        report[ENTROPY] += entropy * loss.share
        report[KL] += (ratio - 1 - log_ratio) * loss.share
        report[CLIP_FRACTION] += (abs(ratio - 1) > loss.clip) * loss.share

        d_log_prob = -plain * loss.share if plain <= clipped else 0.0
        d_entropy = -loss.entropy_weight * loss.share
        for g in range(size):
            if continuous:
                d[i, g] = d_log_prob * z[g] * precision[g]
                d_log_std[g] += d_log_prob * (z[g] * z[g] - 1) + d_entropy
            else:
                for k in range(head.edges[g], head.edges[g + 1]):
                    d[i, k] = -p[k] * (d_log_prob + d_entropy * (outputs[i, k] - log_totals[g] + entropies[g]))
                d[i, head.edges[g] + int(samples.actions[row, g])] += d_log_prob
    return d


@kernel
def value_loss(values: np.ndarray, samples: Samples, rows: np.ndarray, loss: Loss, report: np.ndarray) -> np.ndarray:
    """dL/d(values), where values[i] belongs to the sample rows[i]. Adds to `report`."""
    d, mean = np.zeros_like(values), 0.0
    for i, row in enumerate(rows):
        for k in range(values.shape[1] if samples.live[row] else 0):
            error = np.float64(values[i, k] - samples.returns[row, k])
            slope = min(max(error, -1.0), 1.0) if loss.huber else error
            mean += slope * (error - 0.5 * slope) * loss.share
            d[i, k] = loss.value_weight * slope * loss.share
    report[VALUE_LOSS] += mean
    return d


@kernel
def feed_forward(
    net: layers.Net,
    work: np.ndarray,
    gradient: np.ndarray,
    is_actor: bool,
    head: Head,
    d_log_std: np.ndarray,
    x: np.ndarray,
    samples: Samples,
    rows: np.ndarray,
    loss: Loss,
) -> np.ndarray:
    """Add the actor's or the critic's gradient over `rows` of the inputs x, a tile at a time. Returns its report."""
    gathered, report = np.empty((TILE, x.shape[1]), np.float32), np.zeros(REPORT_SIZE)
    for start in range(0, len(rows), TILE):
        tile = rows[start : start + TILE]
        for i, row in enumerate(tile):
            for j in range(x.shape[1]):
                gathered[i, j] = x[row, j]
        outputs = layers.forward(net, gathered[: len(tile)], work)
        if is_actor:
            d = policy_loss(head, outputs, samples, tile, loss, d_log_std, report)
        else:
            d = value_loss(outputs, samples, tile, loss, report)
        layers.backward(net, gathered[: len(tile)], work, d, gradient, False)
    return report
