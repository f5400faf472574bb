"""Observation spaces to and from the flat arrays that the rest of the library works on, and spaces in files."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tropism.errors import FormatError, UsageError

Obs = dict[str, np.ndarray]
"""Observations as a flat dict of leaves, each in its space's own dtype: {"obs": ...} or {"obs.arm.0": ..., ...}."""

ROOT = "obs"
MASK = "action_mask"
"""Where a backend has masks, they travel with the observations under this key, as bool [..., Actions.logits]."""

READABLE = (Box, Discrete, MultiDiscrete, MultiBinary)


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """The keys and parts of a Dict or a Tuple, and None for any other space."""
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def _walk(space: Space, path: str, route: tuple) -> Iterator[tuple[str, tuple, Space]]:
    parts = children(space)
    if parts is not None:
        for key, child in parts:
            yield from _walk(child, f"{path}.{key}", (*route, key))
    elif isinstance(space, READABLE):
        if 0 in (space.shape or ()):
            raise UsageError(f"The observation space holds no numbers at {path}, {space}. Leave that part out.")
        yield path, route, space
    else:
        raise UsageError(
            f"The observation space has a {type(space).__name__} at {path}. Tropism takes Box, Discrete, "
            "MultiDiscrete and MultiBinary, nested in Dict and Tuple: wrap the environment to convert it."
        )


class Observations:
    """The leaves of an observation space, and conversion between nested observations and `Obs`."""

    def __init__(self, space: Space) -> None:
        found = list(_walk(space, ROOT, ()))
        self.space = space
        self.leaves: dict[str, Any] = {path: leaf for path, _, leaf in found}
        self.routes = {path: route for path, route, _ in found}  # the keys that lead to each leaf
        if not found or len(self.leaves) < len(found):
            raise UsageError(f"The observation space must hold something, under distinct keys, but is {space}.")

    def by_name(self) -> dict[str, Any]:
        """The leaves in an order that does not depend on the order of any Dict's keys."""
        paths = sorted(self.leaves, key=lambda path: [(type(key).__name__, key) for key in self.routes[path]])
        return {path: self.leaves[path] for path in paths}

    def flatten(self, obs: Any, batch: tuple[int, ...] = ()) -> Obs:
        """Copy a nested observation, or a batch of them with the leading shape `batch`, into leaves."""
        flat = {}
        for path, leaf in self.leaves.items():
            try:
                value = obs
                for key in self.routes[path]:
                    value = value[key]
                array = np.array(value, dtype=leaf.dtype)
            except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
                raise UsageError(f"The observation does not fit {self.space} at {path}: {error!r}.") from error
            shape = (*batch, *leaf.shape)
            if array.shape != shape and np.squeeze(array).shape != tuple(n for n in shape if n != 1):
                raise UsageError(f"The observation at {path} has shape {array.shape}, but its space says {shape}.")
            flat[path] = array.reshape(shape)
        return flat

    def nest(self, flat: Mapping[str, Any]) -> Any:
        """Put leaves (arrays or tensors) back into the space's own structure."""

        def build(space: Space, path: str) -> Any:
            parts = children(space)
            if parts is None:
                return flat[path]
            built = {key: build(child, f"{path}.{key}") for key, child in parts}
            return built if isinstance(space, Dict) else tuple(built.values())

        return build(self.space, ROOT)


def ordered_like(space: Space, model: Space | None) -> Space:
    """The same space, with the keys of each Dict in the order that `model` has them in."""
    if isinstance(space, Dict) and isinstance(model, Dict) and set(space.keys()) == set(model.keys()):
        return Dict([(key, ordered_like(space[key], part)) for key, part in model.items()])
    if isinstance(space, Tuple) and isinstance(model, Tuple) and len(space) == len(model):
        return Tuple([ordered_like(*parts) for parts in zip(space, model)])
    return space


def describe(space: Space) -> dict[str, Any]:
    """A space as a tree that `storage` can save."""
    parts = children(space)
    if parts is not None:
        kind = "Dict" if isinstance(space, Dict) else "Tuple"
        return {"type": kind, "spaces": {key: describe(child) for key, child in parts}}
    if isinstance(space, Box):
        return {"type": "Box", "low": np.asarray(space.low), "high": np.asarray(space.high)}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    assert isinstance(space, MultiBinary)
    return {"type": "MultiBinary", "n": space.n}


def rebuild(tree: dict[str, Any]) -> Space:
    """The space that `describe` described."""
    match tree["type"]:
        case "Dict":
            return Dict([(key, rebuild(child)) for key, child in tree["spaces"].items()])
        case "Tuple":
            return Tuple([rebuild(child) for child in tree["spaces"].values()])
        case "Box":
            return Box(tree["low"], tree["high"], tree["low"].shape, tree["low"].dtype)
        case "Discrete":
            dtype = {} if tree["dtype"] == "int64" else {"dtype": tree["dtype"]}  # a keyword since Gymnasium 1.2
            return Discrete(tree["n"], start=tree["start"], **dtype)
        case "MultiDiscrete":
            return MultiDiscrete(tree["nvec"], dtype=tree["nvec"].dtype, start=tree["start"])
        case "MultiBinary":
            return MultiBinary(tree["n"])
    raise FormatError(f"The file describes an unknown kind of space, {tree['type']!r}.")
