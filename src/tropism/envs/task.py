"""A task: what environment to train on, and which backend steps it."""

from contextlib import closing
from functools import cached_property
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from tropism.envs.batch import Batch
from tropism.envs.recipe import Factory, Recipe, look_up, portable, time_limit
from tropism.envs.sync import SyncBatch
from tropism.errors import UsageError
from tropism.settings import Settings
from tropism.spaces import Actions, Observations

Source = str | Factory | VectorEnv


class Task:
    """An id, a function that makes one environment or a ready vector environment, with the settings that shape it."""

    def __init__(self, source: Source, settings: Settings) -> None:
        # Only the common settings are kept: a learner's own class would bring PyTorch into every worker.
        common = {name: value for name, value in settings if name in Settings.model_fields}
        self.settings = Settings.model_construct(**common)
        self.env_id = source if isinstance(source, str) else None
        self.name = _name(source)
        self.num_envs: int | None = None  # set where a ready vector environment fixes it
        self.recipe = Recipe(self._resolve(source), self.settings, self.name)
        with closing(self.recipe()) as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self.max_episode_steps = time_limit(env)
        Observations(self.observation_space), Actions(self.action_space)  # each refuses a space it cannot take

    def make(self, render_mode: str | None = None) -> gym.Env:
        """One environment as training sees it."""
        return self.recipe(render_mode)

    @cached_property
    def backend(self) -> str:
        """What steps the training environments. Never "auto"."""
        wanted = self.settings.backend
        if wanted == "native" and self._compiled is None:
            raise UsageError(
                f"backend='native' cannot step {self.name}. It has CartPole, Acrobot, Pendulum, both MountainCars and "
                "the two NoVel tasks, by id and with no env_args or wrappers. Use backend='auto'."
            )
        if wanted != "auto":
            return wanted
        return "sync" if self._compiled is None else "native"

    def open(self, size: int, evaluation: bool = False) -> Batch:
        """A batch of `size` environments. One for evaluation is `independent` and runs in this process."""
        if self.backend == "native":
            from tropism.envs.native import NativeBatch

            assert self._compiled is not None
            return NativeBatch(self._compiled, size, self.max_episode_steps)
        return SyncBatch(self.recipe, size, self.name)

    def _resolve(self, source: Any) -> EnvSpec | Factory:
        if isinstance(source, str):
            return portable(look_up(source))
        if isinstance(source, gym.Env):
            raise UsageError(
                "Training needs several environments, and this is one that is already made. Pass its id, or a function "
                f"that makes a new one each time, such as `lambda: {type(source.unwrapped).__name__}()`."
            )
        if not callable(source):
            raise UsageError(
                "The environment must be an id, a function that makes one or a gymnasium.vector.VectorEnv, "
                f"not a {type(source).__name__}."
            )
        return source

    @cached_property
    def _compiled(self) -> int | None:
        """The native task that is the same as this one, if any."""
        if not isinstance(self.recipe.source, EnvSpec) or self.settings.env_args:
            return None
        from tropism.envs.native.batch import compiled_task

        return compiled_task(self.recipe.source)


def _name(source: Any) -> str:
    if isinstance(source, str):
        return source
    source = getattr(source, "func", source)  # of a partial
    name = getattr(source, "__name__", type(source).__name__)
    return "the environment" if name == "<lambda>" else name
