"""Whole episodes of a compiled task, one member at a time, so that its weights stay in the processor's cache."""

import math
from typing import NamedTuple

import numpy as np

from tropism.envs.backends.compiled import NativeBatch, units_of
from tropism.envs.batch import Batch
from tropism.fused.members import Packed
from tropism.fused.recorded import RecordedMembers
from tropism.kernels.acting import Head, Statistics, normalize
from tropism.kernels.driver import FAULT, GOING, STEP
from tropism.kernels.env_arrays import NO_FAULT, EnvArrays, Units, advance, decode
from tropism.kernels.jit import inlined, lean
from tropism.kernels.members import Layers, draw, forward, workspace
from tropism.maths.moments import Moments, sample_size


class Rules(NamedTuple):
    """What every member's episodes have in common."""

    statistics: Statistics
    layers: Layers
    head: Head
    greedy: bool
    units: Units


class Room(NamedTuple):
    """What one call works in."""

    obs: np.ndarray  # [1, O]
    legal: np.ndarray  # [W], where W is 0 if there is no mask
    x: np.ndarray  # [1, O]: the observation, normalised
    outputs: np.ndarray
    work: tuple[np.ndarray, np.ndarray]


class Totals(NamedTuple):
    returns: np.ndarray  # [K, E]
    lengths: np.ndarray  # [K, E]
    # Observations are summed as differences from the first, so that one far from zero keeps its variance. Each is [O].
    origin: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    sample: np.ndarray  # [rows, O]: some of them, drawn evenly


class WholeEpisodes:
    """Plays what members in lockstep would. Threads may call it at the same time."""

    def __init__(self, networks: Packed | RecordedMembers, batch: NativeBatch, limit: int, greedy: bool) -> None:
        self._networks, self._batch, self._limit, self._greedy = networks, batch, limit, greedy

    @classmethod
    def of(cls, networks: object, batch: Batch, limit: int, greedy: bool) -> "WholeEpisodes | None":
        """None unless one kernel can run both the members and the environments."""
        if isinstance(networks, Packed | RecordedMembers) and not networks.recurrent and isinstance(batch, NativeBatch):
            return cls(networks, batch, limit, greedy) if batch.fits_kernels else None
        return None

    def __call__(self, vectors: np.ndarray, seeds: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray, Moments]:
        """The returns and lengths of K members' episodes from seeds [K, E], and the moments of what they saw.

        They are a `share` of their generation, and give as large a share of its sample of observations.
        """
        networks, shared, layers = self._networks, self._batch, self._networks.layers
        batch = NativeBatch(shared.program, shared.params, shared.name, 1, self._limit)  # this thread's own
        units = units_of(networks.choose.actions)
        rules = Rules(networks.observer.statistics(), layers, networks.choose.head, self._greedy, units)
        obs, x = np.empty((1, layers.inputs), batch.definition.obs_dtype), np.empty((1, layers.inputs), np.float32)
        legal, outputs = np.empty(batch.definition.mask_size, bool), np.empty(layers.outputs, np.float32)
        sums, sample = (
            np.zeros((3, layers.inputs)),
            np.empty((math.ceil(share * sample_size(layers.inputs)), layers.inputs)),
        )
        totals = Totals(np.empty(seeds.shape), np.empty(seeds.shape, np.int64), sums[0], sums[1], sums[2], sample)
        room = Room(obs, legal, x, outputs, workspace(layers))
        batch.check(_play(rules, batch.env_arrays, networks.pack(vectors), seeds, room, totals))
        count = int(totals.lengths.sum())
        shift = totals.sums / count
        var = np.maximum(totals.squares / count - shift**2, 0.0)
        moments = Moments(count, totals.origin + shift, var, sample[:count])
        return totals.returns, totals.lengths, moments


@lean
def _play(
    rules: Rules, env_arrays: EnvArrays, packed: np.ndarray, seeds: np.ndarray, room: Room, totals: Totals
) -> int:
    """Play member i from each of seeds[i] in one environment, and fill in the totals. Gives its index if it failed."""
    obs, x, seen = room.obs[0], room.x[0], 0
    for member in range(len(seeds)):
        for episode in range(seeds.shape[1]):
            seed, total, steps = seeds[member, episode], 0.0, 0
            outcome = advance(env_arrays, 0, seed, obs, room.legal)[1]
            for j in range(len(obs) if member == episode == 0 else 0):
                totals.origin[j] = obs[j]
            while outcome == GOING and steps < env_arrays.limit:
                for j in range(len(obs)):
                    difference = obs[j] - totals.origin[j]
                    totals.sums[j] += difference
                    totals.squares[j] += difference * difference
                # Reservoir sampling, with multiples of the golden ratio for its random numbers.
                row = seen if seen < len(totals.sample) else (seen * 2654435769 & 0xFFFFFFFF) * (seen + 1) >> 32
                for j in range(len(obs) if 0 <= row < len(totals.sample) else 0):
                    totals.sample[row, j] = obs[j]
                seen += 1
                normalize(rules.statistics, room.obs, room.x)
                forward(rules.layers, packed[member], x, room.outputs, room.work)
                for j in range(len(env_arrays.action)):
                    counter = steps * len(env_arrays.action) + j
                    noise = np.float32(0) if rules.greedy else draw(seed, counter, len(rules.head.edges) == 1)
                    raw = _choose(rules.head, rules.greedy, room.outputs, room.legal, j, noise)
                    env_arrays.action[j] = decode(rules.units, j, raw)
                reward, outcome = advance(env_arrays, 0, STEP, obs, room.legal)
                total, steps = total + reward, steps + 1
            if outcome == FAULT:
                env_arrays.elapsed[0] = steps
                return 0
            totals.returns[member, episode], totals.lengths[member, episode] = total, steps
    return NO_FAULT


@inlined
def _choose(head: Head, greedy: bool, outputs: np.ndarray, legal: np.ndarray, j: int, noise: np.float32) -> np.float32:
    """What `choose` gives for dimension j of the action. It overwrites that group's `outputs`."""
    if len(head.edges) == 1:
        low, high = head.log_std_range
        log_std = head.log_std[j] if len(head.log_std) else min(max(outputs[len(outputs) // 2 + j], low), high)
        drawn = outputs[j] + np.float32(math.exp(log_std)) * noise
        return np.float32(math.tanh(drawn) if head.squash else drawn)
    first, last, chosen = head.edges[j], head.edges[j + 1], -1
    for k in range(first, last):
        if (not len(legal) or legal[k]) and (chosen < 0 or outputs[k] > outputs[chosen]):
            chosen = k
    if not greedy:
        peak, total = outputs[chosen], np.float32(0)
        for k in range(first, last):
            weight = math.exp(outputs[k] - peak) if not len(legal) or legal[k] else np.float32(0)
            outputs[k] = total if weight > 0 else np.inf  # the weight below it, unless it cannot be drawn
            total += weight
        for k in range(first, last):
            chosen = k if outputs[k] <= noise * total else chosen
    return np.float32(chosen - first)
