"""Whole episodes of a native task, one member at a time, so that its weights stay in the processor's cache."""

from typing import NamedTuple

import numpy as np

from tropism.envs.native import tasks
from tropism.kernels.acting import Head, Statistics, choose, normalize
from tropism.kernels.jit import exact
from tropism.kernels.members import Layers, action_noise, forward, workspace


class Rules(NamedTuple):
    """What every member's episodes have in common."""

    task: int
    limit: int
    statistics: Statistics
    layers: Layers
    head: Head
    greedy: bool
    scale: float  # a raw action is `raw * scale + offset`, within [low, high], in the task's units
    offset: float
    low: float
    high: float


@exact
def play(
    rules: Rules, packed: np.ndarray, seeds: np.ndarray, returns: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Play member i from each of seeds[i], and fill `returns` and `lengths`, all [K, E].

    Returns the mean and variance of the observations acted on.
    """
    task, statistics, layers, head = rules.task, rules.statistics, rules.layers, rules.head
    size, gaussian = layers.sizes[0], len(head.edges) == 1
    state, work, sums = np.empty(tasks.STATE_SIZE), workspace(layers), np.zeros((2, size))
    obs, x = np.empty((1, size), np.float32), np.empty((1, size), np.float32)
    outputs, no_mask = np.empty((1, layers.sizes[-1]), np.float32), np.empty((0, 0), np.bool_)
    noise = np.empty((0 if rules.greedy else 1, 1), np.float32)
    action, log_prob = np.empty((1, 1), np.float32), np.empty(1, np.float32)
    for member in range(len(seeds)):
        for episode in range(seeds.shape[1]):
            tasks.reset(task, seeds[member, episode], state)
            total, steps, terminated = 0.0, 0, False
            while steps < rules.limit and not terminated:
                tasks.observe(task, state, obs[0])
                for j in range(size):
                    sums[0, j] += obs[0, j]
                    sums[1, j] += np.float64(obs[0, j]) ** 2
                normalize(statistics, obs, x)
                forward(layers, packed[member], x[0], outputs[0], work)
                action_noise(seeds[member, episode:], steps, gaussian, noise)
                choose(head, outputs, no_mask, noise, action, log_prob)
                decoded = min(max(action[0, 0] * rules.scale + rules.offset, rules.low), rules.high)
                reward, terminated = tasks.step(task, state, np.float64(np.float32(decoded)))
                total, steps = total + reward, steps + 1
            returns[member, episode], lengths[member, episode] = total, steps
    mean = sums[0] / lengths.sum()  # these tasks' observations lie near zero, so plain sums lose nothing
    return mean, np.maximum(sums[1] / lengths.sum() - mean**2, 0.0)
