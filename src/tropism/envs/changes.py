"""`run.set_env`: attributes that a script gives every copy of a run's environment, those yet to be made included."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar
from weakref import WeakSet

import gymnasium as gym
import numpy as np

from tropism.envs.outside import layers
from tropism.errors import UsageError, suggest

B = TypeVar("B")
Values = Mapping[str, Any]


class Changes:
    """The latest value of everything that has been set, and the batches to pass the next change on to."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._batches: WeakSet[Any] = WeakSet()

    def follow(self, batch: B) -> B:
        """Bring a new batch up to date, and keep it so."""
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


def set_on(env: gym.Env, values: Values, name: str) -> None:
    """Set each attribute on the outermost layer that has it. A mistyped name must not make a new one."""
    for key, value in values.items():
        owner = next((layer for layer in layers(env) if hasattr(layer, key)), None)
        if owner is None:
            known = [attribute for layer in layers(env) for attribute in dir(layer) if not attribute.startswith("__")]
            raise UsageError(
                f"{name} has no attribute {key!r} to set, nor has any of its wrappers.{suggest(key, known)}"
            )
        if callable(getattr(owner, key)):
            raise UsageError(f"{key!r} is a method of {name}, and set_env sets attributes. Make it a property.")
        try:
            setattr(owner, key, deepcopy(value))  # copies must not share a list or an array
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Setting {key}={value!r} on {name} raised {error!r}.") from error
