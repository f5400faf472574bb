"""`run.set_env`: attributes that a script gives every copy of a run's environment, those yet to be made included."""

import pickle
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from inspect import getattr_static
from typing import Any, TypeVar
from weakref import WeakSet, ref

import numpy as np

from tropism.envs.outside import layers
from tropism.errors import UsageError, suggest

_LACKING = object()
B = TypeVar("B")
Values = Mapping[str, Any]
Attributes = dict[str, Any]
_PLAIN = int | float | str | np.generic | np.ndarray | list | tuple | dict | None
_MOST_BYTES = 1 << 16  # of an attribute that nobody has asked for


class Changes:
    """The latest value of everything that has been set, and the batches to pass the next change on to."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._batches: WeakSet[Any] = WeakSet()
        self.forget_training()

    def forget_training(self) -> None:
        self._training: Callable[[], Any] = lambda: None

    @property
    def training(self) -> Any:
        """The latest batch that was opened for training, if there is one."""
        return self._training()

    def follow(self, batch: B, for_training: bool = True) -> B:
        """Bring a new batch up to date, and keep it so."""
        if for_training:
            self._training = ref(batch)
        self._batches.add(batch)
        if self.values:
            batch.set_env(self.values)  # type: ignore[attr-defined]
        return batch

    def add(self, values: Values) -> None:
        self.values |= values
        for batch in list(self._batches):
            batch.set_env(values)

    def __reduce__(self) -> Any:
        return Changes, ()  # a worker is told of changes with its work


def storable(name: str, value: Any) -> Any:
    """A copy of a value as a checkpoint would give it back, so that a resumed run sets the very same."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(storable(name, item) for item in value)
    if type(value) is dict:
        return {storable(name, key): storable(name, item) for key, item in value.items()}
    raise UsageError(
        f"set_env cannot set {name} to a {type(value).__name__}, which a checkpoint cannot keep. It takes numbers, "
        "text, arrays, and lists and dicts of those."
    )


def owners(env: Any, key: str, name: str) -> list[Any]:
    """The layers on which to set an attribute, so that all that read it get the new value.

    A wrapper that only passes lookups on has no attribute of its own. One that has a property is trusted to pass it on.
    """
    found = [layer for layer in layers(env) if getattr_static(layer, key, _LACKING) is not _LACKING]
    inner = layers(env)[-1]
    if not found and hasattr(inner, key):
        if type(inner).__setattr__ is object.__setattr__:
            raise UsageError(
                f"{name} reads {key!r} from another object, which set_env cannot reach. Make it a property."
            )
        return [inner]
    if not found:
        known = [attribute for layer in layers(env) for attribute in dir(layer) if not attribute.startswith("__")]
        raise UsageError(f"{name} has no attribute {key!r} to set, nor has any of its wrappers.{suggest(key, known)}")
    if callable(getattr(found[0], key)):
        raise UsageError(f"{key!r} is a method of {name}, and set_env sets attributes. Make it a property.")
    settable = [layer for layer in found if getattr(getattr_static(layer, key), "fset", True) is not None] or found
    for depth, layer in enumerate(settable, 1):
        if isinstance(getattr_static(layer, key), property):
            return settable[:depth]
    return settable


def set_on(env: Any, values: Values, name: str) -> None:
    """Set each attribute wherever among the layers it is. A mistyped name must not make a new one."""
    for key, value in values.items():
        first, *others = owners(env, key, name)
        if other := next((x for x in others if not same(getattr(x, key), getattr(first, key))), None):
            raise UsageError(
                f"In {name}, both {type(first).__name__} and {type(other).__name__} have {key!r}, with different "
                "values, so it is unclear which to set. Rename one."
            )
        try:
            for layer in (first, *others):
                setattr(layer, key, deepcopy(value))  # copies must not share a list or an array
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Setting {key}={value!r} on {name} raised {error!r}.") from error


def attributes_of(env: Any, names: Collection[str], with_plain: bool = False) -> Attributes:
    """Copies of those that it has, each from its outermost layer. `with_plain`, of its small numbers and lists too."""
    found, every = {}, layers(env)
    plain = {key for layer in every for key, x in vars(layer).items() if isinstance(x, _PLAIN)} if with_plain else set()
    for name in {*names, *(key for key in plain if not key.startswith("_"))}:
        owner = next((layer for layer in every if getattr_static(layer, name, _LACKING) is not _LACKING), every[-1])
        with suppress(Exception):  # it is then reported as lacking, where a failure would end a worker
            value = getattr(owner, name)
            if not callable(value) and (name in names or _is_small(value)):
                found[name] = pickle.loads(pickle.dumps(value))
    return found


def _is_small(value: Any) -> bool:
    return getattr(value, "nbytes", 8 * len(value) if isinstance(value, Collection) else 0) <= _MOST_BYTES


def same(first: Any, second: Any) -> bool:
    """Whether two values, which may hold arrays, are equal."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return np.array_equal(first, second)
