"""Hindsight (Andrychowicz et al. 2017): replay steps as if their goal had been something that they went on to achieve.

It applies to environments with Gymnasium-Robotics' goal interface: a Dict observation with `achieved_goal` and
`desired_goal`, and the methods that `goal_rules.py` describes. It relabels only by rules that reproduce real steps.
"""

import math
import warnings
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from tropism.envs.changes import Values, set_on
from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.experience.goal_rules import ACHIEVED, DESIRED, Rule, try_out
from tropism.experience.replay import BeyondRules, Replay
from tropism.experience.windows import Windows
from tropism.randomness import callers_own
from tropism.rollout import Rollout
from tropism.spaces import ROOT, Obs, Observations

_SHARE = 0.8  # of the windows, that get a new goal
_TOLERANCE = 1e-3  # relative, between two rewards
_OFF = "Set hindsight=False to train without it and without this warning."


def _warn_of(name: str, obstacle: str) -> None:
    warnings.warn(f"{name} has goals, but is trained without hindsight: {obstacle}. {_OFF}", stacklevel=1)


def has_goals(space: gym.Space) -> bool:
    return isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.spaces.keys()


def _can_be_desired(space: Any) -> bool:
    """Whether any achieved goal can take the desired one's place. A Box's bounds do not matter to the networks."""

    def fits(one: Any, other: Any) -> bool:
        if isinstance(one, Box) and isinstance(other, Box):
            return one.shape == other.shape and np.can_cast(one.dtype, other.dtype, "same_kind")
        return one == other

    achieved, desired = (Observations(space[key]).leaves for key in (ACHIEVED, DESIRED))
    return achieved.keys() == desired.keys() and all(fits(achieved[path], desired[path]) for path in desired)


