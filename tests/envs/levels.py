"""An environment with attributes for a curriculum, and one with text. Workers import this: no PyTorch."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple


class Levels(gym.Env):
    """Its start and every step depend on `level` and `drift`."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, pays_level=False):
        self.level, self.drift, self.pays_level = 1, [0.0, 0.0], pays_level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.level * self.np_random.normal(size=2), self.np_random.integers(2, 14)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place, self.left = self.place + self.level * action + self.drift, self.left - 1
        reward = float(self.level if self.pays_level else -np.abs(self.place).sum())
        return self.place.astype(np.float32), reward, self.left == 0, False, {}


class Scaled(gym.RewardWrapper):
    _gain = 1.0

    @property
    def gain(self):
        return self._gain

    @gain.setter
    def gain(self, value):
        if value <= 0:
            raise ValueError("It must be positive.")
        self._gain = value

    def reward(self, reward):
        return self.gain * reward


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def scaled_levels():
    return Scaled(Levels())


class Talking(gym.Env):
    """It pays 1 for each of four steps, and shows text among its numbers."""

    action_space = Discrete(2)

    def __init__(self):
        number = Box(0, 1, (1,))
        self.observation_space = Dict(mission=Text(5), arm=Dict(a=number, b=number), pair=Tuple([Text(3), Discrete(2)]))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 4, False, {}
