"""DQN's gradient in closed form, and many updates in a row. `DQN.gradient` and `DQN._update` are the definitions."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from tropism.kernels import bins
from tropism.kernels.adam import Adam, adam_step, follow
from tropism.kernels.jit import inlined, kernel, lean
from tropism.kernels.layers import Net, backward, forward
from tropism.kernels.vectors import inner, matrix, total

LOSS, VALUE, AT_EDGE, REPORT_SIZE = range(4)
"""Places in a report, in the order of the learner's `QLosses`."""
_YES: Any = np.bool_(True)
_NO: Any = np.bool_(False)
"""Numba would compile a function once more for each of Python's own True and False."""


class Network(NamedTuple):
    trunk: Net  # the policy's hidden layers
    advantages: Net  # its last layer
    state_value: Net


class Design(NamedTuple):
    online: Network
    target: Network
    edges: np.ndarray  # where each group's advantages begin and end
    slopes: np.ndarray  # [bins]: what an advantage of 1 adds to each output
    reach: float
    shared: float  # how much of the state value's gradient reaches the trunk
    to_inputs: bool  # whether a memory needs dL/d(what the network sees)


class Steps(NamedTuple):
    """The steps of some updates, one update's after another's. The first three are what a network sees, [N, F]."""

    now: np.ndarray
    then: np.ndarray
    target_then: np.ndarray
    legal_then: np.ndarray  # bool [N, logits], or empty
    actions: np.ndarray  # [N, groups]
    returns: np.ndarray  # [N]
    discounts: np.ndarray  # [N]


@inlined
def _copy(source: np.ndarray, start: int, target: np.ndarray, to: int, count: int) -> None:
    source, target = source[start:], target[to:]
    for j in range(count):
        target[j] = source[j]


@lean
def _run(network: Network, seen: np.ndarray, first: int, rows: int, changed: bool, with_value: bool) -> None:
    """Take rows of `seen` through the network."""
    trunk, head, value = network
    inputs = matrix(trunk.work, trunk.x, rows, trunk.inputs)
    for i in range(rows):
        for j in range(trunk.inputs):
            inputs[i, j] = seen[first + i, j]
    forward(trunk, rows, changed)
    _copy(trunk.work, trunk.y, head.work, head.x, rows * trunk.outputs)
    forward(head, rows, changed)
    if with_value:
        _copy(trunk.work, trunk.y, value.work, value.x, rows * trunk.outputs)
        forward(value, rows, True)


@inlined
def _best(advantages: np.ndarray, i: int, legal: np.ndarray, row: int, first: int, last: int) -> int:
    best = -1
    for k in range(first, last):
        if (not len(legal) or legal[row, k]) and (best < 0 or advantages[i, k] > advantages[i, best]):
            best = k
    return max(best, first)


@inlined
def _tilt(design: Design, network: Network, chosen: np.ndarray) -> None:
    """The twin of `ActionValues.of`, in place on the state's value. `chosen` [M, groups] counts over all groups."""
    rows, head, value = len(chosen), network.advantages, network.state_value
    advantages = matrix(head.work, head.y, rows, head.outputs)
    outputs = matrix(value.work, value.y, rows, value.outputs)
    for i in range(rows):
        advantage = float32(0)
        for g in range(chosen.shape[1]):
            first, last = design.edges[g], design.edges[g + 1]
            advantage += advantages[i, chosen[i, g]] - total(advantages[i][first:last]) / float32(last - first)
        for k in range(value.outputs):
            outputs[i, k] += advantage * design.slopes[k]


@kernel
def gradient(design: Design, steps: Steps, first: int, rows: int, report: np.ndarray) -> None:
    """Add the gradient for the steps from `first` on."""
    (trunk, head, value), edges, size = design.online, design.edges, len(design.slopes)
    chosen = np.empty((rows, len(edges) - 1), np.int64)
    probabilities, means = np.empty((rows, size), float32), np.empty(rows, float32)

    advantages, outputs = matrix(head.work, head.y, rows, head.outputs), matrix(value.work, value.y, rows, size)
    following = matrix(design.target.state_value.work, design.target.state_value.y, rows, size)

    _run(design.online, steps.then, first, rows, _YES, _NO)
    for i in range(rows):
        for g in range(chosen.shape[1]):
            chosen[i, g] = _best(advantages, i, steps.legal_then, first + i, edges[g], edges[g + 1])
    _run(design.target, steps.target_then, first, rows, _YES, _YES)
    _tilt(design, design.target, chosen)
    bins.expect(following, design.reach, probabilities, means)
    d, at_edge = matrix(value.work, value.d_y, rows, size), 0.0
    for i in range(rows):
        at_edge += bins.aim(probabilities, i, steps.returns[first + i], steps.discounts[first + i], design.reach, d)
        for g in range(chosen.shape[1]):
            chosen[i, g] = edges[g] + int(steps.actions[first + i, g])

    _run(design.online, steps.now, first, rows, _NO, _YES)
    _tilt(design, design.online, chosen)
    bins.expect(outputs, design.reach, probabilities, means)
    report[LOSS], report[AT_EDGE], report[VALUE] = bins.learn(outputs, probabilities, d), at_edge / rows, 0.0
    d_advantages = matrix(head.work, head.d_y, rows, head.outputs)
    for i in range(rows):
        report[VALUE] += means[i] / rows
        slope = inner(d[i], design.slopes)
        for g in range(chosen.shape[1]):
            for k in range(edges[g], edges[g + 1]):
                d_advantages[i, k] = -slope / float32(edges[g + 1] - edges[g])
            d_advantages[i, chosen[i, g]] += slope
    backward(value, rows, _YES, _YES)
    backward(head, rows, _YES, _YES)
    d_hidden, from_value, from_head = trunk.work[trunk.d_y :], value.work[value.d_x :], head.work[head.d_x :]
    for j in range(rows * trunk.outputs):
        d_hidden[j] = float32(design.shared) * from_value[j] + from_head[j]
    backward(trunk, rows, _YES, design.to_inputs)


class Learning(NamedTuple):
    """Each is a pair: for the policy, and for the state's value."""

    optimizers: tuple[Adam, Adam]
    rates: tuple[float, float]  # the shares of the learning rates that the schedules have left
    targets: tuple[np.ndarray, np.ndarray]  # their weights
    tau: float


@kernel
def update_many(design: Design, steps: Steps, learning: Learning, reports: np.ndarray) -> float:
    """Take an update for each row of `reports`, and give a gradient's norm. If that is not finite, it has stopped."""
    norm, rows = 0.0, len(steps.returns) // len(reports)
    for update in range(len(reports)):
        gradient(design, steps, update * rows, rows, reports[update])
        for part in range(2):
            norm = adam_step(learning.optimizers[part], learning.rates[part])
            if not math.isfinite(norm):
                return norm
            follow(learning.targets[part], learning.optimizers[part].weights, learning.tau)
    return norm
