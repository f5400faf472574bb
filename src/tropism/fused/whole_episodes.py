"""Whole episodes of a native task, one member at a time, so that its weights stay in the processor's cache."""

import math
from typing import NamedTuple

import numpy as np

from tropism.kernels.acting import Head, Statistics, normalize
from tropism.kernels.jit import exact, lean
from tropism.kernels.members import Layers, draw, forward, workspace
from tropism.tasks import classic as tasks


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
    size, work = rules.layers.sizes[0], workspace(rules.layers)
    obs, x = np.empty((1, size), np.float32), np.empty((1, size), np.float32)
    outputs, state, sums = np.empty(rules.layers.sizes[-1], np.float32), np.empty(tasks.STATE_SIZE), np.zeros((2, size))
    for member in range(len(seeds)):
        for episode, seed in enumerate(seeds[member]):
            tasks.reset(rules.task, seed, state)
            played = _episode(rules, packed[member], seed, state, sums, (obs, x, outputs, work))
            returns[member, episode], lengths[member, episode] = played
    mean = sums[0] / lengths.sum()  # these tasks' observations lie near zero, so plain sums lose nothing
    return mean, np.maximum(sums[1] / lengths.sum() - mean**2, 0.0)


@lean
def _episode(
    rules: Rules, weights: np.ndarray, seed: int, state: np.ndarray, sums: np.ndarray, buffers: tuple
) -> tuple[float, int]:
    obs, x, outputs, work = buffers
    total, steps, terminated = 0.0, 0, False
    while steps < rules.limit and not terminated:
        tasks.observe(rules.task, state, obs[0])
        for j in range(obs.shape[1]):
            sums[0, j] += obs[0, j]
            sums[1, j] += np.float64(obs[0, j]) ** 2
        normalize(rules.statistics, obs, x)
        forward(rules.layers, weights, x[0], outputs, work)
        reward, terminated = tasks.step(rules.task, state, _act(rules, outputs, seed, steps))
        total, steps = total + reward, steps + 1
    return total, steps


@lean
def _act(rules: Rules, outputs: np.ndarray, seed: int, step: int) -> float:
    """What `choose` and `Actions.decode` give for one unmasked action dimension. It overwrites `outputs`."""
    gaussian = len(rules.head.log_std) > 0
    noise = np.float32(0) if rules.greedy else draw(seed, step, gaussian)
    if gaussian:
        raw = np.float64(np.float32(outputs[0] + math.exp(rules.head.log_std[0]) * noise))
        return np.float64(np.float32(min(max(raw * rules.scale + rules.offset, rules.low), rules.high)))
    chosen = 0
    for k in range(len(outputs)):
        chosen = k if outputs[k] > outputs[chosen] else chosen
    if not rules.greedy:
        peak, total = outputs[chosen], np.float32(0)
        for k in range(len(outputs)):
            total += math.exp(outputs[k] - peak)
            outputs[k] = total
        chosen = 0
        for k in range(len(outputs) - 1):
            chosen += outputs[k] <= noise * total
    return np.float64(chosen)
