"""`compiled_env`, the Gymnasium class that it makes, and whether a native batch can stand in for copies of that."""

import copy
import copyreg
import dis
import keyword
import pickle
import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.compiled.definition import Definition, Params
from tropism.envs.compiled.program import Program
from tropism.envs.outside import layers
from tropism.envs.recipe import Recipe
from tropism.errors import UsageError
from tropism.spaces import MASK, ROOT, Obs

_ENV_INDEX = np.zeros(1, np.int64)
_SEEDS = 2**63
_HARMLESS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
_COPIES_COMPARED = 16


def compiled_env(
    reset: Callable[..., None],
    step: Callable[..., tuple[float, bool]],
    observe: Callable[..., None],
    *,
    state_size: int,
    observation_space: gym.Space,
    action_space: gym.Space,
    params: Mapping[str, Any] | None = None,
    mask: Callable[..., None] | None = None,
) -> type["CompiledEnv"]:
    """A `gymnasium.Env` class from plain functions, which Numba compiles so that training needs no Python to step.

    - `reset(state, params, rng)` writes the first state into float64 [state_size], which starts as zeros.
    - `step(state, action, params, rng)` moves the state on in place and returns `reward, terminated`. The action is
      flat float64, in the space's own units.
    - `observe(state, params, obs)` writes the observation into a flat array of floats, which starts as zeros.
    - `mask(state, params, legal)` writes a bool for each choice of a discrete action. They start as true.

    `params` holds numbers and arrays, which the functions read as `params.name`, and which the class takes as keywords.
    `rng` is the episode's own `np.random.Generator`.
    """
    functions: dict[str, Any] = {"reset": reset, "step": step, "observe": observe}
    functions |= {} if mask is None else {"mask": mask}
    definition = Definition(functions, state_size, observation_space, action_space)
    if not isinstance(params, Mapping | None):
        raise UsageError(f"params must be a dict of numbers and arrays, not a {type(params).__name__}.")
    for name in params or {}:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name.startswith("_"):
            raise UsageError(f"A parameter is read as `params.name`, so it cannot be called {name!r}. Rename it.")
        if hasattr(CompiledEnv, name) or name in ("observation_space", "action_space"):
            raise UsageError(f"Parameters become attributes, and an environment already has {name!r}. Rename it.")
    caller = sys._getframe(1)
    return _make_class(_assigned_name(caller), caller.f_globals.get("__name__"), definition, Params(params or {}))


class _Class(ABCMeta):
    """Lets a class that was made inside a function be pickled, although it cannot be imported."""


class CompiledEnv(gym.Env, metaclass=_Class):
    """One copy of a compiled environment. Each parameter is an attribute, which can be set at any time."""

    _definition: ClassVar[Definition]
    _defaults: ClassVar[Params]

    def __init__(self, render_mode: str | None = None, **params: Any) -> None:
        self.render_mode, self._begun = render_mode, False
        for space in ("observation_space", "action_space"):  # a space holds a generator, so each copy has its own
            vars(self).setdefault(space, copy.deepcopy(getattr(type(self), space)))
        self._open({name: getattr(self, name) for name in self._defaults.values()} | params)

    def _open(self, params: dict[str, Any], program: Program | None = None) -> None:
        program = program or Program(self._definition)
        self._batch = NativeBatch(program, self._defaults.changed(params), type(self).__name__, 1, None)
        vars(self).update(self._batch.params.values())

    def _pin(self) -> Callable[[gym.Env], None]:
        """What makes a later copy of this class, here or in a worker, run the functions as this copy has them."""
        return partial(_follow, next(k for k in type(self).__mro__ if "_definition" in vars(k)), self._batch.program)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (self._defaults.layout.names or ()) and "_batch" in vars(self):
            self._batch.set_params(**{name: value})
            vars(self).update(self._batch.params.values())
        else:
            super().__setattr__(name, value)

    @property
    def state(self) -> np.ndarray:
        """The array that the functions work on."""
        return self._batch.env_arrays.states[0]

    @state.setter
    def state(self, values: Any) -> None:
        self._batch.env_arrays.states[0] = values

    @property
    def params(self) -> Any:
        """The parameters as the functions see them."""
        return self._batch.params.as_tuple()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None or seed >= _SEEDS:
            seed = int(self.np_random.integers(_SEEDS))
        self._begun = True
        return self._seen(self._batch.reset(_ENV_INDEX, np.array([seed])))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._begun:
            raise gym.error.ResetNeeded("Call reset() before step().")
        if np.size(action) != self._definition.actions.size:
            raise UsageError(f"The action {action!r} does not fit {self._definition.action_space}.")
        step = self._batch.step(action)
        obs, info = self._seen(step.obs)
        return obs, float(step.reward[0]), bool(step.terminated[0]), False, info

    def _seen(self, obs: Obs) -> tuple[Any, dict[str, Any]]:
        is_scalar = isinstance(self._definition.observation_space, gym.spaces.Discrete)
        seen = obs[ROOT][0] if is_scalar else obs[ROOT][0, ...]
        return seen, {MASK: obs[MASK][0]} if MASK in obs else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batch": self._batch.state()}  # a batch's addresses hold only in this process

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open({name: state[name] for name in self._defaults.values()})
        self._batch.restore(state["_batch"])


