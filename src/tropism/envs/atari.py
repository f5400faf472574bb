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
    if settings.greyscale:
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
