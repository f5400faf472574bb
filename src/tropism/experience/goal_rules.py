"""An environment's rules for goals, tried out so that they can be asked about goals that it never set.

These are Gymnasium-Robotics' `compute_reward(achieved, desired, info)`, and perhaps `compute_terminated` with the same
arguments. The replay keeps no `info`, so they are given that of one trial step.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.trial import random_actions
from tropism.randomness import callers_own
from tropism.seeding import stream
from tropism.spaces import MASK, ROOT, Obs, Observations

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_TRIAL_STEPS = 3
_SUCCESS = "is_success"


class Trial(NamedTuple):
    """A step's `info`, and pairs of goals, some met and some not, whose number is none of a goal's dimensions."""

    info: dict[str, Any]
    achieved: Obs
    desired: Obs


def try_out(env: gym.Env, goals: Observations) -> Trial:
    """Take the first step of a few episodes."""
    actions, rng, infos, seen = Actions(env.action_space), stream(0), [], []
    for seed in range(_TRIAL_STEPS):
        mask = env.reset(seed=seed)[1].get(MASK)
        legal = np.ones(actions.logits, bool) if mask is None or actions.continuous else actions.mask(mask)
        action = random_actions(actions, {MASK: legal[None]}, rng)[0]
        obs, _, terminated, _, info = env.step(actions.member(action) if actions.nested else action)
        infos.append((bool(terminated), seed, deepcopy(info)))
        seen += [goals.flatten(obs[key]) for key in (ACHIEVED, DESIRED)]
    count = len(seen) ** 2
    while any(count in leaf.shape for leaf in goals.leaves.values()):
        count += 1
    rows = np.arange(count) % len(seen), np.arange(count) // len(seen) % len(seen)
    first, second = ({path: np.stack([goal[path] for goal in seen])[at] for path in seen[0]} for at in rows)
    return Trial(min(infos)[2], first, second)


class Rule:
    """One of the environment's `compute_` methods, for many goals at a time. Goals are `Obs` of the goal's space."""

    def __init__(self, method: Callable[..., Any], goals: Observations, trial: Trial) -> None:
        """Many such methods take only one goal, and give a wrong answer for several with no error. So it is tried."""
        self._method, self._goals, self._trial = method, goals, trial
        self._answers, self._takes_many = self._one_by_one(trial.achieved, trial.desired, trial.info), False
        with suppress(Exception):
            at_once = self._at_once(trial.achieved, trial.desired)
            self._takes_many = np.array_equal(at_once.round(5), self._answers.round(5))
        self.reads_info = self._changes_with({}) or self._changes_with(None)  # None shows up `info.get(key, 0)`

    @property
    def ignores_goals(self) -> bool:
        """Whether it gave one answer for all the trial's goals, met or not."""
        return bool(np.ptp(self._answers) == 0)

    @property
    def reads_success(self) -> bool:
        """Whether it takes `info`'s word for the goal being met, which is only ever about the real goal."""
        info = self._trial.info
        return _SUCCESS in info and self._changes_with({**info, _SUCCESS: np.logical_not(info[_SUCCESS]).astype(int)})

    def __call__(self, achieved: Obs, desired: Obs) -> np.ndarray:
        if not len(next(iter(achieved.values()))):
            return np.zeros(0)
        with callers_own():
            if self._takes_many:
                return self._at_once(achieved, desired)
            return self._one_by_one(achieved, desired, self._trial.info)

    def _changes_with(self, info: dict[str, Any] | None) -> bool:
        with suppress(Exception):
            return not np.array_equal(self._one_by_one(self._trial.achieved, self._trial.desired, info), self._answers)
        return True

    def _at_once(self, achieved: Obs, desired: Obs) -> np.ndarray:
        answers = self._method(self._goals.nest(achieved), self._goals.nest(desired), self._trial.info)
        return np.ravel(answers).astype(float)

    def _one_by_one(self, achieved: Obs, desired: Obs, info: dict[str, Any] | None) -> np.ndarray:
        answers = [self._method(one, other, info) for one, other in zip(self._rows(achieved), self._rows(desired))]
        return np.array(answers, float).reshape(len(answers))

    def _rows(self, goals: Obs) -> Any:
        if ROOT in goals:  # not nested
            return goals[ROOT]
        return [self._goals.nest(dict(zip(goals, row))) for row in zip(*goals.values())]