class Hindsight:
    """Keeps a copy of the environment that it never steps again, for the sake of its rules.

    What a reward owes to `info`, such as a cost of effort, is right if it is simply added: a step keeps whatever it
    earned beyond the rule's answer.
    """

    def __init__(self, env: gym.Env, name: str) -> None:
        self._env, self._name, self.given_up = env, name, False
        self._map, self._endings = RewardMap(), EndingRewards()
        self._wrong_rewards, self._wrong_endings = Disagreements(), Disagreements()
        self._goals = goals = Observations(env.observation_space[DESIRED])  # type: ignore[index]
        trial = try_out(env, goals)
        self._reward = Rule(env.get_wrapper_attr("compute_reward"), goals, trial)
        self._terminated: Rule | None = None
        with suppress(AttributeError, NotImplementedError):
            self._terminated = Rule(env.get_wrapper_attr("compute_terminated"), goals, trial)
        self._at_goal = self._reward(trial.achieved, trial.achieved)
        self._ends_at_goal = bool(self._terminated and self._terminated(trial.achieved, trial.achieved).all())
        if self._reward.reads_info:  # only these steps have the `info` with which its answer can be compared
            method = env.get_wrapper_attr("compute_reward")
            answers, real = np.array([(np.ravel(method(*given))[0], reward) for *given, reward in trial.steps], float).T
            self._map.fit(answers, real)
            if self._map.misses(answers, real).any():
                self._map = RewardMap()

    @classmethod
    def of(cls, task: Task) -> "Hindsight | None":
        """None where it does not apply. An environment that has goals is told why."""
        if not has_goals(task.whole_observation_space):
            return None
        if not has_goals(task.observation_space):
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
        _warn_of(task.name, obstacle)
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
        rewards = self._map(self._at_goal)
        stays = not (self._ends_at_goal or self._endings.meet_goal(rewards).all())
        return 0.0 if self.given_up else float(np.abs(rewards).max()) / (1 - gamma if stays and gamma < 1 else 1)

    def beyond_rules(self, rollout: Rollout) -> BeyondRules:
        """Compare fresh steps with the rules, and give what those do not explain. `set_env` may change them later."""
        live, terminated = rollout.live, rollout.ends.terminated[rollout.live]
        beyond = BeyondRules(np.zeros(live.shape, np.float32), rollout.ends.terminated & live)
        if self.given_up:
            return beyond
        after = rollout.transitions().next_obs
        achieved, desired = (self._goal(after, key, live) for key in (ACHIEVED, DESIRED))
        real, answers = rollout.rewards[live], self._answers(achieved, desired)
        unexplained = np.ones(len(real), bool)
        if not self._reward.reads_info:
            self._map.fit(answers, real)
            unexplained = self._map.misses(answers, real)
            self._wrong_rewards.add(real != 0, unexplained)  # a zero agrees under any scale, and so shows nothing
        beyond.reward[live] = (real - self._map(answers)) * unexplained
        if self._terminated and not self._wrong_endings.too_many:
            claimed = self._terminated(achieved, desired) != 0
            self._wrong_endings.add(claimed, claimed & ~terminated)
            beyond.ending[live] &= ~claimed
        for_goal = real - beyond.reward[live]
        self._endings.add(for_goal[~terminated], for_goal[beyond.ending[live]])
        if self._wrong_rewards.too_many:
            self._give_up(
                f"a step earned {real[unexplained][0]:g} where its compute_reward gives {answers[unexplained][0]:g}. "
                "Put the whole reward in compute_reward, and have any wrapper that changes rewards define it too"
            )
        elif self._endings.unexplained:
            self._give_up("its episodes end at the goal only at times, so the ending of a new goal cannot be known")
        return beyond

    def _give_up(self, obstacle: str) -> None:
        self.given_up = True
        _warn_of(self._name, obstacle)

    def relabel(self, windows: Windows, replay: Replay, rng: np.random.Generator) -> Windows:
        """Give most windows, in place, a goal that was achieved after their first trained step.

        All of a window's steps get the one goal, and it ends where that goal would have ended the episode. So an
        n-step return adds up the rewards of one task, and stops where that task does.
        """
        if self.given_up:
            return windows
        obs, rewards, beyond = windows.inputs.obs, windows.inputs.last_reward, replay.beyond_rules(windows)
        later = replay.later(rng, windows, self._paths(ACHIEVED).values())
        goals, chosen = self._goal(later, ACHIEVED), rng.random(len(windows.state)) < _SHARE
        if not self._reward.reads_info:  # then nothing says what such a step would earn under another goal
            chosen &= ~beyond.reward.any(0)
        t, n = np.nonzero(windows.valid & chosen)
        achieved, new = self._goal(obs, ACHIEVED, (t + 1, n)), {path: leaf[n] for path, leaf in goals.items()}
        by_rule = self._map(self._answers(achieved, new))
        earned = by_rule + beyond.reward[t, n]
        terminated = beyond.ending & ~self._endings.meet_goal(rewards[1:] - beyond.reward)
        terminated[t, n] |= self._endings.meet_goal(by_rule)
        if self._terminated and not self._wrong_endings.too_many:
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

    def _answers(self, achieved: Obs, desired: Obs) -> np.ndarray:
        rewards = self._reward(achieved, desired)
        if not np.isfinite(rewards).all():
            raise RunError(f"The compute_reward of {self._name} gave a reward that is not finite. {_OFF}")
        return rewards

    def set_env(self, values: Values) -> None:
        set_on(self._env, values, self._name)

    def state(self) -> dict[str, Any]:
        evidence = self._map, self._endings, self._wrong_rewards, self._wrong_endings
        rules = [rule and rule.state() for rule in (self._reward, self._terminated)]
        return {"evidence": [astuple(each) for each in evidence], "rules": rules, "given_up": self.given_up}

    def restore(self, state: dict[str, Any]) -> None:
        reward_map, endings, wrong_rewards, wrong_endings = state["evidence"]
        self._map, self._endings, self.given_up = RewardMap(*reward_map), EndingRewards(*endings), state["given_up"]
        self._wrong_rewards, self._wrong_endings = Disagreements(*wrong_rewards), Disagreements(*wrong_endings)
        for rule, saved in zip((self._reward, self._terminated), state["rules"]):
            if rule:
                rule.restore(saved)

    def close(self) -> None:
        self._env.close()


