"""Work and environments that worker processes can import without PyTorch."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

DIAL = "tests.experiments.chores:Dial-v0"


def chore(item):
    if item == "raise":
        raise ZeroDivisionError("on purpose")
    if item == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if item == "hang":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)
    return os.getpid()


class Dial(gym.Env):
    """Four steps, each paid for being near 0.5. It cannot be drawn.

    While the file `broken` exists, it raises. The first to find the file `bell` presses Ctrl-C in its parent process,
    and then takes its time.
    """

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, broken=None, bell=None):
        self.broken, self.bell, self.steps, self.pause = broken, bell, 0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.broken and Path(self.broken).exists():
            raise OSError("the dial is stuck")
        if self.bell and self.steps == 20 and Path(self.bell).exists():
            Path(self.bell).unlink()
            os.kill(os.getppid(), signal.SIGINT)
            self.pause = 0.05
        if self.pause:
            time.sleep(self.pause)
        return self.reset()[0], -abs(float(action[0]) - 0.5), False, False, {}


if "Dial-v0" not in gym.registry:
    gym.register("Dial-v0", "tests.experiments.chores:Dial", max_episode_steps=4)
