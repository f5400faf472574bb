"""The clock and the evaluation of a race to a mark. They are the same for every library."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.speed.workloads import Race

EPISODES = 20
# Every run is judged from the same starts. On Pendulum, a well-trained policy's mean over twenty random starts runs
# from about -95 to -195, which would make a mark trivial for one seed and out of reach for another. These give -143.
FIRST_SEED = 10_060
GROWTH, LEAST_GAP = 1.1, 200  # between evaluations, the steps grow by this factor and by at least this many

Act = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]
"""Observations [EPISODES, ...] and a state (None at the start) to greedy actions and the next state."""


def make_env(race: Race) -> gym.Env:
    env = gym.make(race.env)
    if race.hide_velocity:
        return gym.wrappers.TransformObservation(env, lambda obs: obs[:2], gym.spaces.Box(-1.0, 1.0, (2,)))
    return env


class Referee:
    """Counts the process's CPU seconds from `start`, except while it evaluates. It ends a race after `limit`."""

    def __init__(self, race: Race, limit: float) -> None:
        self.mark, self.seconds, self.steps, self.reached = race.mark, 0.0, 0, False
        self._envs = [make_env(race) for _ in range(EPISODES)]
        self._limit = limit

    def start(self) -> None:
        self._since = time.process_time()

    def check(self, steps: int, act: Act, last: bool = False) -> bool:
        """Call after each update. Evaluates if that is due, and says whether the race is over."""
        if last or steps >= max(GROWTH * self.steps, self.steps + LEAST_GAP):
            self.seconds += time.process_time() - self._since
            self.steps, self.reached = steps, self._passes(act)
            self.start()
        return last or self.reached or self.seconds >= self._limit

    def _passes(self, act: Act) -> bool:
        obs = np.stack([env.reset(seed=FIRST_SEED + i)[0] for i, env in enumerate(self._envs)])
        live, state, total = set(range(EPISODES)), None, 0.0
        while live:
            actions, state = act(obs.copy(), state)
            for i in sorted(live):
                obs[i], reward, terminated, truncated, _ = self._envs[i].step(actions[i])
                total += float(reward)
                if terminated or truncated:
                    live.remove(i)
            if total / EPISODES < self.mark < 0:  # the tasks with negative marks pay no reward that could make it up
                return False
        return total / EPISODES >= self.mark
