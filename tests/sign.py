"""Sign: eight guesses at the sign of a number in the observation. Chance scores 4, and the best policy 8."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Sign(gym.Env):
    """It shows the number and a constant, times `unit`. With `keys`, it shows a Dict of the number and of noise."""

    def __init__(self, unit=1.0, reward_unit=1.0, continuous=False, keys=None):
        self.unit, self.reward_unit, self.keys = unit, reward_unit, keys
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.observation_space = Box(-np.inf, np.inf, (2,))
        if keys:
            self.observation_space = Dict([(key, Box(-np.inf, np.inf, (1,))) for key in keys])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.guesses = 0
        return self.observe(), {}

    def step(self, action):
        right = (np.asarray(action).item() > 0) == (self.number > 0)
        self.guesses += 1
        return self.observe(), self.reward_unit * float(right), self.guesses == 8, False, {}

    def observe(self):
        self.number, noise = self.np_random.choice([-1, 1], 2) * self.np_random.uniform(0.5, 1, 2)
        if self.keys:
            return {key: np.float32([self.number if key == "number" else noise]) * self.unit for key in self.keys}
        return np.float32([self.number * self.unit, 0.3 * self.unit])


QUICK = {  # enough to solve it
    "ppo": {"steps": 3072},
    "sac": {"steps": 900, "warmup_steps": 300, "hidden": (16,), "minibatch_size": 64, "gamma": 0.0, "lr": 0.01},
    "dqn": {"steps": 900, "warmup_steps": 300, "hidden": (16,), "gamma": 0.0, "lr": 0.01},
    "ars": {"steps": 4000},
}
