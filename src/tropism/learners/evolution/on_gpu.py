"""A whole population on a GPU, where every member steps its own copy of a compiled task through its own weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from tropism.capture import in_tiles
from tropism.capture.trees import leaves
from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.stepping import Ongoing
from tropism.fused import epsilon_greedy
from tropism.gpu import GpuNoise, GpuRollouts
from tropism.learners.evolution.members import Vmapped
from tropism.maths.moments import Moments, merged
from tropism.nets.normalizer import moments_of
from tropism.policy import Inputs, Policy
from tropism.search.population import Population

_FEWEST_STEPS, MOST_STEPS_AT_ONCE = 64, 256  # between two looks at whether any member is still playing
_LOW_RANK_TILE = 32  # members, which share the centre's weights


class _Members(Vmapped):
    """Their weights are in the same tensors every time, since a graph holds their addresses."""

    _lasting: Any = None

    def load(self, population: Population, chunk: slice) -> None:
        if isinstance(population.noise, GpuNoise):
            if self._lasting is None:
                self._lasting = torch.empty(len(population), self.genome.size, device=self.policy.device)
                parts = zip(self.genome.parameters.items(), self._lasting.split(self.genome.sizes, 1))
                self._loaded = {name: (part.view(len(part), *like.shape),) for (name, like), part in parts}
                self._centres = {}
            return population.noise.members(population, out=self._lasting)
        super().load(population, chunk)
        self._lasting = self._lasting or (self._loaded, self._centres)
        for old, new in zip(leaves(self._lasting), leaves((self._loaded, self._centres))):
            old.copy_(new)
        self._loaded, self._centres = self._lasting
        return None

    def outputs(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return in_tiles(self._each, (self._loaded, inputs, state), size=_LOW_RANK_TILE if self._centres else 1)

    def _each(self, rows: tuple) -> tuple[Tensor, Tensor]:
        return vmap(self._one)(*rows)


class GpuEpisodes:
    """`batch` has a copy for each member. One whose episode has ended steps on with the rest, and is not counted."""

    def __init__(self, policy: Policy, batch: NativeBatch, limit: int, greedy: bool) -> None:
        self._policy, self._batch, self._limit, self._greedy = policy, batch, limit, greedy
        self._members = _Members(policy)
        self.rollouts = GpuRollouts(policy, batch, self._members.outputs)

    def __call__(self, members: Population, seeds: np.ndarray) -> tuple[Any, Any, dict[str, Moments]] | None:
        """The returns and lengths of episodes from seeds [K, E], and the moments of what was seen in them.

        None if the CPU must play them.
        """
        self._members.load(members, slice(0, len(members)))
        policy, size, seen = self._policy, len(seeds), []
        returns, lengths = torch.zeros(2, *seeds.shape, dtype=torch.float64, device=policy.device)
        for column, its_seeds in enumerate(seeds.T):
            obs, playing = self._batch.reset(np.arange(size), its_seeds), torch.ones(size, device=policy.device) > 0
            inputs = Inputs(obs, np.ones(size, bool), np.zeros((size, policy.actions.size), np.float32), np.zeros(size))
            state, age = np.zeros((size, policy.memory.state_size), np.float32), 0
            ongoing = Ongoing(0, np.zeros(size, np.int64), np.zeros(size), np.zeros(size, np.int64))
            while age < self._limit and playing.any():
                steps = min(max(age, _FEWEST_STEPS), MOST_STEPS_AT_ONCE, self._limit - age)
                if not (taken := self.rollouts.take(steps, inputs, state, ongoing, self._noise(its_seeds))):
                    return None
                (rollout, inputs, state), age = taken, age + steps
                ended: Any = rollout.ended
                counted = playing & (ended.cumsum(0) == ended)
                returns[:, column] += (rollout.rewards * counted).sum(0)
                lengths[:, column] += counted.sum(0)
                playing = playing & ~ended.any(0)
                samples = policy.observer.samples(
                    {path: x[counted] for path, x in rollout.obs.items()}, rollout.rewards[counted]
                )
                seen.append({name: moments_of(rows) for name, rows in samples.items()})
        return returns.numpy(force=True), lengths.numpy(force=True).astype(np.int64), merged(seen)

    def _noise(self, seeds: np.ndarray) -> np.ndarray:
        if not self._greedy:
            return seeds
        none = np.zeros((1, 1, self._policy.actions.size), np.float32)
        return none if self._policy.actions.continuous else epsilon_greedy(none, 0.0)
