"""Tasks whose observations are sets and graphs."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence


class Nearest(gym.Env):
    """Which way is the nearest of up to `most` targets? Each of 10 steps asks again, and pays 1 for the answer."""

    observation_space = Dict(agent=Box(-1, 1, (1,)), targets=Sequence(Box(-1, 1, (1,))))

    def __init__(self, most=6, continuous=False):
        self.most, self.action_space = most, Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._ask(), {}

    def step(self, action):
        self.time += 1
        reward = float((np.ravel(action)[0] > 0) == self.answer)
        return self._ask(), reward, self.time == 10, False, {}

    def _ask(self):
        agent = self.np_random.uniform(-0.5, 0.5, 1).astype(np.float32)
        targets = self.np_random.uniform(-1, 1, (self.np_random.integers(1, self.most + 1), 1)).astype(np.float32)
        self.answer = (targets - agent)[np.abs(targets - agent).argmin(), 0] > 0
        return {"agent": agent, "targets": tuple(targets)}


class Linked(Nearest):
    """Does an edge join the two marked nodes? The nodes alone cannot tell, and nor can the number of edges."""

    observation_space = Graph(Discrete(2), Box(0, 1, (1,)))

    def _ask(self):
        rng = self.np_random
        count, self.answer = rng.integers(4, self.most + 3), rng.random() < 0.5
        ring = rng.permutation(count)
        nodes = np.zeros(count, np.int64)
        nodes[ring[[0, 1 if self.answer else rng.integers(2, count - 1)]]] = 1
        links = rng.permutation(rng.permuted(np.stack([ring, np.roll(ring, 1)], 1), axis=1))
        return GraphInstance(nodes, rng.random((count, 1), np.float32), links)


class Sampled(gym.Env):
    """Shows samples of any space."""

    action_space = Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), float(action), False, self.time == 6, {}
