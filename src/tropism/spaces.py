"""Gymnasium spaces to and from the flat arrays that the rest of the library works on."""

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
"""Where a backend has masks, they travel with the observations under this key, as bool [..., Actions.width]."""

_UNBOUNDED = 1e9  # environments often write "no bound" as the largest float


def _children(space: Space) -> list[tuple[Any, Space]] | None:
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def _walk(space: Space, path: str, route: tuple) -> Iterator[tuple[str, tuple, Space]]:
    children = _children(space)
    if children is not None:
        for key, child in children:
            yield from _walk(child, f"{path}.{key}", (*route, key))
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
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
            children = _children(space)
            if children is None:
                return flat[path]
            built = {key: build(child, f"{path}.{key}") for key, child in children}
            return built if isinstance(space, Dict) else tuple(built.values())

        return build(self.space, ROOT)


class Actions:
    """An action space as the policy sees it. A raw action is float32 [size].

    It holds either one index from 0 for each categorical group (a MultiBinary entry is a group of two), or one
    unclipped number for each Box dimension, where [-1, 1] spans the bounds if both are finite.
    """

    def __init__(self, space: Space) -> None:
        self.space: Any = space
        self.continuous = isinstance(space, Box)
        self.groups: tuple[int, ...] = ()
        if isinstance(space, Box):
            self.low, self.high = (np.ravel(bound).astype(np.float64) for bound in (space.low, space.high))
            self.bounded = (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)
            low, high = np.where(self.bounded, self.low, -1.0), np.where(self.bounded, self.high, 1.0)
            self.offset, self.scale = (high + low) / 2, (high - low) / 2
        elif isinstance(space, Discrete | MultiDiscrete):
            self.groups = tuple(int(n) for n in np.ravel(space.n if isinstance(space, Discrete) else space.nvec))
            self.offset = np.ravel(space.start).astype(np.int64)
        elif isinstance(space, MultiBinary):
            self.groups = (2,) * int(np.prod(space.shape))
            self.offset = np.zeros(len(self.groups), np.int64)
        else:
            raise UsageError(
                f"The action space is a {type(space).__name__}. Tropism takes Discrete, Box, MultiDiscrete and "
                "MultiBinary: wrap the environment to convert it."
            )
        self.size = len(self.offset)
        self.width = self.size if self.continuous else sum(self.groups)  # logits, or Box dimensions
        self.edges = np.cumsum((0, *self.groups))  # group g has the logits edges[g]:edges[g + 1]

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Raw actions [B, size] as members of the space, [B, *shape] in its dtype."""
        if self.continuous:
            actions = np.minimum(np.maximum(raw * self.scale + self.offset, self.low), self.high)
            if self.space.dtype.kind != "f":
                actions = np.rint(actions)
        else:
            actions = raw.astype(np.int64) + self.offset
        return actions.astype(self.space.dtype).reshape(len(raw), *self.space.shape)

    def decode_one(self, raw: np.ndarray) -> Any:
        """Raw [1, size] as one member of the space."""
        if isinstance(self.space, Discrete):  # a fifth of the time that arrays take
            return self.space.dtype.type(int(self.space.start) + int(raw.item()))
        return self.decode(raw)[0, ...]

    def mask(self, given: Any) -> np.ndarray:
        """One environment's `info["action_mask"]` as bool [width], true where an action is legal.

        MultiDiscrete takes a mask per group or all of them end to end. MultiBinary takes an (off, on) pair per entry,
        a bool per entry (may it be on?) or Gymnasium's integer code (0: off, 1: on, 2: free).
        """
        if self.continuous:
            raise UsageError("An action mask needs a discrete action space, and this one is a Box.")
        flat = _ravel(given)
        if isinstance(self.space, MultiBinary) and len(flat) == self.size:
            may_be_off = np.ones(self.size, bool) if flat.dtype == bool else flat != 1
            flat = np.stack([may_be_off, flat != 0], axis=1).ravel()
        if len(flat) != self.width:
            raise UsageError(f"The action mask has {len(flat)} entries, but {self.space} needs {self.width}.")
        legal = flat != 0
        if not np.logical_or.reduceat(legal, self.edges[:-1]).all():
            raise UsageError("The action mask leaves no legal action. Allow at least one, or end the episode.")
        return legal


def _ravel(nested: Any) -> np.ndarray:
    if isinstance(nested, list | tuple) and nested and not np.isscalar(nested[0]):
        return np.concatenate([_ravel(part) for part in nested])
    return np.ravel(nested)


def ordered_like(space: Space, model: Space | None) -> Space:
    """The same space, with the keys of each Dict in the order that `model` has them in."""
    if isinstance(space, Dict) and isinstance(model, Dict) and set(space.keys()) == set(model.keys()):
        return Dict([(key, ordered_like(space[key], part)) for key, part in model.items()])
    if isinstance(space, Tuple) and isinstance(model, Tuple) and len(space) == len(model):
        return Tuple([ordered_like(*parts) for parts in zip(space, model)])
    return space


def describe(space: Space) -> dict[str, Any]:
    """A space as a tree that `storage` can save."""
    children = _children(space)
    if children is not None:
        kind = "Dict" if isinstance(space, Dict) else "Tuple"
        return {"type": kind, "spaces": {key: describe(child) for key, child in children}}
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