def _follow(kind: type[CompiledEnv], program: Program, env: gym.Env) -> None:
    inner = env.unwrapped
    if isinstance(inner, kind) and inner._batch.program.version != program.version:
        state = inner._batch.state()
        inner._open(inner._batch.params.values(), program)
        inner._batch.restore(state)


def _make_class(name: str, module: str | None, definition: Definition, defaults: Params) -> Any:
    spaces = {"observation_space": definition.observation_space, "action_space": definition.action_space}
    members = {"__module__": module, "_definition": definition, "_defaults": defaults}
    return _Class(name, (CompiledEnv,), members | spaces | defaults.values())


def _assigned_name(caller: FrameType) -> str:
    """The `Boat` of `Boat = compiled_env(...)`, for messages and for pickle."""
    following = next(step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti)
    return following.argval if following.opname in ("STORE_NAME", "STORE_FAST", "STORE_GLOBAL") else "CompiledEnv"


def _reduce_class(kind: Any) -> Any:
    if "_definition" not in vars(kind) or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind:
        return kind.__qualname__
    return _rebuild_class, (cloudpickle.dumps((kind.__name__, kind.__module__, kind._definition, kind._defaults)),)


def _rebuild_class(pickled: bytes) -> Any:
    return _make_class(*pickle.loads(pickled))


copyreg.pickle(_Class, _reduce_class)


def native_opener(env: gym.Env, recipe: Recipe) -> Callable[..., NativeBatch] | None:
    """What opens a batch of a `size` and a `limit`, if all the copies that `recipe` makes, as it made `env`, would do
    just what their functions say. Nothing that a user wrote is ever skipped.
    """
    batch = _bare_batch(env)
    if batch is None:
        return None
    for _ in range(0 if _makes_all_alike(recipe.source) else _COPIES_COMPARED):  # a function may vary the params
        with closing(recipe()) as other:
            if _identity(_bare_batch(other)) != _identity(batch):
                return None
    return partial(NativeBatch, batch.program, batch.params, recipe.name)


def _bare_batch(env: gym.Env) -> NativeBatch | None:
    *wrappers, inner = layers(env)
    if not isinstance(inner, CompiledEnv) or any(type(wrapper) not in _HARMLESS for wrapper in wrappers):
        return None
    for method in ("reset", "step"):
        if getattr(getattr(inner, method), "__func__", None) is not getattr(CompiledEnv, method):
            return None
    definition = inner._batch.definition
    same = (env.observation_space, env.action_space) == (definition.observation_space, definition.action_space)
    return inner._batch if same else None


def _identity(batch: NativeBatch | None) -> Any:
    return batch and (batch.program.version, batch.params.layout, batch.params.packed.tobytes())


def _makes_all_alike(source: Any) -> bool:
    maker = getattr(source, "entry_point", source)
    return isinstance(maker, type) and maker.__init__ is CompiledEnv.__init__  # type: ignore[misc]
