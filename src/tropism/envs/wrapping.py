"""The `wrappers` setting: a user's own wrappers, around every copy of an environment."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym

from tropism.envs.outside import layers
from tropism.errors import UsageError
from tropism.settings import NOT_SAVED

_ADDED = "_tropism_wrappers"


def wrap(env: gym.Env, wrappers: Sequence[Any]) -> gym.Env:
    """The first is innermost. Each is a `module:Name`, a class or a function."""
    inner = len(layers(env))
    for wrapper in wrappers:
        name, make = getattr(wrapper, "__name__", wrapper), _found(wrapper)
        try:
            env = make(env)
        except Exception as error:
            raise UsageError(
                f"The wrapper {name} failed on the environment: {error!r}. It is called with the environment alone: "
                "give it any other arguments through functools.partial, or a function of your own."
            ) from error
        if not isinstance(env, gym.Env):
            raise UsageError(f"The wrapper {name} must return a gymnasium.Env, but returned a {type(env).__name__}.")
    if wrappers:
        setattr(env, _ADDED, [type(layer).__name__ for layer in layers(env)[:-inner]])
    return env


def added_layers(env: gym.Env) -> list[str]:
    """The names of the classes that `wrap` has put around an environment. A function may add any."""
    return env.get_wrapper_attr(_ADDED) if env.has_wrapper_attr(_ADDED) else []


def wrap_if_bare(env: gym.Env, wrappers: Sequence[Any], added: Sequence[str]) -> gym.Env:
    """For an environment that a user has made, and so may have wrapped already. In training they `added` these."""
    present = {type(layer).__name__ for layer in layers(env)}
    if added and set(added) <= present:
        return env
    return wrap(env, [wrapper for wrapper in wrappers if getattr(_found(wrapper), "__name__", "") not in present])


def _found(wrapper: Any) -> Any:
    if wrapper == NOT_SAVED:
        raise UsageError(
            "The run was given a wrapper as an object, which is not saved. In Python, give wrappers= again to train, "
            "and elsewhere give as the environment a function that makes one and wraps it."
        )
    if isinstance(wrapper, str) and ":" not in wrapper:
        raise UsageError(f"A wrapper is written module:Name, as gymnasium.wrappers:ClipAction is, not {wrapper!r}.")
    try:
        return wrapper if callable(wrapper) else resolve_name(wrapper)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Could not find the wrapper {wrapper!r}: {error}. Install the module or put its folder on PYTHONPATH."
        ) from error
