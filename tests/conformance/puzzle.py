"""An environment for any pair of spaces, which fails if it is given a wrong action. Workers import it: no PyTorch."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

VECTOR = Box(-1, 1, (3,))
DIAL = Box(-1, 1, (1,))


def _leaves(space, action):
    """For each part of an action, whether it has its space's shape and dtype, and its sum."""
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return [leaf for key in keys for leaf in _leaves(space[key], action[key])]
    return [(np.shape(action) == space.shape and action.dtype == space.dtype, np.sum(action, dtype=float))]


class Puzzle(gym.Env):
    """Observations are random, and the reward depends on the action and on chance.

    `endings` lists the (length, terminated, truncated) that an episode may have. With `masked`, two actions are legal.
    """

    def __init__(self, observations=VECTOR, actions=DIAL, masked=False, endings=((3, True, False), (5, False, True))):
        self.observation_space, self.action_space = deepcopy(observations), deepcopy(actions)
        self.masked, self.endings = masked, endings

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time, self.ending = 0, self.endings[self.np_random.integers(len(self.endings))]
        return self.observe(), self.info()

    def step(self, action):
        space, (length, *flags) = self.action_space, self.ending
        assert self.time < length, "stepped past the episode's end"
        assert space.contains(action) and all(fits for fits, _ in _leaves(space, action)), repr(action)
        assert not self.masked or self.legal[action - space.start], "an illegal action"
        self.time += 1
        reward = self.reward(action)
        return self.observe(), reward, *(flags if self.time == length else (False, False)), self.info()

    def observe(self):
        return self.observation_space.sample()

    def reward(self, action):
        return float(np.sin(sum(total for _, total in _leaves(self.action_space, action)) + self.np_random.random()))

    def info(self):
        if not self.masked:
            return {}
        assert isinstance(self.action_space, Discrete)
        self.legal = self.np_random.permutation(self.action_space.n) < 2
        return {"action_mask": self.legal.astype(np.int8)}
