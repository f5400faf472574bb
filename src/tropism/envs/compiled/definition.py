"""What defines a compiled environment: its functions, spaces and parameters."""

import dis
import inspect
import math
from collections import namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from numbers import Integral
from types import FunctionType
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tropism.actions import Actions
from tropism.envs.compiled.functions import line_of, place, place_of, plain
from tropism.errors import UsageError, suggest
from tropism.spaces import Observations

ROLES = {
    "reset": ("state", "params", "rng"),
    "step": ("state", "action", "params", "rng"),
    "observe": ("state", "params", "obs"),
    "mask": ("state", "params", "legal"),
}
"""The arguments of each function."""
WRITTEN = {"reset": "state", "step": "state", "observe": "obs", "mask": "legal"}
_WIDENED = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


@dataclass(frozen=True)
class Definition:
    functions: dict[str, Callable[..., Any]]  # by role. There may be no mask
    state_size: int
    observation_space: Any
    action_space: Any
    cached_as: str | None = None  # only for built-in tasks, whose sources the cache on disk is keyed on

    def __post_init__(self) -> None:
        for role, function in self.functions.items():
            _check_function(role, function)
        if not isinstance(self.state_size, Integral) or self.state_size < 1:
            raise UsageError(f"state_size must be a whole number, 1 or more, not {self.state_size!r}.")
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), Box | Discrete | MultiDiscrete | MultiBinary):
                raise UsageError(
                    f"A compiled environment's {name} must be a Box, Discrete, MultiDiscrete or MultiBinary from "
                    f"gymnasium.spaces, not a {type(space).__name__}. Lay the parts end to end in one of those."
                )
        Observations(self.observation_space)  # which refuses an empty one
        if "mask" in self.functions and self.actions.continuous:
            raise UsageError("mask= needs a discrete action space, and this one is a Box.")

    @cached_property
    def actions(self) -> Actions:
        return Actions(self.action_space)

    @cached_property
    def obs_size(self) -> int:
        return math.prod(self.observation_space.shape)

    @cached_property
    def obs_dtype(self) -> np.dtype:
        """What `observe` writes: float32, or float64 for a space whose values need it."""
        return np.promote_types(self.observation_space.dtype, np.float32)

    @cached_property
    def mask_size(self) -> int:
        return self.actions.width if "mask" in self.functions else 0


def _check_function(role: str, function: Any) -> None:
    form = f"{role}({', '.join(ROLES[role])})"
    if not isinstance(plain(function), FunctionType):
        raise UsageError(f"{role} must be a plain function, {form}, not a {type(function).__name__}.")
    try:
        inspect.signature(plain(function)).bind(*ROLES[role])
    except TypeError as error:
        raise UsageError(f"{role} is called as {form}, which does not fit: {error}.{place_of(function)}") from None
    _refuse_renaming(role, plain(function).__code__)


def _refuse_renaming(role: str, code: Any) -> None:
    """`state = new` would change nothing. `state += x` and `state = state.reshape(...)` are sound."""
    index = ROLES[role].index(WRITTEN[role])
    name = code.co_varnames[index] if index < code.co_argcount else None
    steps = list(dis.get_instructions(code))
    reshaping = {line_of(read) for owner, read in pairwise(steps) if (_last(owner), read.argval) == (name, "reshape")}
    for before, step in pairwise(steps):
        in_place = before.opname == "BINARY_OP" and before.argrepr.endswith("=")
        reshaped = before.opname.startswith("CALL") and line_of(step) in reshaping
        stored = step.argval[0] if step.opname == "STORE_FAST_LOAD_FAST" else step.argval
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and stored == name and not (in_place or reshaped):
            raise UsageError(
                f"In {role}(), `{name} = ...` only renames, and leaves the array as it was. Write `{name}[:] = ...`."
                + place(code.co_filename, line_of(step))
            )


def _last(step: dis.Instruction) -> Any:
    """The variable that an instruction ends with. From Python 3.13, one may name two."""
    return step.argval[-1] if "_FAST_" in step.opname and isinstance(step.argval, tuple) else step.argval


class Params:
    """The parameters, in one record that compiled code reads afresh at every step."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        arrays = {name: _numbers(name, value) for name, value in values.items()}
        self.layout = np.dtype([(name, array.dtype, array.shape) for name, array in arrays.items()], align=True)
        self.packed = np.zeros(self.layout.itemsize, np.uint8)
        self._record: Any = np.ndarray((), self.layout, self.packed)
        for name, array in arrays.items():
            self._record[name] = array

    def values(self) -> dict[str, Any]:
        """Python's numbers, and arrays that are views of the record."""
        fields = {name: self._record[name] for name in self.layout.names or ()}
        return {name: field if field.ndim else field.item() for name, field in fields.items()}

    def as_tuple(self) -> Any:
        """As the environment's functions see them. They cannot write to an array, which all copies share."""
        values = self.values()
        for value in values.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
        return _tuple_class(tuple(values))(**values)

    def changed(self, changes: Mapping[str, Any]) -> "Params":
        """A copy with some new values. Each keeps its type, unless the new value has a wider one."""
        values = self.values()
        for name, value in changes.items():
            if name not in values:
                known = f"Its params are {', '.join(values)}." if values else "It has none."
                raise UsageError(f"The environment has no parameter {name!r}.{suggest(name, values)} {known}")
            old, new = np.asarray(values[name]), _numbers(name, value)
            if new.ndim != old.ndim:
                wanted = f"a {old.ndim}-dimensional array" if old.ndim else "one number"
                raise UsageError(f"The parameter {name!r} must be {wanted}, not {value!r}.")
            values[name] = new.astype(np.promote_types(old.dtype, new.dtype))
        return Params(values)

    def __reduce__(self) -> Any:
        return Params, (self.values(),)


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        return array.astype(_WIDENED[array.dtype.kind])
    except (KeyError, ValueError):
        raise UsageError(f"The parameter {name!r} must be a number or an array of numbers, not {value!r}.") from None


@cache
def _tuple_class(names: tuple[str, ...]) -> Any:
    return namedtuple("params", names)
