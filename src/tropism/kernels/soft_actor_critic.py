"""SAC's gradients in closed form, and many updates in a row. `SAC.gradient` and `SAC._update` are the definitions.

An update is four stages. The first three have two independent halves each, which two threads can share.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import typeof, types
from numpy import float32

from tropism.kernels import bins
from tropism.kernels.acting import LOG_SQRT_2PI
from tropism.kernels.adam import Adam, adam_step, follow, unit_rows
from tropism.kernels.addresses import MATRIX, VECTOR, by_address
from tropism.kernels.jit import inlined, lean
from tropism.kernels.layers import NO_GRADIENT, Net, make_net, run_backward, run_forward
from tropism.kernels.vectors import matrix

CRITIC_LOSS, VALUE, AT_EDGE, ACTOR_LOSS, ENTROPY, REPORT_SIZE = range(6)
"""Places in a report, in the order of the learner's `SoftLosses`. Each half adds its share in a row of its own."""
NOW, THEN = range(2)


class Steps(NamedTuple):
    """The steps of some updates, one update's after another's. The first three are what networks see, [N, F]."""

    actor: tuple[np.ndarray, np.ndarray]  # now and then
    critics: tuple[np.ndarray, np.ndarray]
    targets: tuple[np.ndarray, np.ndarray]
    actions: np.ndarray  # [N, D]
    returns: np.ndarray  # [N]
    discounts: np.ndarray  # [N]
    noise: np.ndarray  # [updates, 2, M, D]: behind the fresh actions now, and then


class Nets(NamedTuple):
    actors: tuple[Net, Net]  # now and then: the same weights, in workspaces of their own
    critics: tuple[Net, Net]
    judges: tuple[Net, Net]  # the critics in the same workspaces, normalising by their running statistics
    targets: tuple[Net, Net]
    log_std_range: tuple[float, float]
    reach: float  # of the bins
    pessimistic: bool  # whether the lower twin counts alone
    joined: int  # the rows that join a critic's batch only for its statistics: M, or none
    to_memories: tuple[bool, bool]  # whether the actor's needs dL/d(what it sees), and the critics'


class Work(NamedTuple):
    """What one stage leaves for the next."""

    actions: np.ndarray  # [now or then, M, D]: fresh ones
    log_probs: np.ndarray  # [now or then, M]
    probabilities: np.ndarray  # [twin, now or then, M, bins]: for those actions, from the judge and from the target
    means: np.ndarray  # [twin, now or then, M]
    following: np.ndarray  # [twin, M, bins]: each twin's own copy of the targets' probabilities, combined
    values: np.ndarray  # [twin, M]: of the actions that were taken
    d_actions: np.ndarray  # [twin, M, D]: the gradient of the actor's loss


class Turn(NamedTuple):
    update: int  # among the steps
    temperature: float
    actor_learns: bool
    report: np.ndarray  # [2, REPORT_SIZE], of zeros


def make_work(rows: int, size: int, outputs: int) -> Work:
    shapes = [(2, rows, size), (2, rows), (2, 2, rows, outputs), (2, 2, rows)]
    shapes += [(2, rows, outputs), (2, rows), (2, rows, size)]
    return Work(*(np.empty(shape, float32) for shape in shapes))


@inlined
def _fill(net: Net, top: int, seen: np.ndarray, first: int, actions: np.ndarray) -> None:
    """Write a network's inputs from row `top` on: rows of `seen` from `first` on, each beside any action it takes."""
    inputs, width = matrix(net.work, net.x + top * net.inputs, len(actions), net.inputs), seen.shape[1]
    for i in range(len(actions)):
        for j in range(width):
            inputs[i, j] = seen[first + i, j]
        for j in range(net.inputs - width):
            inputs[i, width + j] = actions[i, j]


