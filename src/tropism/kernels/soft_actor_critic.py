"""SAC's gradients in closed form, and many updates in a row. `SAC.gradient` and `SAC._update` are the definitions."""

import math
from typing import NamedTuple

import numpy as np
from numba import typeof, types
from numpy import float32

from tropism.kernels.acting import LOG_SQRT_2PI
from tropism.kernels.adam import Adam, adam_step, follow
from tropism.kernels.addresses import MATRIX, VECTOR, by_address
from tropism.kernels.jit import inlined, kernel, lean
from tropism.kernels.layers import NO_GRADIENT, Net, make_net, run_backward, run_forward
from tropism.kernels.vectors import matrix

CRITIC_LOSS, ACTOR_LOSS, ENTROPY, VALUE, REPORT_SIZE = range(5)
"""Places in a report, in the order of the learner's `SoftLosses`."""


class Steps(NamedTuple):
    """The steps of some updates, one update's after another's. The first four are what each network sees, [N, F]."""

    actor_now: np.ndarray
    actor_then: np.ndarray
    critics_now: np.ndarray
    targets_then: np.ndarray
    actions: np.ndarray  # [N, D]
    returns: np.ndarray  # [N]
    discounts: np.ndarray  # [N]
    noise: np.ndarray  # [updates, 2, M, D]: behind the fresh actions now, and then


class Nets(NamedTuple):
    """What one loss runs on. On two threads, each loss has workspaces of its own for the same weights."""

    actor: Net
    critics: tuple[Net, Net]
    targets: tuple[Net, Net]
    log_std_range: tuple[float, float]
    changed: bool  # false where the other loss has just run the actor and the critics in these workspaces
    to_inputs: bool  # whether a memory needs dL/d(what the network sees)


@inlined
def _fill(net: Net, seen: np.ndarray, first: int, actions: np.ndarray) -> None:
    """Write a network's inputs: rows of `seen` from `first` on, each beside an action, which may be empty."""
    inputs, width = matrix(net.work, net.x, len(actions), net.inputs), seen.shape[1]
    for i in range(len(actions)):
        for j in range(width):
            inputs[i, j] = seen[first + i, j]
        for j in range(net.inputs - width):
            inputs[i, width + j] = actions[i, j]


@inlined
def _sample(
    nets: Nets, seen: np.ndarray, first: int, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
) -> None:
    """The twin of `squashed_gaussian`, on the actor's outputs."""
    (rows, size), actor, (low, high) = noise.shape, nets.actor, nets.log_std_range
    _fill(actor, seen, first, actions)
    run_forward(actor, rows, nets.changed)
    outputs = matrix(actor.work, actor.y, rows, 2 * size)
    for i in range(rows):
        log_probs[i] = 0
        for j in range(size):
            log_std = min(max(outputs[i, size + j], low), high)
            u = outputs[i, j] + math.exp(log_std) * noise[i, j]
            decay = math.exp(-2 * abs(u))
            actions[i, j] = math.copysign((1 - decay) / (1 + decay), u)
            log_determinant = 2 * (math.log(2) - abs(u) - math.log(1 + decay))
            log_probs[i] -= 0.5 * noise[i, j] * noise[i, j] + log_std + LOG_SQRT_2PI + log_determinant


@kernel
def critic_gradient(nets: Nets, steps: Steps, update: int, temperature: float, report: np.ndarray) -> None:
    noise = steps.noise[update, 1]
    rows, first = len(noise), update * len(noise)
    actions, log_probs = np.empty(noise.shape, float32), np.empty(rows, float32)
    _sample(nets, steps.actor_then, first, noise, actions, log_probs)
    for target in nets.targets:
        _fill(target, steps.targets_then, first, actions)
        run_forward(target, rows, True)
    one, other = nets.targets[0].work[nets.targets[0].y :], nets.targets[1].work[nets.targets[1].y :]
    loss, value = 0.0, 0.0
    for critic in nets.critics:
        _fill(critic, steps.critics_now, first, steps.actions[first : first + rows])
        run_forward(critic, rows, nets.changed)
        values, d = critic.work[critic.y :], critic.work[critic.d_y :]
        for i in range(rows):
            soft_value = min(one[i], other[i]) - float32(temperature) * log_probs[i]
            error = values[i] - (steps.returns[first + i] + steps.discounts[first + i] * soft_value)
            loss, value, d[i] = loss + 0.5 * error * error, value + 0.5 * values[i], error / float32(rows)
        run_backward(critic, rows, True, nets.to_inputs)
    report[CRITIC_LOSS], report[VALUE] = loss / rows, value / rows


