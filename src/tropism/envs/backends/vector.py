"""A user's ready vector environment, in any of Gymnasium's three autoreset modes, as a batch. It is left open."""

from collections.abc import Collection, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tropism.actions import MASK_KEYS, Actions, mask_in, one_by_one
from tropism.envs.backends.sync import BorrowedBatch
from tropism.envs.batch import EPISODE_METRICS, SUCCESS_KEYS, Batch, Step, episode_metrics, flatten_exactly
from tropism.envs.changes import Attributes, Values, attributes_of, owners, same, set_on
from tropism.envs.masks import vector_method, with_masks_in_info
from tropism.envs.narrowing import narrowed
from tropism.envs.sharing import Sharing
from tropism.errors import UsageError
from tropism.spaces import MASK, Obs, Observations
from tropism.workers.failures import blame

Info = Mapping[str, Any] | list[Mapping[str, Any]]
"""A vector environment's, or under `DictInfoToList` one for each row."""


def open_vector(env: VectorEnv, name: str, max_items: int | None = None) -> Batch:
    """A bare SyncVectorEnv is only a list of environments, and stepping them directly makes them resume exactly."""
    if type(env) is not SyncVectorEnv:
        return VectorBatch(env, name, max_items)
    next_copy = partial(next, map(with_masks_in_info, env.envs[:2]))  # pickled together, they share what they did
    return BorrowedBatch(env.envs, name, partial(Sharing(name).watch, next_copy), max_items)


def check_vector_changes(env: VectorEnv, values: Values, name: str) -> None:
    inner = env.unwrapped
    of_copies = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    for key in values:
        if not (all(inner.call("has_wrapper_attr", key)) if of_copies else hasattr(inner, key)):  # type: ignore[attr-defined]
            raise UsageError(f"The environments of {name} have no attribute {key!r} to set.")
        if isinstance(inner, SyncVectorEnv):
            owners(inner.envs[0], key, name)
        elif isinstance(inner, AsyncVectorEnv):  # its own `set_attr` does the work, which a spare copy can try
            with closing(inner.env_fns[0]()) as spare:
                found = owners(spare, key, name)
                spare.set_wrapper_attr(key, values[key])
                if not all(same(getattr(layer, key), values[key]) for layer in found):
                    raise UsageError(f"A wrapper hides {key!r} from {name}'s set_attr. Pass a function that makes one.")


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The attribute where there is one: `metadata` can be shared between instances, and then holds the latest's."""
    stated = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(stated or AutoresetMode.NEXT_STEP)


def info_row(info: Info, row: int, keys: Any = (EPISODE_METRICS, *SUCCESS_KEYS)) -> dict[str, Any]:
    """One environment's values for `keys`, out of a vector `info`, where `_key` says which rows have `key`."""
    if not isinstance(info, Mapping):
        return {key: info[row][key] for key in keys if key in info[row]}
    present = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][row])]
    return {
        key: info_row(info[key], row, [inner for inner in info[key] if not str(inner).startswith("_")])
        if isinstance(info[key], Mapping)
        else info[key][row]
        for key in present
    }


