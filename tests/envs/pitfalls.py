"""Environments that would train wrongly in silence. Workers import this, so it imports no PyTorch."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

BONUS = 0.0
CLOCK = 0


class Five(gym.Env):
    """Five steps, each worth 1."""

    observation_space, action_space = Box(0, 255, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.reward(action), self.t >= 5, False, self.info()

    def observe(self):
        return np.zeros(1, self.observation_space.dtype)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class SharedDefault(Five):
    def __init__(self, visited=[]):  # noqa: B006
        self.visited = visited

    def reset(self, **keywords):
        self.visited.clear()
        return super().reset(**keywords)

    def reward(self, action):
        self.visited.append(action)
        return float(len(self.visited))


class SharedClock(Five):
    """Its rewards are noisy, and only its observations show the fault."""

    def observe(self):
        global CLOCK
        CLOCK = CLOCK + 1 if self.t else 0
        return np.array([min(CLOCK, 255)], np.float32)

    def reward(self, action):
        return np.random.default_rng().random()


class Counted(Five):
    """What its copies share does no harm."""

    steps = 0

    def reward(self, action):
        Counted.steps += 1
        return np.random.random()  # noqa: NPY002


class Curriculum(Counted):
    def reward(self, action):
        return super().reward(action) + BONUS


class LateFraction(Five):
    def __init__(self, nested=False, shape=(1,)):
        leaf, self.nested, self.shape = Box(0, 255, shape, np.uint8), nested, shape
        self.observation_space = Dict(level=leaf) if nested else leaf

    def observe(self):
        value = np.full(self.shape, 0.5 if self.t == 4 else 1.0)
        return {"level": value} if self.nested else value


class MasksByMethod(Five):
    def action_masks(self):
        return np.arange(3) == self.t % 3

    def reward(self, action):
        assert action == (self.t - 1) % 3, "an illegal action"
        return 1.0


class LateMasks(Five):
    def info(self):
        return {"action_mask": [True, True, self.t != 3]}


class Reporting(Five):
    """Flags only its successes, and names its metrics as a run and PPO name theirs."""

    def reward(self, action):
        self.won = self.t == 5 and self.np_random.random() < 0.25
        return float(self.won)

    def info(self):
        metrics = {"value": 7.0, "length": 8.0, "steps": 9.0, "eval_return": 10.0}
        return {"episode_metrics": metrics} | ({"solved": True} if self.won else {})
