"""Scores a policy on environments and random streams of its own, so that it cannot change training."""

import warnings
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.checks import Checker
from tropism.experience.rollout import Episode
from tropism.policy import Inputs, Policy
from tropism.policy.actors import GREEDY, Actor
from tropism.seeding import derive, episode_seeds, stream
from tropism.spaces import Actions, Observations

STEP_LIMIT = 30_000
"""Where an evaluation episode is cut if its environment has no time limit. A whole Atari game fits."""


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    """Each episode's sum of raw rewards."""
    lengths: list[int]
    metrics: dict[str, float]
    """The means of what the task reported at the episodes' ends."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))


def mean_metrics(episodes: list[Episode]) -> dict[str, float]:
    """Each metric's mean over the episodes that reported it."""
    names = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    return {name: float(np.mean([e.metrics[name] for e in episodes if name in e.metrics])) for name in names}


class Evaluator:
    """Keeps its environments open from one evaluation to the next."""

    def __init__(self, task: Task, episodes: int, max_steps: int | None = None) -> None:
        if episodes < 1:
            raise UsageError(f"An evaluation needs at least one episode, not {episodes}.")
        self.task, self.episodes = task, episodes
        self.max_steps = max_steps or task.max_episode_steps or STEP_LIMIT
        self.batch = task.open(min(episodes, 256 if task.evaluation_backend == "native" else 10), evaluation=True)

    def __call__(self, policy: Policy, seed: int, greedy: bool = True, fused: bool = True) -> Evaluation:
        check_fit(policy, self.task)
        actor = Actor(policy, fused)
        with actor.acting():
            played = self._play(actor, seed, greedy)
        return Evaluation([e.total_reward for e in played], [e.length for e in played], mean_metrics(played))

    def _play(self, actor: Actor, seed: int, greedy: bool) -> list[Episode]:
        """Slot s plays episodes s, s + size and so on, to their ends: taking the first to finish favours short ones."""
        batch, policy, size = self.batch, actor.policy, self.batch.size
        check, key, rng = (
            Checker(self.task.name, policy.observer),
            derive(seed, "evaluation"),
            stream(seed, "evaluation"),
        )
        slots, number = np.arange(size), np.arange(size)
        returns, lengths = np.zeros(size), np.zeros(size, np.int64)
        obs = batch.reset(slots, episode_seeds(key, number, 0))
        check(obs, None, slots, lengths)
        inputs = Inputs(obs, np.ones(size, bool), np.zeros((size, policy.actions.size), np.float32), np.zeros(size))
        state = np.zeros((size, policy.memory.state_size), np.float32)
        played: dict[int, Episode] = {}
        while len(played) < self.episodes:
            actions, _, state = actor(inputs.select(None), state, GREEDY if greedy else actor.noise(rng, len(slots)))
            step = batch.step(policy.actions.decode(actions), slots if len(slots) < size else None)
            returns[slots] += step.reward
            lengths[slots] += 1 if step.idle is None else ~step.idle
            check(step.obs, step.reward, slots, lengths)
            over = step.terminated | step.truncated
            inputs = Inputs(step.obs, over | (lengths[slots] >= self.max_steps), actions, step.reward)
            if not inputs.starts.any():
                continue
            for row in inputs.starts.nonzero()[0].tolist():
                slot = slots[row]
                if lengths[slot] and number[slot] < self.episodes:
                    played[number[slot]] = Episode(float(returns[slot]), int(lengths[slot]), step.metrics.get(row, {}))
                    number[slot] += size
                    if not over[row]:
                        warnings.warn(f"An evaluation episode was cut at {self.max_steps} steps.", stacklevel=1)
                returns[slot], lengths[slot] = 0.0, 0
            if batch.independent:
                going = number[slots] < self.episodes
                slots, inputs, state = slots[going], inputs.select(going), state[going]
            if len(fresh := slots[inputs.starts]):
                obs = batch.reset(fresh, episode_seeds(key, number[fresh], 0))
                check(obs, None, fresh, lengths)
                for path, leaf in obs.items():
                    inputs.obs[path][inputs.starts] = leaf
        return [played[index] for index in range(self.episodes)]

    def close(self) -> None:
        self.batch.close()


def evaluate(
    policy: Policy, task: Task, episodes: int, seed: int, greedy: bool = True, max_steps: int | None = None
) -> Evaluation:
    with closing(Evaluator(task, episodes, max_steps)) as evaluator:
        return evaluator(policy, seed, greedy)


def check_fit(policy: Policy, task: Task) -> None:
    """Refuse an environment whose observations or actions are shaped differently from the policy's."""
    mine, theirs = policy.observer.observations.leaves, Observations(task.observation_space).leaves
    if {path: leaf.shape for path, leaf in mine.items()} != {path: leaf.shape for path, leaf in theirs.items()}:
        raise UsageError(
            f"The policy observes {policy.observation_space}, but {task.name} gives {task.observation_space}."
        )
    actions = Actions(task.action_space)
    alike = (actions.groups, actions.size) == (policy.actions.groups, policy.actions.size)
    if not (alike and np.allclose(actions.offset, policy.actions.offset)):
        raise UsageError(f"The policy acts in {policy.action_space}, but {task.name} takes {task.action_space}.")