@kernel
def actor_gradient(nets: Nets, steps: Steps, update: int, temperature: float, report: np.ndarray) -> None:
    noise, actor, (one, other) = steps.noise[update, 0], nets.actor, nets.critics
    (rows, size), first, (low, high) = noise.shape, update * len(noise), nets.log_std_range
    actions, log_probs = np.empty(noise.shape, float32), np.empty(rows, float32)
    _sample(nets, steps.actor_now, first, noise, actions, log_probs)
    for critic in nets.critics:
        _fill(critic, steps.critics_now, first, actions)
        run_forward(critic, rows, nets.changed)
    value, entropy = 0.0, 0.0
    for i in range(rows):
        a, b = one.work[one.y + i], other.work[other.y + i]
        value, entropy = value + min(a, b) / rows, entropy - log_probs[i] / rows
        one.work[one.d_y + i], other.work[other.d_y + i] = -(a <= b) / rows, -(a > b) / rows
    for critic in nets.critics:
        run_backward(critic, rows, False, True)

    d_one, d_other = matrix(one.work, one.d_x, rows, one.inputs), matrix(other.work, other.d_x, rows, one.inputs)
    outputs, d = matrix(actor.work, actor.y, rows, 2 * size), matrix(actor.work, actor.d_y, rows, 2 * size)
    d_log_prob, column = temperature / rows, one.inputs - size
    for i in range(rows):
        for j in range(size):
            action, log_std = actions[i, j], outputs[i, size + j]
            d[i, j] = (d_one[i, column + j] + d_other[i, column + j]) * (1 - action * action) + d_log_prob * 2 * action
            d[i, size + j] = d[i, j] * math.exp(log_std) * noise[i, j] - d_log_prob if low <= log_std <= high else 0
    run_backward(actor, rows, True, nets.to_inputs)
    report[ACTOR_LOSS], report[ENTROPY] = -temperature * entropy - value, entropy


class Learning(NamedTuple):
    actor: Adam
    critics: Adam
    temperature: Adam  # of its logarithm
    targets: np.ndarray  # their weights
    tau: float
    target_entropy: float  # NaN where the temperature is fixed
    rate: float  # the share of the learning rates that the schedule has left


_NET = typeof(make_net([], 0, 0, NO_GRADIENT, NO_GRADIENT))
_PAIR, _RANGE = types.UniTuple(_NET, 2), types.UniTuple(types.float64, 2)
_call_gradient, gradient_address = by_address(
    types.NamedTuple((_NET, _PAIR, _PAIR, _RANGE, types.boolean, types.boolean), Nets),
    types.NamedTuple((*[MATRIX] * 5, VECTOR, VECTOR, types.float32[:, :, :, ::1]), Steps),
    types.int64,
    types.float64,
    types.float64[::1],
)


@lean
def update_many(
    gradients: tuple[int, int], nets: tuple[Nets, Nets], steps: Steps, learning: Learning, reports: np.ndarray
) -> float:
    """Take an update for each row of `reports`. `gradients` has the addresses of the critics' function and the actor's.

    Returns a gradient's norm. If that is not finite, its step and those after it were not taken.
    """
    norm = 0.0
    for update in range(len(reports)):
        temperature = math.exp(np.float64(learning.temperature.weights[0]))
        for half in range(2):
            _call_gradient(gradients[half], (nets[half], steps, update, temperature, reports[update]))
        learning.temperature.gradient[0] = reports[update, ENTROPY] - learning.target_entropy
        optimizers = learning.critics, learning.actor, learning.temperature
        for index in range(2 if math.isnan(learning.target_entropy) else 3):
            norm = adam_step(optimizers[index], learning.rate)
            if not math.isfinite(norm):
                return norm
        follow(learning.targets, learning.critics.weights, learning.tau)
    return norm