@dataclass
class Disagreements:
    """Real steps that a rule got wrong. A few come of rounding at a threshold. More mean that it is not the task's."""

    cases: int = 0
    wrong: int = 0

    def add(self, cases: np.ndarray, wrong: np.ndarray) -> None:
        self.cases += int((cases | wrong).sum())
        self.wrong += int(wrong.sum())

    @property
    def too_many(self) -> bool:
        return self.wrong > 2 + 0.01 * self.cases


@dataclass
class RewardMap:
    """From `compute_reward`'s answers to real rewards, which a wrapper may have scaled and shifted."""

    slope: float = 1.0
    intercept: float = 0.0
    first_answer: float | None = None  # which the map was made to fit
    settled: bool = False  # whether it has met a second answer, and so cannot change

    def __call__(self, answers: np.ndarray) -> np.ndarray:
        return self.slope * answers + self.intercept

    def misses(self, answers: np.ndarray, real: np.ndarray) -> np.ndarray:
        mapped = self(answers)
        size = max(np.abs(mapped).max(initial=0), abs(self.intercept))
        return ~np.isclose(real, mapped, rtol=_TOLERANCE, atol=0.1 * _TOLERANCE * size)

    def fit(self, answers: np.ndarray, real: np.ndarray) -> None:
        """Two different answers fix it. Until there is a second, it is a pure scale if that fits the first."""
        if self.settled or not len(answers):
            return
        if self.first_answer is None:
            self.first_answer = answer = float(answers[0])
            if self.misses(answers[:1], real[:1])[0] and answer * real[0] > 0:
                self.slope = float(real[0]) / answer
            elif self.misses(answers[:1], real[:1])[0]:
                self.intercept = float(real[0]) - answer
        far = int(np.abs(answers - self.first_answer).argmax())
        run, first_real = float(answers[far]) - self.first_answer, self.slope * self.first_answer + self.intercept
        if abs(run) > 0.1 * abs(self.first_answer) and (slope := float(real[far] - first_real) / run) > 0:
            self.settled = True
            if self.misses(answers[far : far + 1], real[far : far + 1])[0]:
                self.slope, self.intercept = slope, first_real - slope * self.first_answer


@dataclass
class EndingRewards:
    """The range of the rewards of steps that went on, and of those that ended for no reason that a rule gives.

    If some ending was paid more than any step that went on, then meeting the goal ends an episode.
    """

    least_going: float = math.inf
    most_going: float = -math.inf
    least_ending: float = math.inf
    most_ending: float = -math.inf
    count: int = 0  # of the endings

    def add(self, going: np.ndarray, ending: np.ndarray) -> None:
        self.least_going, self.most_going = going.min(initial=self.least_going), going.max(initial=self.most_going)
        self.least_ending = ending.min(initial=self.least_ending)
        self.most_ending = ending.max(initial=self.most_ending)
        self.count += len(ending)

    def meet_goal(self, rewards: np.ndarray) -> np.ndarray:
        """Which of some rewards would have ended their episodes."""
        return (rewards > self._limit) & (self.most_ending > self._limit)

    @property
    def _limit(self) -> float:
        sizes = [abs(x) for x in (self.most_going, self.most_ending) if math.isfinite(x)]
        return self.most_going + _TOLERANCE * max(sizes, default=0.0)

    @property
    def unexplained(self) -> bool:
        """Whether episodes end only at the goal, and yet not whenever they are there: as if it had to be held."""
        at_best = self.least_going < self.most_going <= self.least_ending and self.most_ending <= self._limit
        return at_best and self.count > 2
