"""Leaves parts out of an observation: those that no network can read, such as text, and those not in `obs_keys`.

What is kept has the keys that it had, so a policy also takes the environment's own, whole observations.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium import Space
from gymnasium.spaces import Dict

from tropism.errors import UsageError, suggest
from tropism.spaces import READABLE, children, is_set


def _parts(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    """Every part at every depth, under a name such as `arm.angle`."""
    for key, part in children(space) or ():
        yield f"{path}{key}", part
        yield from _parts(part, f"{path}{key}.")


def unreadable(space: Space, max_items: int | None = None) -> dict[str, Space]:
    """With `max_items=0`, as in runs from before they could be read, these include every Sequence and Graph."""
    ends = {name: part for name, part in _parts(space) if children(part) is None and not isinstance(part, READABLE)}
    return {name: part for name, part in ends.items() if max_items == 0 or not is_set(part)}


def narrowed(space: Space, keys: Sequence[str] = (), max_items: int | None = None) -> Space:
    """The space itself if nothing is left out. A Tuple that loses a part becomes a Dict, keyed by position."""
    parts, left_out = dict(_parts(space)), unreadable(space, max_items)
    for key in keys:
        if key not in parts:
            known = f"It has {', '.join(parts)}." if parts else f"It is a {type(space).__name__}, which has no parts."
            raise UsageError(f"obs_keys names {key!r}, which the observation lacks.{suggest(key, parts)} {known}")
        if key in left_out:
            raise UsageError(f"obs_keys names {key!r}, a {type(parts[key]).__name__}, which no network can read.")

    def kept(whole: Space, name: str, chosen: bool) -> Space | None:
        chosen, inner = chosen or name in keys, children(whole)
        if inner is None:
            return whole if chosen and name not in left_out else None
        found = [(key, kept(part, f"{name}.{key}" if name else str(key), chosen)) for key, part in inner]
        if all(new is old for (_, new), (_, old) in zip(found, inner)):
            return whole
        rest = [(key, part) for key, part in found if part is not None]
        return Dict(rest) if rest else None

    result = kept(space, "", not keys)
    return space if result is None else result  # with nothing to read, it is refused by the kind of its parts


def narrow(env: gym.Env, keys: Sequence[str] = (), max_items: int | None = None) -> gym.Env:
    space = narrowed(env.observation_space, keys, max_items)
    return env if space is env.observation_space else Narrowed(env, space)


class Narrowed(gym.Wrapper):
    def __init__(self, env: gym.Env, space: Space) -> None:
        super().__init__(env)
        self.observation_space = space

    def reset(self, **kwargs: Any) -> Any:
        return self._picked(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        return self._picked(self.env.step(action))

    def _picked(self, result: Any) -> Any:
        """What does not fit is passed on, for the batch to say what is wrong with it."""
        try:
            return _pick(self.observation_space, result[0]), *result[1:]
        except (KeyError, IndexError, TypeError):
            return result


def _pick(space: Space, obs: Any) -> Any:
    return {key: _pick(part, obs[key]) for key, part in space.items()} if isinstance(space, Dict) else obs
