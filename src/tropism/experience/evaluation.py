"""Scores a policy on environments and random streams of its own, so that it cannot change training."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tropism.envs.backends.envpool import PoolBatch
from tropism.envs.batch import SUCCESS_KEYS
from tropism.envs.stale import own_changes
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.episodes import STEP_LIMIT, acting_with, play
from tropism.policy import Policy, check_fit
from tropism.policy.actors import Actor
from tropism.rollout import Episode
from tropism.seeding import derive, episode_seeds, stream


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    """Each episode's sum of raw rewards."""
    lengths: list[int]
    metrics: dict[str, float]
    """The means of what the task reported at the episodes' ends. A muscle task's conditions count equally."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))


def mean_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each metric's mean over the episodes that reported it. One that left out a flag of success has failed."""
    means = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
        counted = [e.metrics.get(name, 0.0) for e in episodes if name in e.metrics or name in SUCCESS_KEYS]
        means[name] = float(np.mean(counted))
    return means


def _mean_over_conditions(ended: dict[int, Episode], conditions: int) -> dict[str, float]:
    """Each condition counts once, however many of the numbered episodes fell to it."""
    groups = ([ended[number] for number in sorted(ended) if number % conditions == k] for k in range(conditions))
    return mean_metrics([Episode(0.0, 0, mean_metrics(group)) for group in groups if group])


def plays_greedily(policy: Policy, greedy: bool | None = None) -> bool:
    """As asked, or else as the policy's run noted that it should be judged."""
    return bool(policy.notes.get("greedy", True) if greedy is None else greedy)


class Evaluator:
    """Keeps its environments open from one evaluation to the next. The same seed gives the same episodes each time."""

    def __init__(self, task: Task, episodes: int, max_steps: int | None = None) -> None:
        if episodes < 1:
            raise UsageError(f"An evaluation needs at least one episode, not {episodes}.")
        self.task, self.episodes = task, episodes
        self.max_steps = max_steps or task.max_episode_steps or STEP_LIMIT
        with own_changes():
            self.batch = task.open(min(episodes, 256 if task.evaluation_backend == "native" else 10), evaluation=True)

    def __call__(
        self,
        policy: Policy,
        seed: int,
        greedy: bool | None = None,
        fused: bool = True,
        budget: float = math.inf,
        after_step: Callable[[int], None] = lambda ended: None,
    ) -> Evaluation:
        """It plays fewer episodes to keep near a `budget` of steps. `after_step` is told how many are over."""
        check_fit(policy, self.task)
        actor = Actor(policy, self.batch.size, fused)
        seeds = episode_seeds(derive(seed, "evaluation"), np.arange(self.episodes), 0)
        conditions = self.task.conditions
        seeds += np.arange(self.episodes) % conditions - seeds % conditions  # each in turn
        act = acting_with(actor, None if plays_greedily(policy, greedy) else stream(seed, "evaluation"))
        ended: dict[int, Episode] = {}
        if isinstance(self.batch, PoolBatch):
            self.batch.close()  # a pool takes seeds only when it is built, which its next reset then does
        with own_changes(), actor.acting():
            for move in play(self.batch, self.task.name, policy, act, seeds, self.max_steps, budget=budget):
                ended |= move.ended
                after_step(len(ended))
                if move.cut:
                    warnings.warn(
                        f"An evaluation episode was cut at {self.max_steps} steps. Set max_episode_steps.", stacklevel=1
                    )
        played = [ended[number] for number in sorted(ended)]
        metrics = _mean_over_conditions(ended, conditions)
        return Evaluation([e.total_reward for e in played], [e.length for e in played], metrics)

    def close(self) -> None:
        with own_changes():
            self.batch.close()


def evaluate(
    policy: Policy, task: Task, episodes: int, seed: int, greedy: bool | None = None, max_steps: int | None = None
) -> Evaluation:
    with closing(Evaluator(task, episodes, max_steps)) as evaluator:
        return evaluator(policy, seed, greedy)
