"""Hindsight (Andrychowicz et al. 2017): replay steps as if their goal had been something that they went on to achieve.

It applies to environments with Gymnasium-Robotics' goal interface: a Dict observation with `achieved_goal` and
`desired_goal`, a method `compute_reward(achieved, desired, info)`, and perhaps `compute_terminated` with the same
arguments.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict

from tropism.envs.changes import Values, set_on
from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.experience.replay import Replay, Windows
from tropism.randomness import callers_own
from tropism.spaces import ROOT, Obs, Observations

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_SHARE = 0.8  # of the windows, that get a new goal
_TRIAL_STEPS = 3
_OFF = "Set hindsight=False to train without it and without this warning."


def _has_goals(space: gym.Space) -> bool:
    return isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def _shapes(space: Any, key: str) -> dict[str, tuple]:
    return {path: leaf.shape for path, leaf in Observations(space[key]).leaves.items()}


class _Rule:
    """One of the environment's `compute_` methods, for many goals at a time. Goals are `Obs` of the goal's space."""

    def __init__(self, method: Callable[..., Any], goals: Observations, info: dict[str, Any], trial: tuple[Obs, Obs]):
        """Many such methods take only one goal, and give a wrong answer for several with no error. So it is tried."""
        self._method, self._goals, self._info = method, goals, info
        expected, self._takes_many = self._one_by_one(*trial, info), False
        self.reads_info = True
        with suppress(Exception):
            self._takes_many = np.array_equal(self._at_once(*trial).round(5), expected.round(5))
        with suppress(Exception):
            self.reads_info = not np.array_equal(self._one_by_one(*trial, {}), expected)

    def __call__(self, achieved: Obs, desired: Obs) -> np.ndarray:
        if not len(next(iter(achieved.values()))):
            return np.zeros(0)
        with callers_own():
            if self._takes_many:
                return self._at_once(achieved, desired)
            return self._one_by_one(achieved, desired, self._info)

    def _at_once(self, achieved: Obs, desired: Obs) -> np.ndarray:
        return np.ravel(self._method(self._goals.nest(achieved), self._goals.nest(desired), self._info)).astype(float)

    def _one_by_one(self, achieved: Obs, desired: Obs, info: dict[str, Any]) -> np.ndarray:
        answers = [self._method(one, other, info) for one, other in zip(self._rows(achieved), self._rows(desired))]
        return np.array(answers, float).reshape(len(answers))

    def _rows(self, goals: Obs) -> Any:
        if ROOT in goals:  # not nested
            return goals[ROOT]
        return [self._goals.nest(dict(zip(goals, row))) for row in zip(*goals.values())]


class Hindsight:
    """Keeps a copy of the environment that it never steps again, for the sake of its rules.

    The replay keeps no `info`, so the rules are given that of one trial step. What a reward owes to `info`, such as a
    cost of effort, is then right if it is simply added: a step keeps whatever it earned beyond the rule's answer.
    """

    def __init__(self, env: gym.Env, name: str) -> None:
        self._env, self._name, self._warned = env, name, False
        self._changed = False  # by `set_env`, after which older steps need not have earned what the rule says
        self._goals = goals = Observations(env.observation_space[DESIRED])  # type: ignore[index]
        info, trial = self._try_out()
        self._reward = _Rule(env.get_wrapper_attr("compute_reward"), goals, info, trial)
        self._terminated: _Rule | None = None
        with suppress(AttributeError, NotImplementedError):
            self._terminated = _Rule(env.get_wrapper_attr("compute_terminated"), goals, info, trial)
        self._some_goals = trial[0]

    @classmethod
    def of(cls, task: Task) -> "Hindsight | None":
        """None where it does not apply. An environment that has goals is told why."""
        if not _has_goals(task.whole_observation_space):
            return None
        if not _has_goals(task.observation_space):
            obstacle = f"the policy does not see both {ACHIEVED} and {DESIRED}. Add them to obs_keys"
        elif task.num_envs is not None:
            obstacle = "it is a ready vector environment, and its id or a function that makes one is needed"
        elif _shapes(task.observation_space, ACHIEVED) != _shapes(task.observation_space, DESIRED):
            obstacle = f"its {ACHIEVED} and {DESIRED} differ in shape"
        else:
            with callers_own():
                env, obstacle = task.make(), "it has no method compute_reward(achieved_goal, desired_goal, info)"
                try:
                    if env.has_wrapper_attr("compute_reward"):
                        return task.changes.follow(cls(env, task.name))
                except Exception as error:
                    obstacle = f"trying its goal methods raised {error!r}"
                env.close()
        warnings.warn(f"{task.name} has goals, but is trained without hindsight: {obstacle}. {_OFF}", stacklevel=1)
        return None

    def _try_out(self) -> tuple[dict[str, Any], tuple[Obs, Obs]]:
        """A step's `info`, and pairs of goals, some met and some not, whose number is none of a goal's dimensions."""
        actions, infos, seen = deepcopy(self._env.action_space), [], []
        actions.seed(0)
        for seed in range(_TRIAL_STEPS):
            self._env.reset(seed=seed)
            obs, _, terminated, _, info = self._env.step(actions.sample())
            infos.append((bool(terminated), seed, deepcopy(info)))
            seen += [self._goals.flatten(obs[key]) for key in (ACHIEVED, DESIRED)]
        count = len(seen) ** 2
        while any(count in leaf.shape for leaf in self._goals.leaves.values()):
            count += 1
        rows = np.arange(count) % len(seen), np.arange(count) // len(seen) % len(seen)
        first, second = ({path: np.stack([goal[path] for goal in seen])[at] for path in seen[0]} for at in rows)
        return min(infos)[2], (first, second)

    def _paths(self, key: str) -> dict[str, str]:
        """From the paths within a goal to the paths within an observation."""
        return {path: path.replace(ROOT, f"{ROOT}.{key}", 1) for path in self._goals.leaves}

    def _goal(self, obs: Obs, key: str, index: Any = ...) -> Obs:
        return {inner: obs[outer][index] for inner, outer in self._paths(key).items()}

    def as_if_achieved(self, obs: Obs) -> Obs:
        """The observations, with what was achieved as their goal."""
        achieved = self._goal(obs, ACHIEVED)
        return obs | {outer: achieved[inner] for inner, outer in self._paths(DESIRED).items()}

    def return_at_goal(self, gamma: float) -> float:
        """The size of the return for being at a goal, which real episodes may not have shown yet."""
        goals = self._some_goals
        stays = self._terminated is None or not self._terminated(goals, goals).all()
        return float(np.abs(self._reward(goals, goals)).max()) / (1 - gamma if stays and gamma < 1 else 1)

    def relabel(self, windows: Windows, replay: Replay, rng: np.random.Generator) -> Windows:
        """Give most windows, in place, a goal that was achieved after their first trained step.

        All of a window's steps get the one goal, and it ends where that goal would have ended the episode. So an
        n-step return adds up the rewards of one task, and stops where that task does.
        """
        obs, rewards = windows.inputs.obs, windows.inputs.last_reward
        later = replay.later(rng, windows, self._paths(ACHIEVED).values())
        goals, chosen = self._goal(later, ACHIEVED), rng.random(len(windows.state)) < _SHARE
        t, n = np.nonzero(windows.valid & chosen)
        achieved, desired = (self._goal(obs, key, (t + 1, n)) for key in (ACHIEVED, DESIRED))
        new = {path: leaf[n] for path, leaf in goals.items()}

        real, by_rule, earned = rewards[t + 1, n], self._reward(achieved, desired), self._reward(achieved, new)
        if self._reward.reads_info:
            earned = earned + real - by_rule
        elif not self._changed:
            chosen[n[self._disagreements(real, by_rule)]] = False
        if not np.isfinite(earned).all():
            raise RunError(f"The compute_reward of {self._name} gave a reward that is not finite. {_OFF}")

        terminated = windows.terminated.copy()
        if self._terminated is not None:
            ended = np.flatnonzero(terminated[t, n])  # those that their goal did not end, a fall say, still end
            by_goal = self._terminated(*({path: x[ended] for path, x in g.items()} for g in (achieved, desired)))
            terminated[t[ended], n[ended]] = by_goal == 0
            terminated[t, n] |= self._terminated(achieved, new) != 0
        valid = windows.valid & (np.cumsum(terminated, 0) == terminated)
        chosen &= (windows.trained & valid).any(0)

        for inner, outer in self._paths(DESIRED).items():
            obs[outer][:, chosen] = goals[inner][chosen]
        rewards[t + 1, n] = np.where(chosen[n], earned, real)
        windows.valid[:, chosen] = valid[:, chosen]
        windows.terminated[:, chosen] = (terminated & valid)[:, chosen]
        windows.trained[:] &= windows.valid
        return windows

    def _disagreements(self, real: np.ndarray, by_rule: np.ndarray) -> np.ndarray:
        """Steps that did not earn what the rule says, and so keep their goal. A few come of rounding at a threshold."""
        wrong = ~np.isclose(real, by_rule, rtol=1e-3, atol=1e-4 * np.abs(by_rule).max(initial=0))
        if np.count_nonzero(wrong) > 2 + 0.01 * len(wrong) and not self._warned:
            self._warned = True
            warnings.warn(
                f"A step of {self._name} earned {real[wrong][0]:g} where its compute_reward gives "
                f"{by_rule[wrong][0]:g}, so hindsight leaves such steps alone. Put the whole reward in compute_reward, "
                f"and have any wrapper that changes rewards define it too. {_OFF}",
                stacklevel=1,
            )
        return wrong

    def set_env(self, values: Values) -> None:
        set_on(self._env, values, self._name)
        self._changed = self._changed or bool(values)

    def close(self) -> None:
        self._env.close()