class VectorBatch:
    """Resets by `reset_mask` where that is sure to work. Elsewhere it follows the environment's own resets."""

    independent = False

    def __init__(self, env: VectorEnv, name: str, max_items: int | None = None) -> None:
        self.env, self.name, self.size, self._mode = env, name, env.num_envs, autoreset_mode(env)
        self._by_mask = self._mode == AutoresetMode.DISABLED or type(env) is AsyncVectorEnv
        self._observations = Observations(narrowed(env.single_observation_space, (), max_items), max_items)
        self._actions = Actions(env.single_action_space)
        self._latest: Obs = {}  # what the environment gave last, [size, ...]
        self._ended = np.zeros(self.size, bool)  # by the last step
        self._restarting = np.zeros(self.size, bool)  # the environments that will spend the next step on resetting
        self._steps = 0
        self._ask_for_masks = None if self._actions.continuous else vector_method(env)

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        chosen = np.isin(np.arange(self.size), env_indices)
        if (chosen.all() and not self._ended.all()) or self._by_mask:
            try:
                self._really_reset(chosen, seeds)
            except Exception as error:
                raise blame(error, f"{self.name}, at reset") from error
        return {key: value[env_indices] for key, value in self._latest.items()}

    def restart(self, seeds: np.ndarray) -> Obs:
        """Start a seeded episode in every environment, whatever the last step left pending."""
        self._ended[:] = False
        return self.reset(np.arange(self.size), seeds)

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        if env_indices is not None and len(env_indices) < self.size:
            raise UsageError(f"The environments of {self.name} can only step all together.")
        self._steps += 1
        try:
            return self._step(actions)
        except Exception as error:
            raise blame(error, f"{self.name}, at step {self._steps}") from error

    def set_env(self, values: Values, env_indices: np.ndarray | None = None) -> None:
        inner = self.env.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            for key, value in values.items():
                inner.set_attr(key, [value] * self.size)
        else:
            for env in inner.envs if isinstance(inner, SyncVectorEnv) else [inner]:
                set_on(env, values, self.name)

    def get_env(self, names: Collection[str], with_plain: bool = False) -> list[Attributes]:
        inner = self.env.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            columns = {name: inner.get_attr(name) for name in names if all(inner.call("has_wrapper_attr", name))}
            return [{name: column[row] for name, column in columns.items()} for row in range(self.size)]
        copies = inner.envs if isinstance(inner, SyncVectorEnv) else [inner] * self.size
        return [attributes_of(env, names, with_plain) for env in copies]

    def close(self) -> None:
        """The environment is the user's."""

    def _really_reset(self, chosen: np.ndarray, seeds: np.ndarray) -> None:
        given = iter(seeds.tolist())
        each: Any = [next(given) if wanted else None for wanted in chosen]
        takes_a_list = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        obs, info = self.env.reset(
            seed=each if takes_a_list else each[0] if chosen.all() else None,
            options=None if chosen.all() else {"reset_mask": chosen.copy()},
        )
        self._latest = self._read(obs, info, chosen, np.zeros(self.size, bool))
        self._ended[chosen] = self._restarting[chosen] = False

    def _step(self, actions: np.ndarray) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(self._actions.members(actions.copy()))
        idle, self._restarting = self._restarting, np.zeros(self.size, bool)
        terminated = np.asarray(terminated, bool) & ~idle
        truncated = np.asarray(truncated, bool) & ~terminated & ~idle
        over = terminated | truncated
        same_step = self._mode == AutoresetMode.SAME_STEP
        self._ended, self._latest = over | idle, self._read(obs, info, ~over | same_step, truncated & (not same_step))
        last = {key: value.copy() for key, value in self._latest.items()}
        infos: Info = info
        if same_step and over.any():
            infos = self._put_back_final(last, info, over)
        elif self._mode == AutoresetMode.NEXT_STEP and not self._by_mask:
            self._restarting = over.copy()
        metrics = {row: m for row in np.flatnonzero(over).tolist() if (m := episode_metrics(info_row(infos, row)))}
        reward = np.where(idle, 0.0, np.asarray(reward, np.float64).reshape(self.size))
        return Step(last, reward, terminated, truncated | idle, metrics, idle if idle.any() else None)

    def _read(self, obs: Any, info: Info, acting: np.ndarray, truncated: np.ndarray) -> Obs:
        """Observations, with the masks of the rows that will be acted on or were cut short."""
        flat = flatten_exactly(self._observations, obs, (self.size,))
        if self._actions.continuous:
            return flat
        flat[MASK] = np.ones((self.size, self._actions.logits), bool)
        for row, mask in enumerate(self._masks(obs, info)):
            try:
                if mask is not None and (acting[row] or truncated[row]):
                    flat[MASK][row] = self._actions.mask(mask) if acting[row] else self._actions.last_mask(mask)
            except UsageError as error:
                raise UsageError(f"In environment {row}: {error}") from error
        return flat

    def _masks(self, obs: Any, info: Info) -> list[Any]:
        """Each row's mask or None, from `info`, the observation or the method. Empty if there are none."""
        if not isinstance(info, Mapping) or any(key in info for key in MASK_KEYS):
            found = [mask_in(info_row(info, row, MASK_KEYS), nested=False) for row in range(self.size)]
            if any(mask is not None for mask in found):
                return found
        if (observed := mask_in(obs)) is not None:
            return one_by_one(observed, self._actions.space)
        asked = self._ask_for_masks() if self._ask_for_masks else ()
        return one_by_one(asked, None)

    def _put_back_final(self, out: Obs, info: Info, over: np.ndarray) -> list[Mapping[str, Any]]:
        """Write the last observations and masks of the episodes that ended, and give each row's last `info`."""
        infos: list[Mapping[str, Any]] = [{}] * self.size
        for row in np.flatnonzero(over).tolist():
            own = info_row(info, row, ("final_obs", "final_info", EPISODE_METRICS, *SUCCESS_KEYS))
            if "final_obs" not in own:
                raise UsageError("It resets on the same step, but info has no 'final_obs' to say how an episode ended.")
            for path, value in flatten_exactly(self._observations, own["final_obs"]).items():
                out[path][row] = value
            infos[row] = own.get("final_info", own)
            if MASK in out:
                mask = mask_in(infos[row], nested=False)
                mask = mask_in(own["final_obs"]) if mask is None else mask
                out[MASK][row] = True if mask is None else self._actions.last_mask(mask)
        return infos
