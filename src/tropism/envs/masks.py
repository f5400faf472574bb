"""Finding an environment's action masks, which the rest of Tropism takes from `info["action_mask"]`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from tropism.actions import Actions
from tropism.envs.outside import kinds, mentions
from tropism.spaces import MASK

METHOD = "action_masks"
"""sb3-contrib's convention: a method of the environment, or of any of its wrappers, gives the present mask."""


def _has_method(env: gym.Env) -> bool:
    found = env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD))
    return found and not Actions(env.action_space).continuous


def with_masks_in_info(env: gym.Env) -> gym.Env:
    return _MasksInInfo(env) if _has_method(env) else env


class _MasksInInfo(gym.Wrapper):
    def reset(self, **keywords: Any) -> Any:
        obs, info = self.env.reset(**keywords)
        return obs, self._completed(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated or truncated else self._completed(info)

    def _completed(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if info.get(MASK) is not None else {**info, MASK: self.env.get_wrapper_attr(METHOD)()}


def vector_method(env: VectorEnv) -> Callable[[], Any] | None:
    """What gives a mask for each of a vector environment's rows, if it or they have the method."""
    layer: Any = env
    while layer is not None:
        if callable(getattr(layer, METHOD, None)):
            return getattr(layer, METHOD)
        layer = vars(layer).get("env")
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", METHOD)):
        return partial(inner.call, METHOD)
    return None


def gives_masks(spare: gym.Env) -> bool:
    """Whether episodes start with a mask. A reset can be slow or have effects, so it needs a reason to be tried."""
    if _has_method(spare):
        return True
    if not Actions(spare.action_space).continuous and mentions(kinds(spare), MASK):
        with suppress(Exception):  # training will meet the same fault, and say where
            return spare.reset(seed=0)[1].get(MASK) is not None
    return False
