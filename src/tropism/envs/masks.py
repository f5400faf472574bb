"""Finding an environment's action masks, which the rest of Tropism takes from `info["action_mask"]`."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.spaces import flatdim
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from tropism.actions import MASK_KEYS, Actions, mask_in
from tropism.envs.outside import kinds, layers, mentions, vector_layers
from tropism.spaces import MASK

METHOD = "action_masks"
"""sb3-contrib's convention: a method of the environment, or of any of its wrappers, gives the present mask."""


def _has_method(env: gym.Env) -> bool:
    found = env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD))
    return found and not Actions(env.action_space).continuous


def observes_masks(observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Whether observations hold a mask, as PettingZoo's do."""
    return mask_in(observation_space) is not None and not Actions(action_space).continuous


def layer_that_observes_masks(env: gym.Env) -> gym.Env | None:
    """The outermost layer whose observations hold a mask for `env`'s actions. Those around it may flatten or stack."""
    actions = Actions(env.action_space)
    found = [layer for layer in layers(env) if observes_masks(layer.observation_space, env.action_space)]
    fitting = [layer for layer in found if flatdim(mask_in(layer.observation_space)) == actions.logits]
    return next(iter(fitting or found), None)


def with_masks_in_info(env: gym.Env) -> gym.Env:
    if any(isinstance(layer, _MasksInInfo) for layer in layers(env)):
        return env
    observer = layer_that_observes_masks(env)
    if observer is None:
        return _MasksInInfo(env, observed=False) if _has_method(env) else env
    if observer is env:
        return _MasksInInfo(env, observed=True)
    around: Any = next(layer for layer in layers(env) if vars(layer).get("env") is observer)
    around.env = _MasksInInfo(observer, observed=True)
    return env


class _MasksInInfo(gym.Wrapper):
    def __init__(self, env: gym.Env, observed: bool) -> None:
        super().__init__(env)
        self._observed = observed

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        return obs, self._completed(obs, info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            with suppress(Exception) if truncated else nullcontext():  # it may not answer once its episode is over
                info = self._completed(obs, info)
        return obs, reward, terminated, truncated, info

    def _completed(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        if mask_in(info, nested=False) is not None:
            return info
        return {**info, MASK: mask_in(obs) if self._observed else self.env.get_wrapper_attr(METHOD)()}


def vector_method(env: VectorEnv) -> Callable[[], Any] | None:
    """What gives a mask for each of a vector environment's rows, if it or they have the method."""
    for layer in vector_layers(env):
        if callable(method := getattr(layer, METHOD, None)):
            return method
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", METHOD)):
        return partial(inner.call, METHOD)
    return None


def gives_masks(spare: gym.Env) -> bool:
    """Whether episodes start with a mask. A reset can be slow or have effects, so it needs a reason to be tried."""
    if any(isinstance(layer, _MasksInInfo) for layer in layers(spare)):
        return True
    if not Actions(spare.action_space).continuous and any(mentions(kinds(spare), key) for key in MASK_KEYS):
        with suppress(Exception):  # training will meet the same fault, and say where
            return mask_in(spare.reset(seed=0)[1], nested=False) is not None
    return False
