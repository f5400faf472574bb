"""A whole population on a GPU, where every member steps its own copy of a compiled task through its own weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.func import vmap

from tropism.capture.trees import leaves
from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.stepping import Ongoing
from tropism.fused import epsilon_greedy
from tropism.gpu import GpuRollouts
from tropism.learners.evolution.members import Vmapped
from tropism.policy import Inputs, Policy
from tropism.rollout import Rollout
from tropism.search.population import Population
from tropism.spaces import Obs

_STEPS_AT_ONCE = 32  # between two looks at whether any member is still playing


class _Members(Vmapped):
    def load(self, population: Population, chunk: slice) -> None:
        """Into the same tensors every time, since a graph holds their addresses."""
        lasting = getattr(self, "_lasting", None)
        super().load(population, chunk)
        self._lasting: Any = lasting or (self._loaded, self._centres)
        for old, new in zip(leaves(self._lasting), leaves((self._loaded, self._centres))):
            old.copy_(new)
        self._loaded, self._centres = self._lasting
        self._playing = self._loaded

    def outputs(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        return vmap(self._one)(self._loaded, inputs, state)


class GpuEpisodes:
    """`batch` has a copy for each member. One whose episode has ended steps on with the rest, and is not counted."""

    def __init__(self, policy: Policy, batch: NativeBatch, limit: int, greedy: bool) -> None:
        self._policy, self._batch, self._limit, self._greedy = policy, batch, limit, greedy
        self._members = _Members(policy)
        self.rollouts = GpuRollouts(policy, batch, self._members.outputs)

    def __call__(
        self, members: Population, seeds: np.ndarray, see: Callable[[Obs, np.ndarray], None]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The returns and lengths of episodes from seeds [K, E], or None if the CPU must play them.

        `see` is given the observations that were acted on, and their rewards.
        """
        self._members.load(members, slice(0, len(members)))
        returns, lengths, size = np.zeros(seeds.shape), np.zeros(seeds.shape, np.int64), len(seeds)
        for column, its_seeds in enumerate(seeds.T):
            obs, playing = self._batch.reset(np.arange(size), its_seeds), np.ones(size, bool)
            inputs = Inputs(obs, playing, np.zeros((size, self._policy.actions.size), np.float32), np.zeros(size))
            state = np.zeros((size, self._policy.memory.state_size), np.float32)
            ongoing = Ongoing(0, np.zeros(size, np.int64), np.zeros(size), np.zeros(size, np.int64))
            for first in range(0, self._limit, _STEPS_AT_ONCE):
                ages = np.arange(first, min(first + _STEPS_AT_ONCE, self._limit))
                rollout = Rollout.blank(inputs, state, len(ages))
                if self.rollouts.fill(rollout, ongoing, self._noise(its_seeds, ages)) is None:
                    return None
                alive = np.logical_and.accumulate(np.vstack([playing, ~rollout.ended]))
                counted, playing = alive[:-1], alive[-1]
                returns[:, column] += rollout.rewards.sum(0, where=counted)
                lengths[:, column] += counted.sum(0)
                see({path: leaf[counted] for path, leaf in rollout.obs.items()}, rollout.rewards[counted])
                inputs, state = rollout.inputs.select(-1), rollout.states[-1]
                if not playing.any():
                    break
        return returns, lengths

    def _noise(self, seeds: np.ndarray, ages: np.ndarray) -> np.ndarray:
        actions, shape = self._policy.actions, (len(ages), len(seeds), -1)
        if not self._greedy:
            return self._members.choose.episode_noise(np.tile(seeds, len(ages)), ages.repeat(len(seeds))).reshape(shape)
        none = np.zeros((*shape[:2], actions.size), np.float32)
        return none if actions.continuous else epsilon_greedy(none, 0.0)
