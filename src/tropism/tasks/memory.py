"""Tasks that no memoryless policy can solve."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.spaces import Box, Discrete

from tropism.errors import UsageError


def _part(space: Any, kept: slice) -> Box:
    return Box(space.low[kept], space.high[kept])


class CartPoleNoVel(CartPoleEnv):
    """CartPole that shows the cart's position and the pole's angle, and neither velocity."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.observation_space = _part(self.observation_space, np.s_[::2])

    def reset(self, **kwargs: Any) -> Any:
        obs, info = super().reset(**kwargs)
        return obs[::2].copy(), info

    def step(self, action: Any) -> Any:
        obs, *rest = super().step(action)
        return obs[::2].copy(), *rest


class PendulumNoVel(PendulumEnv):
    """Pendulum that shows the angle's cosine and sine, and not the velocity."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.observation_space = _part(self.observation_space, np.s_[:2])

    def _get_obs(self) -> np.ndarray:
        return super()._get_obs()[:2]


class DelayedCue(gym.Env):
    """A cue of -1 or +1 shows at step 0, and is asked for at step `delay`.

    The observation is (cue, question), each zero except at its own step. Only the answer to the question counts: +1 if
    its sign is the cue's and -1 otherwise, so chance scores 0. Earlier actions leave no trace in what the agent sees,
    so it cannot use the environment as a notepad. With `discrete`, action 0 stands for -1 and action 1 for +1.
    """

    def __init__(self, delay: int = 10, discrete: bool = False) -> None:
        if not isinstance(delay, int) or delay < 1:
            raise UsageError(f"The delay must be a whole number of steps, 1 or more, not {delay!r}.")
        self.delay = delay
        self.observation_space = Box(np.array([-1, 0], np.float32), np.array([1, 1], np.float32))
        self.action_space = Discrete(2) if discrete else Box(-1.0, 1.0, (1,))
        self.cue = self.time = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.cue, self.time = 2 * int(self.np_random.integers(2)) - 1, 0
        return np.array([self.cue, 0], np.float32), {}

    def step(self, action: Any) -> Any:
        self.time += 1
        obs = np.array([0, self.time == self.delay], np.float32)
        if self.time <= self.delay:
            return obs, 0.0, False, False, {}
        right = (np.asarray(action).item() > 0) == (self.cue > 0)
        return obs, 1.0 if right else -1.0, True, False, {"is_success": right}
