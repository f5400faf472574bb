"""Whether demonstrations were logged with a task's `wrappers`, as they must be, or from the bare environment.

Their first actions are played again in both, to see which gives observations and rewards like theirs.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.recipe import Recipe
from tropism.envs.task import Task
from tropism.errors import TropismError, UsageError
from tropism.rollout import Rollout
from tropism.spaces import MASK, Obs

LOG_WRAPPED = "`wrappers` are not applied to demonstrations, so log them from the wrapped environment."

_EPISODES, _SEEDS, _MANY_SEEDS, _STEPS = 8, 12, 200, 6
_ENV_INDEX = np.array([0])
_CLEARLY = 0.25  # of log-likelihood, for each number in which the two differ
_LIKE = 2.0  # deviations from the bare one's numbers, on average. Logs that start in mid-episode are like neither
_FARTHEST = 6.0  # deviations that count against a number


def refuse_unwrapped(rollouts: Sequence[Rollout], actions: Actions, task: Task, with_rewards: bool) -> None:
    if not task.wrapper_layers:
        return
    bare = replace(task.recipe, settings=task.settings.model_copy(update={"wrappers": ()}))
    with closing(bare()) as env:  # a clone needs no rewards, but they may be all that shows what its actions meant
        has_rewards = any(rollout.rewards.any() for rollout in rollouts)
        actions_differ = env.action_space != task.action_space
    with_rewards = with_rewards or (has_rewards and actions_differ)
    starts = _starts(task.recipe) if actions_differ else None  # what an action does shows best from the same start
    gains, distances = [], []
    for rollout in rollouts[:_EPISODES]:
        steps = min(rollout.steps, _STEPS)
        taken = actions.decode(rollout.actions[:steps, 0])
        seen = [_numbers({path: leaf[t] for path, leaf in rollout.inputs.obs.items()}) for t in range(steps + 1)]
        logged = np.column_stack([seen, rollout.inputs.last_reward[: steps + 1] * with_rewards]).ravel()
        logged[-len(seen[0]) - 1 : -1] = np.nan  # the last observation may be a stand-in
        seeds = np.arange(_SEEDS) if starts is None else _nearest(starts, seen[0])
        try:
            wrapped, plain = (_replays(recipe, seeds, taken, with_rewards) for recipe in (task.recipe, bare))
        except (TropismError, ValueError):  # they do not even fit the bare one
            return
        if wrapped.shape != plain.shape:
            return
        known = ~np.isnan(wrapped + plain + logged).any(0) & (wrapped != plain).any(0)
        floor = 0.05 * np.abs(wrapped - plain).mean(0)[known]  # for numbers that are the same in every episode
        logged, wrapped, plain = logged[known], wrapped[:, known], plain[:, known]
        gains.append(_likelihood(logged, plain, floor) - _likelihood(logged, wrapped, floor))
        distances.append(_distances(logged, plain, floor))
    if (gain := np.concatenate(gains)).size and gain.mean() > _CLEARLY and np.concatenate(distances).mean() < _LIKE:
        raise UsageError(
            f"The demonstrations look like {task.name} without {', '.join(task.wrapper_layers)}: their numbers are "
            f"those of the bare environment. {LOG_WRAPPED}"
        )


def _numbers(obs: Obs) -> np.ndarray:
    return np.concatenate([leaf.ravel() for path, leaf in sorted(obs.items()) if path != MASK], dtype=np.float64)


def _starts(recipe: Recipe) -> np.ndarray:
    """The first observation for each of many seeds."""
    with closing(SyncBatch(recipe, 1, recipe.name)) as batch:
        return np.array([_numbers(batch.reset(_ENV_INDEX, np.array([seed]))) for seed in range(_MANY_SEEDS)])


def _nearest(starts: np.ndarray, start: np.ndarray) -> np.ndarray:
    spread = np.where(starts.std(0), starts.std(0), np.inf)
    return np.argsort(np.square((starts - start) / spread).sum(1), kind="stable")[:_SEEDS]


def _replays(recipe: Recipe, seeds: np.ndarray, actions: np.ndarray, with_rewards: bool) -> np.ndarray:
    """For each of some seeds, each step's observation and reward end to end. NaN after an episode's end."""
    rows = []
    with closing(SyncBatch(recipe, 1, recipe.name)) as batch:
        for seed in seeds:
            first = _numbers(batch.reset(_ENV_INDEX, np.array([seed])))
            rows.append(row := np.full((len(actions) + 1, len(first) + 1), np.nan))
            row[0] = *first, 0.0
            for t, action in enumerate(actions, 1):
                step = batch.step(action[None])
                row[t] = *_numbers(step.obs), step.reward[0] * with_rewards
                if step.terminated[0] or step.truncated[0]:
                    break
    return np.reshape(rows, (_SEEDS, -1))


def _distances(logged: np.ndarray, replays: np.ndarray, floor: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(logged - replays.mean(0)) / (replays.std(0) + floor), _FARTHEST)


def _likelihood(logged: np.ndarray, replays: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The logarithm of each number's, under a normal distribution that is fitted to the replays'."""
    return -np.log(replays.std(0) + floor) - 0.5 * _distances(logged, replays, floor) ** 2
