"""The `native` backend: a batch of compiled environments, whose whole state is a few arrays."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from tropism.actions import Actions
from tropism.envs.batch import Step
from tropism.envs.compiled.definition import ROLES, Definition, Params
from tropism.envs.compiled.faults import explain
from tropism.envs.compiled.functions import place_of
from tropism.envs.compiled.program import Program
from tropism.errors import RunError, in_env
from tropism.kernels.env_arrays import AS_IT_IS, NO_FAULT, TO_FLOAT32, TO_WHOLE, EnvArrays, Results, Units, advance_each
from tropism.kernels.pcg import WORDS
from tropism.spaces import MASK, ROOT, Obs

NO_LIMIT = np.iinfo(np.int64).max
_WHOLE = 2.0**53  # float64 holds every whole number up to this
_NO_SEEDS, _NO_ACTIONS = np.zeros(0, np.int64), np.zeros((0, 0))


class NativeBatch:
    independent = True

    def __init__(self, program: Program, params: Params, name: str, size: int, limit: int | None) -> None:
        self.program, self.name, self.size, self._all = program, name, size, np.arange(size)
        self.definition = definition = program.definition
        self.params = params.changed({})  # a copy of its own
        self._changed: dict[str, Any] = {}  # by `set_env`
        self.env_arrays = EnvArrays(
            address=program.address(params),
            limit=limit or NO_LIMIT,
            states=np.zeros((size, definition.state_size)),
            generators=np.zeros((size, WORDS), np.int64),
            params=self.params.packed,
            action=np.zeros(definition.actions.size),
            last=np.zeros(definition.state_size + definition.actions.size),
            last_generator=np.zeros(WORDS, np.int64),
            elapsed=np.zeros(size, np.int64),
        )

    @property
    def fits_kernels(self) -> bool:
        """Whether a kernel that plays it too can read its observations, and round its actions, as they are."""
        seen, taken = self.definition.observation_space, self.definition.action_space
        return isinstance(seen, Box) and seen.dtype in (np.float32, np.float64) and taken.dtype != np.float16

    def set_params(self, **changes: Any) -> None:
        """Change parameters everywhere, from the next step on. A new type or shape compiles the functions again."""
        params = self.params.changed(changes)
        self.env_arrays = self.env_arrays._replace(address=self.program.address(params), params=params.packed)
        self.params = params

    def set_env(self, values: Mapping[str, Any], env_indices: np.ndarray | None = None) -> None:
        self.set_params(**values)
        self._changed |= values

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        return self._advance(env_indices, np.ascontiguousarray(seeds, np.int64), _NO_ACTIONS).obs

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        env_indices = self._all if env_indices is None else env_indices
        flat = np.array(actions, np.float64, order="C").reshape(len(env_indices), len(self.env_arrays.action))
        return self._advance(env_indices, _NO_SEEDS, flat)

    def _advance(self, env_indices: np.ndarray, seeds: np.ndarray, actions: np.ndarray) -> Step:
        n, definition = len(env_indices), self.definition
        seen = np.empty((n, definition.obs_size), definition.obs_dtype)
        legal = np.empty((n, definition.mask_size), bool)
        out = Results(seen, legal, np.empty(n), np.empty(n, bool), np.empty(n, bool))
        self.check(advance_each(self.env_arrays, np.ascontiguousarray(env_indices, np.int64), seeds, actions, out))
        obs = {ROOT: self.in_space(seen)}
        if definition.mask_size:
            obs[MASK] = legal
        return Step(obs, out.rewards, out.terminated, out.truncated, {})

    def in_space(self, seen: np.ndarray) -> np.ndarray:
        """Flat observations [N, O] in their space's shape and dtype."""
        space = self.definition.observation_space
        obs = seen.astype(space.dtype, copy=False)
        if obs.dtype.kind != "f" and (lost := obs != seen).any():
            raise RunError(
                f"{self.name}: observe() wrote {seen[lost][0]}, which its space's dtype, {obs.dtype}, cannot hold. "
                f"Write whole numbers, or use a Box of float32.{place_of(self.program.functions['observe'])}"
            )
        if obs.dtype.kind != "f" and (np.abs(seen) >= _WHOLE).any():
            raise RunError(
                f"{self.name}: observe() wrote a whole number of 2**53 or more, whose last digits `obs` cannot hold. "
                f"Split it into smaller parts.{place_of(self.program.functions['observe'])}"
            )
        return obs.reshape(len(seen), *space.shape)

    def check(self, failed: int) -> None:
        """Given what a kernel returned, raise an error that names the line at fault if an environment failed."""
        if failed != NO_FAULT:
            steps = self.env_arrays.elapsed[failed]
            which = f", environment {failed}," if self.size > 1 else ""
            where = f"{self.name}{which} at {f'step {steps} of its episode' if steps else 'its reset'}"
            raise in_env(RunError(f"{where}: {explain(self.program, self.params, self.env_arrays, failed)}"), failed)

    def state(self) -> dict[str, Any]:
        arrays = self.env_arrays
        return {
            "states": arrays.states,
            "elapsed": arrays.elapsed,
            "generators": arrays.generators,
            "set": self._changed,
        }

    def restore(self, state: dict[str, Any]) -> bool:
        if "states" not in state or state["states"].shape != self.env_arrays.states.shape:
            return False
        self.env_arrays.states[:], self.env_arrays.elapsed[:] = state["states"], state["elapsed"]
        self.env_arrays.generators[:] = state["generators"]
        if state["set"]:
            self.set_env(state["set"])
        return True

    def close(self) -> None:
        """There is nothing to release."""


def open_classic(task: str, name: str, spaces: tuple[Space, Space], size: int, limit: int | None) -> NativeBatch:
    """`task` is a key of `tasks.classic.TASKS`, and `spaces` are those of its observations and actions."""
    classic = import_module("tropism.tasks.classic")
    *functions, params = classic.TASKS[task]
    definition = Definition(dict(zip(ROLES, functions)), classic.STATE_SIZE, *spaces, cached_as=task)
    return NativeBatch(Program(definition), Params(params), name, size, limit)


def units_of(actions: Actions) -> Units:
    """A policy's actions, as kernels decode them."""
    if not actions.continuous:
        ones = np.ones(actions.size)
        return Units(ones, actions.starts.astype(np.float64), -np.inf * ones, np.inf * ones, AS_IT_IS)
    dtype = actions.space.dtype
    rounding = TO_FLOAT32 if dtype == np.float32 else AS_IT_IS if dtype.kind == "f" else TO_WHOLE
    return Units(actions.scale, actions.offset, actions.low, actions.high, rounding)
