"""Atari through ale-py, as Machado et al. (2018) advise: whole games, true scores, no forced no-ops or fire."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from tropism.envs.recipe import look_up
from tropism.errors import require
from tropism.settings import Settings

ENTRY_POINT = f"{__name__}:make"
_CONSOLE_FPS = 60
_MOST_IDLE, _HELD = 30, 4  # frames


def matches(env_id: str) -> bool:
    name = env_id.removeprefix("ale_py:")
    return ":" not in name and (name.startswith("ALE/") or "NoFrameskip-v" in name)


def spec(env_id: str, settings: Settings) -> EnvSpec:
    """The game's entry, set to give every frame if the pipeline skips frames, and the console's own greys."""
    require("ale_py", "atari")
    found = look_up(env_id)
    keywords = dict(found.kwargs)
    if settings.action_repeat > 1:
        keywords["frameskip"] = 1
    if settings.greyscale and f"{__name__}:FireToStart" not in settings.wrappers:  # such a policy knows OpenCV's greys
        keywords["obs_type"] = "grayscale"
    return dataclasses.replace(found, entry_point=ENTRY_POINT, kwargs=keywords)


def make(**keywords: Any) -> gym.Env:
    ale_py = require("ale_py", "atari")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or every game prints a banner
    env = _PlainSeeds(ale_py.AtariEnv(**keywords))
    env.metadata = {**env.metadata, "render_fps": _CONSOLE_FPS / np.mean(keywords["frameskip"]).item()}
    return env


class _PlainSeeds(gym.Wrapper):
    """Gives the console the seed itself, as the vector environment does, so that the same actions stick."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            game: Any = self.unwrapped
            game.np_random = np.random.default_rng(seed)
            game.ale.setInt("random_seed", seed % 2**31)
            game.load_game()
        return self.env.reset(options=options)


class FireToStart(gym.Wrapper):
    """What Stable-Baselines3's `AtariWrapper` does on a policy's behalf, and such a policy has never learnt to do.

    A game begins with up to 30 idle frames, and each life with a press of FIRE. Imported policies name this class.
    """

    _lives = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        obs, _, _, _, info = self._begin_life(idle=int(self.np_random.integers(1, _MOST_IDLE + 1)))
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        more = 0.0
        if 0 < info["lives"] < self._lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self._begin_life(idle=_HELD)
        self._lives = info["lives"]
        return obs, float(reward) + more, terminated, truncated, info

    def _begin_life(self, idle: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        presses = [1] * _HELD + [2] * _HELD if "FIRE" in self.get_wrapper_attr("get_action_meanings")() else []
        total = 0.0
        for action in [0] * idle + presses:
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        self._lives = info["lives"]
        return obs, total, terminated, truncated, info
