"""Observation spaces to and from the flat arrays that the rest of the library works on, and spaces in files."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from tropism import headroom
from tropism.errors import FormatError, UsageError
from tropism.padding import EDGES_PER_ITEM, USUAL_ITEMS, Column, Padded, Table

Obs = dict[str, np.ndarray]
"""Observations as a flat dict of leaves, each in its space's own dtype: {"obs": ...} or {"obs.arm.0": ..., ...}."""

ROOT = "obs"
MASK = "action_mask"
"""Where a backend has masks, they travel with the observations under this key, as bool [..., Actions.logits]."""

WORLD = "(world)"
"""In a rollout of a game, what only a critic may see travels under this key."""

READABLE = (Box, Discrete, MultiDiscrete, MultiBinary)
_BYTES_PER_NUMBER = 32  # of a padded leaf, with its space's bounds and the work of making them


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """The keys and parts of a Dict or a Tuple, and None for any other space."""
    if isinstance(space, Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def is_set(space: Space) -> bool:
    """Whether it is a Sequence or a Graph of items that have a fixed size, and so can be padded."""
    if isinstance(space, Graph):
        return _is_fixed(space.node_space) and (space.edge_space is None or _is_fixed(space.edge_space))
    return isinstance(space, Sequence) and _is_fixed(space.feature_space)


def _is_fixed(space: Space) -> bool:
    parts = children(space)
    return isinstance(space, READABLE) if parts is None else bool(parts) and all(_is_fixed(x) for _, x in parts)


def _walk(space: Space, path: str, route: tuple) -> Iterator[tuple[str, tuple, Space]]:
    parts = children(space)
    if parts is not None:
        for key, child in parts:
            yield from _walk(child, f"{path}.{key}", (*route, key))
    elif isinstance(space, READABLE) or is_set(space):
        if 0 in (space.shape or ()):
            raise UsageError(f"The observation space holds no numbers at {path}, {space}. Leave that part out.")
        yield path, route, space
    else:
        raise UsageError(
            f"The observation space has a {type(space).__name__} at {path}. Tropism takes Box, Discrete, "
            "MultiDiscrete and MultiBinary, nested in Dict and Tuple, and a Sequence or a Graph of those: wrap the "
            "environment to convert it."
        )


def _by_name(route: tuple) -> list[tuple[str, Any]]:
    return [(type(key).__name__, key) for key in route]


def _padded(path: str, route: tuple, space: Any, max_items: int) -> Padded:
    def table(name: str, rows: int, item: Space | None, mask: str, links: str | None = None) -> Table:
        found = [] if item is None else sorted(_walk(item, f"{path}.{name}", ()), key=lambda leaf: _by_name(leaf[1]))
        columns = {inner: Column(keys, leaf) for inner, keys, leaf in found}
        numbers = rows * (2 + sum(math.prod(column.space.shape) for column in columns.values()))
        headroom.ensure(_BYTES_PER_NUMBER * numbers, f"With max_items={max_items}, one observation", "Lower max_items.")
        return Table(name, f"{path}.{name}", rows, item, columns, f"{path}.{mask}", links)

    if isinstance(space, Sequence):
        return Padded(path, route, space, [table("items", max_items, space.feature_space, "mask")])
    nodes = table("nodes", max_items, space.node_space, "node_mask")
    edges = table("edges", EDGES_PER_ITEM * max_items, space.edge_space, "edge_mask", f"{path}.edge_links")
    return Padded(path, route, space, [nodes, edges])


class Observations:
    """The leaves of an observation space, and conversion between nested observations and `Obs`.

    A Sequence or a Graph, here called a set, has several leaves: `padding.py` describes them.
    """

    def __init__(self, space: Space, max_items: int | None = None) -> None:
        found = list(_walk(space, ROOT, ()))
        self.space = space
        self.plain: dict[str, Any] = {path: leaf for path, _, leaf in found if not is_set(leaf)}  # those of no set
        self.leaves = dict(self.plain)
        self.routes = {path: route for path, route, _ in found if path in self.plain}  # the keys that lead to each leaf
        self.sets: dict[str, Padded] = {}
        for path, route, part in sorted(found, key=lambda each: _by_name(each[1])):
            if is_set(part):
                self.sets[path] = padded = _padded(path, route, part, max_items or USUAL_ITEMS)
                self.leaves |= padded.leaves
                self.routes |= {inner: (*route, *keys) for inner, keys in padded.routes.items()}
        self.tables = [table for padded in self.sets.values() for table in padded.tables]
        self.max_items = (max_items or USUAL_ITEMS) if self.sets else 0
        if not found or len(self.leaves) < len(found) + sum(len(each.leaves) - 1 for each in self.sets.values()):
            raise UsageError(f"The observation space must hold something, under distinct keys, but is {space}.")

    def by_name(self) -> dict[str, Any]:
        """The plain leaves in an order that does not depend on the order of any Dict's keys."""
        return {path: self.plain[path] for path in sorted(self.plain, key=lambda path: _by_name(self.routes[path]))}

    def flatten(self, obs: Any, batch: tuple[int, ...] = ()) -> Obs:
        """Copy a nested observation, or a batch of them with the leading shape `batch`, into leaves."""
        flat = self.flatten_plain(obs, batch)
        for padded in self.sets.values():
            flat |= padded.pad(padded.part_of(obs), batch)
        return flat

    def trimmed(self, obs: Obs) -> Obs:
        """A batch of leaves, without most of the padding that they all have."""
        for padded in self.sets.values():
            obs = obs | padded.trimmed(obs)
        return obs

    def flatten_plain(self, obs: Any, batch: tuple[int, ...] = ()) -> Obs:
        flat = {}
        for path, leaf in self.plain.items():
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
        """Put leaves (arrays or tensors) back into the space's own structure. A set becomes a dict of its leaves."""

        def build(space: Space, path: str) -> Any:
            if path in self.sets and path not in flat:
                nested: dict[str, Any] = {}
                for table in self.sets[path].tables:
                    nested |= {} if table.space is None else {table.name: build(table.space, table.path)}
                    nested |= {self.routes[own][-1]: flat[own] for own in table.paths if own not in table.columns}
                return nested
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
    if isinstance(space, Sequence):
        return {"type": "Sequence", "item": describe(space.feature_space), "stack": bool(space.stack)}
    if isinstance(space, Graph):
        edge = None if space.edge_space is None else describe(space.edge_space)
        return {"type": "Graph", "node": describe(space.node_space), "edge": edge}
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
        case "Sequence":
            return Sequence(rebuild(tree["item"]), stack=tree["stack"])
        case "Graph":
            return Graph(rebuild(tree["node"]), tree["edge"] and rebuild(tree["edge"]))  # type: ignore[arg-type]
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
