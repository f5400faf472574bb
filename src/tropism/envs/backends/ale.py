"""The `ale` backend runs the pixel pipeline in ale-py's C++. It gives the frames that `Pixels` gives in Python, except
that the last frame of a finished game can be stale.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from tropism.envs import atari
from tropism.envs.batch import Step
from tropism.errors import require
from tropism.settings import Settings
from tropism.spaces import ROOT, Obs
from tropism.threads import cores

_SHARED_KEYWORDS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def obstacle(game: EnvSpec, settings: Settings) -> str | None:
    """Why the `ale` backend cannot step this task, or None if it can."""
    if game.entry_point != atari.ENTRY_POINT:
        return "it is not an Atari game"
    if others := sorted(set(settings.env_args) - _SHARED_KEYWORDS):
        return f"ale-py's vector environment takes no {', '.join(others)}"
    usual = settings.action_repeat > 1 and settings.greyscale and settings.image_size and not settings.crop
    if not usual or settings.image_layout == "hwc":
        return "it needs action_repeat, greyscale and image_size, with no crop and the channels first"
    if settings.frame_fill != "first":
        return "it fills a stack with an episode's first frame"
    return None


class AleBatch:
    """A vector environment of one game each. Each has a thread, so they run side by side and also apart."""

    independent = True

    def __init__(self, game: EnvSpec, settings: Settings, size: int) -> None:
        assert settings.image_size is not None
        height, width = settings.image_size
        given = game.kwargs | settings.env_args
        keywords = {name: value for name, value in given.items() if name in _SHARED_KEYWORDS}
        self._new_game = partial(
            require("ale_py.vector_env", "atari").AtariVectorEnv,
            num_envs=1,
            img_height=height,
            img_width=width,
            frameskip=settings.action_repeat,
            stack_num=1,  # its own stack starts an episode black, where ours repeats the first frame
            noop_max=0,
            use_fire_reset=False,
            reward_clipping=False,
            **keywords,
        )
        self._games = [self._new_game() for _ in range(size)]
        self.size, self.side_by_side, self._limit = size, cores(), settings.max_episode_steps or np.inf
        self._stacks = np.zeros((size, settings.frame_stack, height, width), np.uint8)
        self._elapsed = np.zeros(size, np.int64)
        # A seed loads the cartridge again, which takes as long as a hundred steps.
        self._loaders, self._spares = ThreadPoolExecutor(cores()), list[Any]()
        self._loading: dict[tuple[int, int], Future] = {}  # by environment and seed

    def foresee(self, env_indices: np.ndarray, seeds: np.ndarray) -> None:
        """Have spare consoles begin the episodes that these environments will be reset to next."""
        for key in zip(env_indices.tolist(), seeds.tolist()):
            game = self._spares.pop() if self._spares else self._new_game()
            self._loading[key] = self._loaders.submit(_begun, game, key[1])

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        keys = [*zip(env_indices.tolist(), seeds.tolist())]
        for env_index, seed in set(keys) - self._loading.keys():
            self._loading[env_index, seed] = self._loaders.submit(_begun, self._games[env_index], seed)
        for env_index, seed in keys:
            game, self._stacks[env_index] = self._loading.pop((env_index, seed)).result()
            if game is not self._games[env_index]:
                self._spares.append(self._games[env_index])
                self._games[env_index] = game
        self._elapsed[env_indices] = 0
        return {ROOT: self._stacks[env_indices]}

    def step(
        self, actions: np.ndarray, env_indices: np.ndarray | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Step:
        env_indices = np.arange(self.size) if env_indices is None else env_indices
        consoles = [self._games[env_index].ale for env_index in env_indices.tolist()]  # half the time of the wrapper's
        for console, action in zip(consoles, actions.tolist()):
            console.send([action], [1.0])  # with the paddle at full strength
        try:
            if meanwhile:
                meanwhile()
        finally:
            results = [console.recv()[:4] for console in consoles]
        frames, rewards, terminated, truncated = (np.concatenate(column) for column in zip(*results))
        self._stacks[env_indices] = stacks = np.concatenate([self._stacks[env_indices, 1:], frames], axis=1)
        self._elapsed[env_indices] += 1
        truncated = (truncated | (self._elapsed[env_indices] >= self._limit)) & ~terminated
        return Step({ROOT: stacks}, rewards.astype(np.float64), terminated, truncated, {})

    def close(self) -> None:
        self._loaders.shutdown(cancel_futures=True)
        self._games, self._spares, self._loading = [], [], {}  # their threads end with them


def _begun(game: Any, seed: int) -> tuple[Any, np.ndarray]:
    """The game, and its first frame."""
    return game, game.reset(seed=seed % 2**31)[0][0]
