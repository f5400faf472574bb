"""Whole episodes of a compiled task, one member at a time, so that its weights stay in the processor's cache."""

import math
from typing import NamedTuple

import numpy as np

from tropism.envs.backends.compiled import NativeBatch, Units, decode
from tropism.envs.batch import Batch
from tropism.fused.members import Packed, pack
from tropism.kernels.acting import Head, Statistics, normalize
from tropism.kernels.jit import exact, lean
from tropism.kernels.members import Layers, draw, forward, workspace
from tropism.maths.moments import Moments
from tropism.tasks import classic


class Rules(NamedTuple):
    """What every member's episodes have in common."""

    task: int
    limit: int
    statistics: Statistics
    layers: Layers
    head: Head
    greedy: bool
    units: Units


class WholeEpisodes:
    """The twin of playing members in lockstep. Threads may call it at the same time."""

    def __init__(self, networks: Packed, batch: NativeBatch, limit: int, greedy: bool) -> None:
        self._networks, self._task, self._limit, self._greedy = networks, batch.slots.task, limit, greedy

    @classmethod
    def of(cls, networks: object, batch: Batch, limit: int, greedy: bool) -> "WholeEpisodes | None":
        """None unless one kernel can run both the members and the environments."""
        if isinstance(networks, Packed) and not networks.recurrent and isinstance(batch, NativeBatch):
            return cls(networks, batch, limit, greedy)
        return None

    def __call__(self, vectors: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray, Moments]:
        """The returns and lengths of K members' episodes from seeds [K, E], and the moments of what they saw."""
        networks, choose = self._networks, self._networks.choose
        network = networks.observer.statistics(), networks.mlp.layers, choose.head
        rules = Rules(self._task, self._limit, *network, self._greedy, Units.of(choose.actions))
        returns, lengths = np.empty(seeds.shape), np.empty(seeds.shape, np.int64)
        mean, var = _play(rules, pack(networks.mlp.order, vectors), seeds, returns, lengths)
        return returns, lengths, Moments(int(lengths.sum()), mean, var)


@exact
def _play(
    rules: Rules, packed: np.ndarray, seeds: np.ndarray, returns: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Play member i from each of seeds[i], and fill `returns` and `lengths`, all [K, E].

    Returns the mean and variance of the observations acted on.
    """
    size, work = rules.layers.inputs, workspace(rules.layers)
    obs, x = np.empty((1, size), np.float32), np.empty((1, size), np.float32)
    outputs, state, sums = np.empty(rules.layers.outputs, np.float32), np.empty(classic.STATE_SIZE), np.zeros((2, size))
    for member in range(len(seeds)):
        for episode, seed in enumerate(seeds[member]):
            classic.reset(rules.task, seed, state)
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
        classic.observe(rules.task, state, obs[0])
        for j in range(obs.shape[1]):
            sums[0, j] += obs[0, j]
            sums[1, j] += np.float64(obs[0, j]) ** 2
        normalize(rules.statistics, obs, x)
        forward(rules.layers, weights, x[0], outputs, work)
        reward, terminated = classic.step(rules.task, state, _act(rules, outputs, seed, steps))
        total, steps = total + reward, steps + 1
    return total, steps


@lean
def _act(rules: Rules, outputs: np.ndarray, seed: int, step: int) -> float:
    """What `choose` and `Actions.decode` give for one unmasked action dimension. It overwrites `outputs`."""
    gaussian = len(rules.head.log_std) > 0
    noise = np.float32(0) if rules.greedy else draw(seed, step, gaussian)
    if gaussian:
        return decode(rules.units, np.float32(outputs[0] + math.exp(rules.head.log_std[0]) * noise))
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
