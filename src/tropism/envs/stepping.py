"""The loop that fills a rollout: act, step, check, record, reset. It needs no PyTorch, so workers run it too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tropism.actions import Actions
from tropism.envs.batch import Batch, Step
from tropism.rollout import Endings, Rollout
from tropism.seeding import episode_seeds
from tropism.spaces import Obs

Act = Callable[[int], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""From a step's number to its raw actions [B, size], their log-probabilities [B] and the next state [B, S]."""
Check = Callable[[Obs, np.ndarray | None, np.ndarray, np.ndarray], None]
"""Raises if the observations or rewards of some environments are unfit. It is also given all episodes' lengths."""

WORTH_HANDING_OVER = 8
"""The fewest steps in a rollout for which workers act. For fewer, sending the weights costs more than round trips."""


class Ongoing(NamedTuple):
    """The episodes under way, one in each of B environments."""

    key: int  # of every episode's seed
    begun: np.ndarray  # [B]: how many episodes each environment has begun
    returns: np.ndarray  # [B]
    lengths: np.ndarray  # [B]

    def part(self, env_indices: slice) -> "Ongoing":
        """A view of some environments."""
        return Ongoing(self.key, self.begun[env_indices], self.returns[env_indices], self.lengths[env_indices])


@dataclass
class Stepper:
    batch: Batch
    actions: Actions
    ongoing: Ongoing
    check: Check
    first: int = 0  # the number of environment 0, where the batch is one share of a larger one
    stride: int = 1  # and how far apart their numbers are
    around: AbstractContextManager = field(default_factory=nullcontext)  # entered for each call of the environments
    foresee: Callable[[np.ndarray, np.ndarray], None] | None = None
    """Is told the numbers of environments that have just been restarted, and the seeds of their next episodes."""

    @cached_property
    def _everyone(self) -> np.ndarray:
        return np.arange(self.batch.size)

    def _numbers_and_seeds(self, env_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numbers = self.first + self.stride * env_indices
        return numbers, episode_seeds(self.ongoing.key, numbers, self.ongoing.begun[env_indices])

    def reset(self, env_indices: np.ndarray) -> Obs:
        _, begun, returns, lengths = self.ongoing
        with self.around:
            obs = self.batch.reset(env_indices, self._numbers_and_seeds(env_indices)[1])
        begun[env_indices] += 1
        returns[env_indices], lengths[env_indices] = 0.0, 0
        self.check(obs, None, env_indices, lengths)
        return obs

    def fill(self, rollout: Rollout, act: Act, endings: list[Endings]) -> Iterator[None]:
        """Fill `rollout` and add to `endings`. It yields after each call of the environments, for a pause."""
        for t in range(len(rollout.live)):
            step = self.step(rollout, t, act(t))
            yield
            if len(ended := rollout.inputs.starts[t + 1].nonzero()[0]):
                endings.append(self.restart(rollout, t, step, ended))
                yield

    def step(self, rollout: Rollout, t: int, choice: tuple[np.ndarray, np.ndarray, np.ndarray]) -> Step:
        """Take a step with what `Act` gave, check it, and record it."""
        actions, rollout.log_probs[t], rollout.states[t + 1] = choice
        with self.around:
            step = self.batch.step(self.actions.decode(actions))
        _, _, returns, lengths = self.ongoing
        rollout.live[t] = True if step.idle is None else ~step.idle
        returns += step.reward
        lengths += rollout.live[t]
        self.check(step.obs, step.reward, self._everyone, lengths)

        rollout.ends.terminated[t], rollout.ends.truncated[t] = step.terminated, step.truncated
        rollout.inputs.last_action[t + 1], rollout.inputs.last_reward[t + 1] = actions, step.reward
        rollout.inputs.starts[t + 1] = step.ended
        for path, leaf in step.obs.items():
            rollout.inputs.obs[path][t + 1] = leaf
        return step

    def restart(self, rollout: Rollout, t: int, step: Step, ended: np.ndarray) -> Endings:
        """Begin new episodes where that step `ended` some."""
        (_, _, returns, lengths), played = self.ongoing, ended[rollout.live[t, ended]].tolist()
        episodes = [(float(returns[i]), int(lengths[i]), step.metrics.get(i, {})) for i in played]
        endings = Endings(t, {path: leaf[ended] for path, leaf in step.obs.items()}, episodes)
        for path, leaf in self.reset(ended).items():
            rollout.inputs.obs[path][t + 1, ended] = leaf
        if self.foresee:
            self.foresee(*self._numbers_and_seeds(ended))
        return endings