@lean
def sample(nets: Nets, steps: Steps, work: Work, turn: Turn, when: int) -> None:
    """Fresh actions: the twin of `squashed_gaussian`, on the actor's outputs."""
    if when == NOW and not turn.actor_learns:
        return
    noise, actions, log_probs = steps.noise[turn.update, when], work.actions[when], work.log_probs[when]
    (rows, size), actor, (low, high) = noise.shape, nets.actors[when], nets.log_std_range
    _fill(actor, 0, steps.actor[when], turn.update * rows, actions)
    run_forward(actor, rows, True)
    outputs, one = matrix(actor.work, actor.y, rows, 2 * size), float32(1)
    for i in range(rows):
        total = 0.0
        for j in range(size):
            log_std = min(max(outputs[i, size + j], float32(low)), float32(high))
            u = outputs[i, j] + math.exp(log_std) * noise[i, j]
            decay = math.exp(float32(-2) * abs(u))
            actions[i, j] = math.copysign((one - decay) / (one + decay), u)
            log_determinant = 2 * (math.log(2) - abs(u) - math.log(one + decay))
            total -= 0.5 * noise[i, j] * noise[i, j] + log_std + LOG_SQRT_2PI + log_determinant
        log_probs[i] = total


@lean
def assess(nets: Nets, steps: Steps, work: Work, turn: Turn, twin: int) -> None:
    """What one twin makes of the fresh actions: its judge of those now, and its target of those then."""
    rows, judge, target = work.actions.shape[1], nets.judges[twin], nets.targets[twin]
    first = turn.update * rows
    if turn.actor_learns:
        _fill(judge, 0, steps.critics[NOW], first, work.actions[NOW])
        run_forward(judge, rows, True)
        outputs = matrix(judge.work, judge.y, rows, judge.outputs)
        bins.expect(outputs, nets.reach, work.probabilities[twin, NOW], work.means[twin, NOW])
    _fill(target, 0, steps.targets[THEN], first, work.actions[THEN])
    _fill(target, rows, steps.targets[NOW], first, steps.actions[first : first + nets.joined])
    run_forward(target, rows + nets.joined, True)
    outputs = matrix(target.work, target.y, rows, target.outputs)
    bins.expect(outputs, nets.reach, work.probabilities[twin, THEN], work.means[twin, THEN])


@inlined
def _share(pessimistic: bool, means: np.ndarray, when: int, i: int, twin: int) -> float32:
    """How much one twin counts in row i: the twin of `Critics.shares`."""
    lower = 0 if means[0, when, i] <= means[1, when, i] else 1
    return float32((1.0 if lower == twin else 0.0) if pessimistic else 0.5)


@lean
def criticise(nets: Nets, steps: Steps, work: Work, turn: Turn, twin: int) -> None:
    """One twin's part in the gradient of the actor's loss for its actions, and then the gradient of its own loss."""
    _, rows, size = work.actions.shape
    first, report, critic, judge = turn.update * rows, turn.report[twin], nets.critics[twin], nets.judges[twin]
    probabilities, d = work.probabilities[twin, NOW], matrix(critic.work, critic.d_y, rows, critic.outputs)
    if turn.actor_learns:
        for i in range(rows):
            slope = float32(-1 / rows) * _share(nets.pessimistic, work.means, NOW, i, twin)
            mean = work.means[twin, NOW, i]
            bins.through_mean(probabilities, i, mean, slope, nets.reach, d)
            report[ACTOR_LOSS] += slope * mean
        run_backward(judge, rows, False, True)
        d_inputs = matrix(judge.work, judge.d_x, rows, judge.inputs)
        for i in range(rows):
            for j in range(size):
                work.d_actions[twin, i, j] = d_inputs[i, judge.inputs - size + j]

    _fill(critic, 0, steps.critics[NOW], first, steps.actions[first : first + rows])
    _fill(critic, rows, steps.critics[THEN], first, work.actions[THEN][: nets.joined])
    run_forward(critic, rows + nets.joined, not turn.actor_learns)
    outputs = matrix(critic.work, critic.y, rows, critic.outputs)
    bins.expect(outputs, nets.reach, probabilities, work.values[twin])
    following, one, other = work.following[twin], work.probabilities[0, THEN], work.probabilities[1, THEN]
    for i in range(rows):
        share, discount = _share(nets.pessimistic, work.means, THEN, i, 0), steps.discounts[first + i]
        for k in range(critic.outputs):
            following[i, k] = share * one[i, k] + (float32(1) - share) * other[i, k]
        soft_return = steps.returns[first + i] - discount * float32(turn.temperature) * work.log_probs[THEN, i]
        report[AT_EDGE] += bins.aim(following, i, soft_return, discount, nets.reach, d) / (2 * rows)
        report[VALUE] += work.values[twin, i] / (2 * rows)
    report[CRITIC_LOSS] = bins.learn(outputs, probabilities, d)
    run_backward(critic, rows, True, nets.to_memories[1])


