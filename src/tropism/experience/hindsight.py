"""Hindsight (Andrychowicz et al. 2017): replay steps as if their goal had been something that they went on to achieve.

It applies to environments with Gymnasium-Robotics' goal interface: a Dict observation with `achieved_goal` and
`desired_goal`, and the methods that `goal_rules.py` describes.
"""

import warnings
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from tropism.envs.changes import Values, set_on
from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.experience.goal_rules import ACHIEVED, DESIRED, Rule, try_out
from tropism.experience.replay import BeyondRules, Replay, Windows
from tropism.experience.rollout import Rollout
from tropism.randomness import callers_own
from tropism.spaces import ROOT, Obs, Observations

_SHARE = 0.8  # of the windows, that get a new goal
_OFF = "Set hindsight=False to train without it and without this warning."


def _has_goals(space: gym.Space) -> bool:
    return isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def _can_be_desired(space: Any) -> bool:
    """Whether any achieved goal can take the desired one's place. A Box's bounds do not matter to the networks."""

    def fits(one: Any, other: Any) -> bool:
        if isinstance(one, Box) and isinstance(other, Box):
            return one.shape == other.shape and np.can_cast(one.dtype, other.dtype, "same_kind")
        return one == other

    achieved, desired = (Observations(space[key]).leaves for key in (ACHIEVED, DESIRED))
    return achieved.keys() == desired.keys() and all(fits(achieved[path], desired[path]) for path in desired)


def _rows(goals: Obs, index: Any) -> Obs:
    return {path: leaf[index] for path, leaf in goals.items()}


class Hindsight:
    """Keeps a copy of the environment that it never steps again, for the sake of its rules.

    What a reward owes to `info`, such as a cost of effort, is right if it is simply added: a step keeps whatever it
    earned beyond the rule's answer.
    """

    def __init__(self, env: gym.Env, name: str) -> None:
        self._env, self._name, self._warned = env, name, False
        self._rewarded, self._disagreed = 0, 0  # steps, counted only to decide on the warning
        self._goals = goals = Observations(env.observation_space[DESIRED])  # type: ignore[index]
        trial = try_out(env, goals)
        self._reward = Rule(env.get_wrapper_attr("compute_reward"), goals, trial)
        self._terminated: Rule | None = None
        with suppress(AttributeError, NotImplementedError):
            self._terminated = Rule(env.get_wrapper_attr("compute_terminated"), goals, trial)
        self._some_goals = trial.achieved

    @classmethod
    def of(cls, task: Task) -> "Hindsight | None":
        """None where it does not apply. An environment that has goals is told why."""
        if not _has_goals(task.whole_observation_space):
            return None
        if not _has_goals(task.observation_space):
            obstacle = f"the policy does not see both {ACHIEVED} and {DESIRED}. Add them to obs_keys"
        elif task.num_envs is not None:
            obstacle = "it is a ready vector environment, and its id or a function that makes one is needed"
        elif not _can_be_desired(task.observation_space):
            obstacle = f"its {ACHIEVED} does not fit the space of its {DESIRED}. Give both the same space"
        else:
            with callers_own():
                env, obstacle = task.make(), "it has no method compute_reward(achieved_goal, desired_goal, info)"
                try:
                    if env.has_wrapper_attr("compute_reward"):
                        hindsight = cls(env, task.name)
                        if not hindsight._takes_outcome_from_info():
                            return task.changes.follow(hindsight)
                        obstacle = "its rules read from info whether the goal is met. Have them compare the two goals"
                except Exception as error:
                    obstacle = f"trying a step and its goal methods raised {error!r}"
                env.close()
        warnings.warn(f"{task.name} has goals, but is trained without hindsight: {obstacle}. {_OFF}", stacklevel=1)
        return None

    def _takes_outcome_from_info(self) -> bool:
        if self._reward.reads_info and self._reward.ignores_goals:
            return True
        return any(rule.reads_success for rule in (self._reward, self._terminated) if rule)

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

    def beyond_rules(self, rollout: Rollout) -> BeyondRules:
        """What the rules do not explain of fresh steps. It is found at once, since `set_env` may change them later."""
        live, after = rollout.live, rollout.transitions().next_obs
        achieved, desired = (self._goal(after, key, live) for key in (ACHIEVED, DESIRED))
        real, by_rule = rollout.rewards[live], self._rewards(achieved, desired)
        beyond = BeyondRules(np.zeros(live.shape, np.float32), rollout.ends.terminated & live)
        beyond.reward[live] = (real - by_rule) * (self._reward.reads_info or self._disagreements(real, by_rule))
        if self._terminated is not None:
            ended = beyond.ending.copy()
            beyond.ending[ended] = self._terminated(_rows(achieved, ended[live]), _rows(desired, ended[live])) == 0
        return beyond

    def relabel(self, windows: Windows, replay: Replay, rng: np.random.Generator) -> Windows:
        """Give most windows, in place, a goal that was achieved after their first trained step.

        All of a window's steps get the one goal, and it ends where that goal would have ended the episode. So an
        n-step return adds up the rewards of one task, and stops where that task does.
        """
        obs, rewards, beyond = windows.inputs.obs, windows.inputs.last_reward, replay.beyond_rules(windows)
        later = replay.later(rng, windows, self._paths(ACHIEVED).values())
        goals, chosen = self._goal(later, ACHIEVED), rng.random(len(windows.state)) < _SHARE
        if not self._reward.reads_info:  # then nothing says what such a step would earn under another goal
            chosen &= ~beyond.reward.any(0)
        t, n = np.nonzero(windows.valid & chosen)
        achieved, new = self._goal(obs, ACHIEVED, (t + 1, n)), _rows(goals, n)
        earned = self._rewards(achieved, new) + beyond.reward[t, n]

        terminated = beyond.ending if self._terminated else windows.terminated.copy()
        if self._terminated:
            terminated[t, n] |= self._terminated(achieved, new) != 0
        valid = windows.valid & (np.cumsum(terminated, 0) == terminated)
        chosen &= (windows.trained & valid).any(0)

        for inner, outer in self._paths(DESIRED).items():
            obs[outer][:, chosen] = goals[inner][chosen]
        rewards[t + 1, n] = np.where(chosen[n], earned, rewards[t + 1, n])
        windows.valid[:, chosen] = valid[:, chosen]
        windows.terminated[:, chosen] = (terminated & valid)[:, chosen]
        windows.trained[:] &= windows.valid
        return windows

    def _rewards(self, achieved: Obs, desired: Obs) -> np.ndarray:
        rewards = self._reward(achieved, desired)
        if not np.isfinite(rewards).all():
            raise RunError(f"The compute_reward of {self._name} gave a reward that is not finite. {_OFF}")
        return rewards

    def _disagreements(self, real: np.ndarray, by_rule: np.ndarray) -> np.ndarray:
        """Steps that did not earn what the rule says, and so keep their goal. A few come of rounding at a threshold."""
        wrong = ~np.isclose(real, by_rule, rtol=1e-3, atol=1e-4 * np.abs(by_rule).max(initial=0))
        self._rewarded += int((wrong | (real != 0)).sum())  # a zero agrees under any scale, and so shows nothing
        self._disagreed += int(wrong.sum())
        if wrong.any() and self._disagreed > 2 + 0.01 * self._rewarded and not self._warned:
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

    def close(self) -> None:
        self._env.close()
