"""A pendulum that goes wrong on request. Workers import this module, so it must not import PyTorch."""

import os
import signal
import time

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

FAULT = "TROPISM_DRILL_FAULT"
"""The environment variable that names the fault. Workers inherit it, and a run's files never see it."""
ID = f"{__name__}:FaultyPendulum-v0"
EPISODE = 10


class FaultyPendulum(PendulumEnv):
    """The fault comes once an episode's worth of steps has passed, which is more than a resume plays again."""

    taken = 0

    def step(self, action):
        self.taken += 1
        obs, reward, *rest = super().step(action)
        match self.taken > EPISODE and os.environ.get(FAULT):
            case "raise":
                raise KeyError("a mistake in the environment")
            case "exit":
                os._exit(3)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                print("hanging", flush=True)
                time.sleep(600)
            case "nan":
                reward = float("nan")
        return obs, reward, *rest


gym.register("FaultyPendulum-v0", f"{__name__}:FaultyPendulum", max_episode_steps=EPISODE)
