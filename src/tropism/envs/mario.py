"""Super Mario Bros., through gym-super-mario-bros, with a small set of buttons and a record of progress."""

import sys
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import HumanRendering

from tropism.envs.batch import EPISODE_METRICS
from tropism.envs.recipe import look_up
from tropism.errors import MissingExtraError, UsageError, require, suggest

_PACKAGE = "gym_super_mario_bros"
_CLOCKLESS = "SuperMarioBros2USA"
_FRAMES = 36_000  # ten minutes of play, where the clock gives a level of the other games under five
_BUTTONS = {"right_only": "RIGHT_ONLY", "simple": "SIMPLE_MOVEMENT", "complex": "COMPLEX_MOVEMENT"}


def matches(env_id: str) -> bool:
    return env_id.removeprefix(f"{_PACKAGE}:").startswith("SuperMarioBros")


def spec(env_id: str) -> EnvSpec:
    """The game's entry, made through `make`, with a limit in frames where no clock would end a stuck episode.

    Super Mario Bros. 2 (USA) has no clock, and the whole game of Super Mario Bros. 3 has none on its map.
    """
    if sys.version_info < (3, 13):
        raise MissingExtraError(
            "Mario needs gym-super-mario-bros 9 or later, which needs Python 3.13, and this is Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}. Under Python 3.13 or later, install the `mario` extra, "
            'tropism[mario]: in a clone, pip install ".[mario]".'
        )
    require(_PACKAGE, "mario")
    found = look_up(env_id)
    keywords = {"game": found.entry_point, **found.kwargs}
    endless = found.id.startswith(_CLOCKLESS) or found.name == "SuperMarioBros3"
    limit = _FRAMES if endless else None
    return EnvSpec(found.id, f"{__name__}:make", kwargs=keywords, max_episode_steps=limit)


def make(game: str, buttons: str = "complex", render_mode: str | None = None, **keywords: Any) -> gym.Env:
    """One game, a frame to a step. `buttons` is right_only (5 actions), simple (7) or complex (12)."""
    if str(buttons) not in _BUTTONS:
        raise UsageError(f"buttons is {buttons!r}, not one of {', '.join(_BUTTONS)}.{suggest(str(buttons), _BUTTONS)}")
    actions = getattr(require(f"{_PACKAGE}.actions", "mario"), _BUTTONS[buttons])
    joypad = require("nes_py.wrappers", "mario").JoypadSpace
    window = render_mode == "human"  # the emulator's own is drawn only on request, and at no set speed
    console = load_env_creator(game)(render_mode="rgb_array" if window else render_mode, **keywords)
    env = Milestones(joypad(console, actions))
    return HumanRendering(env) if window else env


class Milestones(gym.Wrapper):
    """Reports an episode's `furthest_x` and the `flags` it reached."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        self._furthest, self._flags, self._on_flag = 0, 0, False
        return self._screen(), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, info = self.step_unseen(action)
        return self._screen(), reward, terminated, truncated, info

    def step_unseen(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        view, reward, terminated, truncated, info = self.env.step(int(action))
        self._furthest = max(self._furthest, info["progress"])
        self._flags += info["clear"] and not self._on_flag
        self._on_flag = info["clear"]
        # On every step, because a time limit outside this wrapper may make any step the last.
        info[EPISODE_METRICS] = {"furthest_x": float(self._furthest), "flags": float(self._flags)}
        return view, reward, terminated, truncated, info

    def render(self) -> Any:
        return self._screen() if self.render_mode else None

    def _screen(self) -> np.ndarray:
        """The emulator copies its screen nine times as fast as NumPy copies the strided view that it returns."""
        return self.unwrapped.observation("rgb_array_contiguous")  # type: ignore[attr-defined]
