"""The gradient of the actor-critic loss in closed form. `ActorCritic.gradient` is its definition."""

import math
from typing import NamedTuple

import numpy as np

from tropism.kernels.acting import LOG_SQRT_2PI, Head, softmax
from tropism.kernels.jit import kernel, lean
from tropism.kernels.layers import Net, run_backward, run_forward
from tropism.kernels.vectors import matrix

POLICY_LOSS, ENTROPY, KL, CLIP_FRACTION, VALUE_LOSS, REPORT_SIZE = range(6)
"""Places in a report, in the order of the learners' `Losses`."""


class Samples(NamedTuple):
    """A rollout with time and environment merged into rows."""

    mask: np.ndarray  # [N, logits], or empty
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


def tile_for(weights: int) -> int:
    """Rows that go through a network together: few enough to stay in the cache, unless its weights do not."""
    return 128 if weights < 100_000 else 512


@kernel
def policy_loss(
    head: Head,
    outputs: np.ndarray,
    samples: Samples,
    rows: np.ndarray,
    loss: Loss,
    d: np.ndarray,
    d_log_std: np.ndarray,
    report: np.ndarray,
) -> None:
    """Fill d with dL/d(outputs), where outputs[i] belongs to the sample rows[i]. Adds to the last two."""
    size, choices = samples.actions.shape[1], len(head.edges) - 1
    shift = head.edges[choices] - choices  # from a number's place in an action to its mean's in the outputs
    p, log_totals, entropies = np.empty(outputs.shape[1]), np.empty(size), np.empty(size)
    precision, z = np.empty(size), np.empty(size)
    for j in range(len(head.log_std)):
        precision[choices + j] = math.exp(-head.log_std[j])
    for i in range(len(rows)):
        row = rows[i]
        if not samples.live[row]:
            for k in range(d.shape[1]):
                d[i, k] = 0
            continue
        log_prob, entropy = 0.0, 0.0
        for g in range(size):
            if g >= choices:
                z[g] = (samples.actions[row, g] - outputs[i, shift + g]) * precision[g]
                log_prob -= 0.5 * z[g] * z[g] + head.log_std[g - choices] + LOG_SQRT_2PI
                entropy += head.log_std[g - choices] + 0.5 + LOG_SQRT_2PI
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
            if g >= choices:
                d[i, shift + g] = d_log_prob * z[g] * precision[g]
                d_log_std[g - choices] += d_log_prob * (z[g] * z[g] - 1) + d_entropy
            else:
                for k in range(head.edges[g], head.edges[g + 1]):
                    d[i, k] = -p[k] * (d_log_prob + d_entropy * (outputs[i, k] - log_totals[g] + entropies[g]))
                d[i, head.edges[g] + int(samples.actions[row, g])] += d_log_prob


@lean
def value_loss(
    values: np.ndarray, samples: Samples, rows: np.ndarray, loss: Loss, d: np.ndarray, report: np.ndarray
) -> None:
    """Fill d with dL/d(values), where values[i] belongs to the sample rows[i]. Adds to `report`."""
    mean = 0.0
    for i in range(len(rows)):
        for k in range(values.shape[1]):
            error = np.float64(values[i, k] - samples.returns[rows[i], k]) if samples.live[rows[i]] else 0.0
            slope = min(max(error, -1.0), 1.0) if loss.huber else error
            mean += slope * (error - 0.5 * slope) * loss.share
            d[i, k] = loss.value_weight * slope * loss.share
    report[VALUE_LOSS] += mean


@kernel
def feed_forward(
    net: Net,
    is_actor: bool,
    head: Head,
    d_log_std: np.ndarray,
    x: np.ndarray,
    samples: Samples,
    rows: np.ndarray,
    tile_size: int,
    loss: Loss,
    report: np.ndarray,
) -> None:
    """Add the actor's or the critic's gradient over `rows` of the inputs x, a tile at a time. Adds to `report`."""
    for start in range(0, len(rows), tile_size):
        tile = rows[start : start + tile_size]
        count = len(tile)
        gathered = matrix(net.work, net.x, count, net.inputs)
        for i in range(count):
            for j in range(net.inputs):
                gathered[i, j] = x[tile[i], j]
        run_forward(net, count, start == 0)
        outputs, d = matrix(net.work, net.y, count, net.outputs), matrix(net.work, net.d_y, count, net.outputs)
        if is_actor:
            policy_loss(head, outputs, samples, tile, loss, d, d_log_std, report)
        else:
            value_loss(outputs, samples, tile, loss, d, report)
        run_backward(net, count, True, False)
