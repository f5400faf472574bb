"""The `sync` backend: Gymnasium environments stepped in turn. Workers step their share with it too."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from tropism.actions import Actions, mask_in
from tropism.envs.batch import Step, Watch, episode_metrics, flatten_exactly, unwatched
from tropism.envs.changes import Attributes, Values, attributes_of, set_on
from tropism.envs.masks import with_masks_in_info
from tropism.envs.narrowing import narrowed
from tropism.envs.outside import kinds, layers, snapshot
from tropism.errors import TropismError, UsageError, in_env
from tropism.spaces import MASK, ROOT, Obs, Observations
from tropism.workers.failures import OLD_API, blame

_VALUES = (int, float, str, tuple, np.generic, type(None))  # two copies may hold the same one by chance


def blank_obs(observations: Observations, actions: Actions, n: int) -> Obs:
    """Room for `n` observations, with masks that allow everything if the actions are discrete."""
    obs = {path: np.empty((n, *leaf.shape), leaf.dtype) for path, leaf in observations.leaves.items()}
    if not actions.continuous:
        obs[MASK] = np.ones((n, actions.logits), bool)
    return obs


class SyncBatch:
    independent = True

    def __init__(
        self,
        make: Callable[[], gym.Env],
        size: int,
        name: str,
        first: int = 0,
        watch: Watch = unwatched,
        max_items: int | None = None,
    ) -> None:
        """`first` is the number by which messages call environment 0, where this is one share of a larger batch.

        A `Recipe` brings its own `max_items`.
        """
        max_items = getattr(make, "max_items", max_items)
        self.size, self.name, self.first = size, name, first
        self.envs: list[gym.Env] = []
        try:
            self.envs.extend(make() for _ in range(size))
            if len({id(env.unwrapped) for env in self.envs}) < size:
                raise UsageError(f"{name} returns the same environment each time. It must make a new one.")
        except BaseException:
            self.close()
            raise
        self._observations = Observations(narrowed(self.envs[0].observation_space, (), max_items), max_items)
        self._actions = Actions(self.envs[0].action_space)
        self._plain_shape = self._observations.space.shape if ROOT in self._observations.leaves else "nested"
        self._scalar_box = isinstance(self._actions.space, Box) and self._actions.space.shape == ()
        self._elapsed = [0] * size
        dtype = self._observations.space.dtype
        self._whole_dtype = None if dtype is None or dtype.kind == "f" else dtype  # values may not fit in it
        self._before_step = watch(self.outside_state)

    def outside_state(self) -> dict[str, str]:
        """A snapshot of what the copies could share: what their code reaches, and objects that two of them hold."""
        roots = kinds(self.envs[0])
        for one, other in zip(layers(self.envs[0]), layers(self.envs[-1])) if self.size > 1 else ():
            held = [(key, value) for key, value in vars(one).items() if value is vars(other).get(key)]
            roots += [(f"self.{key}", value) for key, value in held if not isinstance(value, _VALUES)]
        return snapshot(roots)

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        obs = blank_obs(self._observations, self._actions, len(env_indices))
        for row, (env_index, seed) in enumerate(zip(env_indices.tolist(), seeds.tolist())):
            self._elapsed[env_index] = 0
            try:
                result: Any = self.envs[env_index].reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
                    raise UsageError(f"reset() did not return an observation and an info dict. {OLD_API}")
                self._write(obs, row, result[0])
                self._write_mask(obs, row, result[1])
            except Exception as error:
                raise self._blame(error, env_index) from error
        return obs

    def reset_one(self, seed: int, env_index: int = 0) -> Obs:
        return self.reset(np.array([env_index]), np.array([seed]))

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        self._before_step()
        n = len(actions)
        blank = blank_obs(self._observations, self._actions, n)
        step = Step(blank, np.empty(n), np.zeros(n, bool), np.zeros(n, bool), {})
        envs, elapsed, rewards = self.envs, self._elapsed, step.reward
        plain, plain_shape, whole = step.obs.get(ROOT, rewards), self._plain_shape, self._whole_dtype
        numbers: Iterable[int] = range(n) if env_indices is None else env_indices.tolist()
        for row, (env_index, action) in enumerate(zip(numbers, self._members(actions))):
            elapsed[env_index] += 1
            try:
                obs, reward, terminated, truncated, info = envs[env_index].step(action)
                if getattr(obs, "shape", None) == plain_shape and (whole is None or obs.dtype == whole):
                    plain[row] = obs  # the usual case, kept free of calls
                else:
                    self._write(step.obs, row, obs)
                rewards[row] = reward if isinstance(reward, float) else _number(reward)
                if terminated or truncated:
                    (step.terminated if terminated else step.truncated)[row] = True
                    if info and (metrics := episode_metrics(info)):
                        step.metrics[row] = metrics
                    if info and not terminated:
                        self._write_mask(step.obs, row, info, last=True)
                elif info:
                    self._write_mask(step.obs, row, info)
            except Exception as error:
                raise self._blame(error, env_index) from error
        return step

    def set_env(self, values: Values, env_indices: np.ndarray | None = None) -> None:
        for env in self.envs if env_indices is None else [self.envs[env_index] for env_index in env_indices]:
            set_on(env, values, self.name)

    def get_env(self, names: Collection[str], with_plain: bool = False) -> list[Attributes]:
        return [attributes_of(env, names, with_plain) for env in self.envs]

    def close(self) -> None:
        while self.envs:
            with suppress(Exception):  # an environment that has failed often fails again here, and hides the cause
                self.envs.pop().close()

    def _members(self, actions: np.ndarray) -> Iterable[Any]:
        if self._actions.nested:
            return map(self._actions.member, actions)
        actions = actions.copy()  # an environment may keep its action, or change it
        return map(np.asarray, actions) if self._scalar_box else actions

    def _write(self, out: Obs, row: int, obs: Any) -> None:
        for path, value in flatten_exactly(self._observations, obs).items():
            out[path][row] = value

    def _write_mask(self, out: Obs, row: int, info: Mapping[str, Any], last: bool = False) -> None:
        if MASK in out and (mask := mask_in(info, nested=False)) is not None:
            out[MASK][row] = self._actions.last_mask(mask) if last else self._actions.mask(mask)

    def _blame(self, error: Exception, env_index: int) -> TropismError:
        moment = f"step {self._elapsed[env_index]} of its episode" if self._elapsed[env_index] else "reset"
        number = self.first + env_index
        return in_env(blame(error, f"{self.name}, environment {number}, at {moment}"), number)


class BorrowedBatch(SyncBatch):
    """Environments that are already made, and that their owner will close."""

    def __init__(
        self, envs: Sequence[gym.Env], name: str, watch: Watch = unwatched, max_items: int | None = None
    ) -> None:
        super().__init__(map(with_masks_in_info, envs).__next__, len(envs), name, watch=watch, max_items=max_items)

    def close(self) -> None:
        """They are not ours."""


def _number(reward: Any) -> float:
    value = np.asarray(reward)
    if value.size != 1 or value.dtype.kind not in "biuf":
        raise UsageError(f"The reward must be one number, not {reward!r}.")
    return float(value.item())