@lean
def improve(nets: Nets, steps: Steps, work: Work, turn: Turn, half: int) -> None:
    """The actor's gradient, which is all in half 0."""
    if half or not turn.actor_learns:
        return
    noise, actor, (low, high) = steps.noise[turn.update, NOW], nets.actors[NOW], nets.log_std_range
    rows, size = noise.shape
    outputs, d = matrix(actor.work, actor.y, rows, 2 * size), matrix(actor.work, actor.d_y, rows, 2 * size)
    d_log_prob, entropy = turn.temperature / rows, 0.0
    for i in range(rows):
        entropy -= work.log_probs[NOW, i] / rows
        for j in range(size):
            action, log_std = work.actions[NOW, i, j], outputs[i, size + j]
            d_action = work.d_actions[0, i, j] + work.d_actions[1, i, j]
            d[i, j] = d_action * (1 - action * action) + d_log_prob * 2 * action
            d[i, size + j] = d[i, j] * math.exp(log_std) * noise[i, j] - d_log_prob if low <= log_std <= high else 0
    run_backward(actor, rows, True, nets.to_memories[0])
    turn.report[0, ACTOR_LOSS] -= turn.temperature * entropy
    turn.report[0, ENTROPY] = entropy


STAGES = sample, assess, criticise, improve


class Part(NamedTuple):
    adam: Adam
    rate: float  # the share of its learning rate that the schedules have left
    unit: np.ndarray  # the matrices whose rows keep a length of 1


class Learning(NamedTuple):
    actor: Part
    critics: Part
    temperature: Adam  # of its logarithm
    target_entropy: float  # NaN where the temperature is fixed
    targets: np.ndarray  # their weights
    tau: float


_NET = typeof(make_net([], 0, 0, NO_GRADIENT, NO_GRADIENT))
_NETS, _MATRICES = types.UniTuple(_NET, 2), types.UniTuple(MATRIX, 2)
_TWO_FLOATS, _TWO_FLAGS = types.UniTuple(types.float64, 2), types.UniTuple(types.boolean, 2)
_call_stage, stage_address = by_address(
    types.NamedTuple((*[_NETS] * 4, _TWO_FLOATS, types.float64, types.boolean, types.int64, _TWO_FLAGS), Nets),
    types.NamedTuple((_MATRICES, _MATRICES, _MATRICES, MATRIX, VECTOR, VECTOR, types.float32[:, :, :, ::1]), Steps),
    typeof(make_work(1, 1, 1)),
    typeof(Turn(0, 0.0, True, np.zeros((1, 1)))),
    types.int64,
)


@lean
def update_many(
    stages: np.ndarray,
    nets: Nets,
    steps: Steps,
    work: Work,
    learning: Learning,
    actor_learns: np.ndarray,
    reports: np.ndarray,
) -> float:
    """Take an update for each of `reports`. `stages` has the addresses of the four functions.

    Returns a gradient's norm. If that is not finite, its step and those after it were not taken.
    """
    norm = 0.0
    for update in range(len(reports)):
        temperature = math.exp(np.float64(learning.temperature.weights[0]))
        turn = Turn(update, temperature, actor_learns[update], reports[update])
        for half in range(2 * len(stages)):
            _call_stage(stages[half // 2], (nets, steps, work, turn, half % 2))
        for index in range(1 + turn.actor_learns):
            part = (learning.critics, learning.actor)[index]
            norm = adam_step(part.adam, part.rate)
            if not math.isfinite(norm):
                return norm
            unit_rows(part.adam.weights, part.unit)
        follow(learning.targets, learning.critics.adam.weights, learning.tau)
        if turn.actor_learns and not math.isnan(learning.target_entropy):
            learning.temperature.gradient[0] = turn.report[0, ENTROPY] - learning.target_entropy
            adam_step(learning.temperature, learning.actor.rate)
    return norm
