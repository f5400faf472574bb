"""An action space as the policy sees it: some choices, and then some numbers."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tropism.errors import UsageError
from tropism.spaces import MASK, READABLE, children

if TYPE_CHECKING:
    from tropism.settings.policy import PolicySettings

MASK_KEYS = (MASK, "action_masks")
_NO_BOUND = 1e38  # environments often write "no bound" as the largest float
DOUBTFUL_BOUND = 1e9
"""From this size on, a bound may be meant, or may stand for none. Before format 3 it always stood for none."""


class Part(NamedTuple):
    """One Box, Discrete, MultiDiscrete or MultiBinary of an action space, which may be all of it."""

    route: tuple  # the keys that lead to it
    space: Any
    columns: slice  # of a raw action

    def of(self, nested: Any) -> Any:
        for key in self.route:
            nested = nested[key]
        return nested


class Actions:
    """A raw action is float32 [size]: an index from 0 for each of the `groups`, and then each Box dimension's number.

    A MultiBinary entry is a group of two. A number is unclipped, and [-1, 1] spans its bounds, or `action_range`.
    A network gives `width` outputs for an action: the `logits` of all the groups, and then a mean for each number.
    """

    def __init__(self, space: Space, settings: "PolicySettings | None" = None) -> None:
        self.space: Any = space
        self.nested = children(space) is not None
        found = sorted(_leaves(space), key=_place)  # whatever the order of a Dict's keys
        if not found:
            raise UsageError(f"The action space must hold something, but is {space}.")
        stops = np.cumsum([int(np.prod(leaf.shape)) for _, leaf in found]).tolist()
        self.parts = [Part(*leaf, slice(start, stop)) for leaf, start, stop in zip(found, [0, *stops], stops)]
        discrete = [part.space for part in self.parts if not isinstance(part.space, Box)]
        boxes = [part.space for part in self.parts if isinstance(part.space, Box)]

        self.groups = tuple(int(n) for leaf in discrete for n in _counts(leaf))
        self.edges = np.cumsum((0, *self.groups))  # group g has the logits edges[g]:edges[g + 1]
        self.starts = np.array([start for leaf in discrete for start in _starts(leaf)], np.int64)  # [choices]
        self.low, self.high = (  # these and the next three are [dimensions]
            np.array([x for box in boxes for x in np.ravel(getattr(box, side))], np.float64) for side in ("low", "high")
        )
        low, high = self._explored_range(settings)
        self.bounded = (low == self.low) & (high == self.high)  # where [-1, 1] spans the bounds
        self.offset, self.scale = (high + low) / 2, (high - low) / 2
        self.whole = np.array([box.dtype.kind != "f" for box in boxes for _ in np.ravel(box.low)], bool)

        self.choices, self.dimensions, self.logits = len(self.groups), len(self.low), sum(self.groups)
        self.size, self.width = self.choices + self.dimensions, self.logits + self.dimensions
        self.continuous = not discrete  # wholly
        self.shape = (self.size,) if self.nested else self.parts[0].space.shape  # as `decode` gives one
        self.dtype = np.dtype(np.float64 if self.nested else self.parts[0].space.dtype)

    def _explored_range(self, settings: "PolicySettings | None") -> tuple[np.ndarray, np.ndarray]:
        """What raw numbers of -1 and 1 stand for. Without both bounds, that is 2 wide and as near 0 as it can be."""
        if settings and settings.action_range:
            return self._given_range(np.array(settings.action_range))
        if settings and settings.observer_version < 3:
            both = (self.low > -DOUBTFUL_BOUND) & (self.high < DOUBTFUL_BOUND)
            return np.where(both, self.low, -1.0), np.where(both, self.high, 1.0)
        both = (self.low > -_NO_BOUND) & (self.high < _NO_BOUND)
        middle = np.clip(0, self.low + 1, self.high - 1)
        half = np.maximum(1, np.abs(middle) * 1e-6)  # far from 0, steps of 1 would be lost in rounding
        return np.where(both, self.low, middle - half), np.where(both, self.high, middle + half)

    def _given_range(self, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(self.low) and len(given) in (2, 2 * len(self.low)):
            low, high = np.resize(given, (len(self.low), 2)).T
            if ((low < high) | (self.low == self.high)).all() and (low <= self.high).all() and (high >= self.low).all():
                return low, high
        raise UsageError(
            f"action_range must be a low and a higher number within {self.space}, for all of its {len(self.low)} "
            f"continuous dimensions or for each in turn, and is {given.tolist()}."
        )

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Raw actions [B, size] in the environment's units, [B, *shape]. Those of a nested space stay side by side."""
        if not self.dimensions:
            actions = raw.astype(np.int64) + self.starts
        else:
            actions = np.minimum(np.maximum(raw[:, self.choices :] * self.scale + self.offset, self.low), self.high)
            if self.nested or self.whole[0]:
                actions = np.where(self.whole, np.rint(actions), actions)
            if self.choices:
                actions = np.concatenate([raw[:, : self.choices].astype(np.int64) + self.starts, actions], 1)
        return actions.astype(self.dtype).reshape(len(raw), *self.shape)

    def raw_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """From the environment's units, [..., dimensions], what `decode` would turn into them."""
        return (numbers - self.offset) / np.where(self.scale, self.scale, 1)

    def members(self, decoded: np.ndarray) -> Any:
        """What `decode` gave, as a vector environment takes it: in the space's own nesting, with a leading axis."""
        if not self.nested:
            return decoded
        return self.nest([_cast(decoded[:, part.columns], part.space) for part in self.parts])

    def member(self, decoded: np.ndarray) -> Any:
        """One row of what `decode` gave, as a member of a nested space."""
        values = [_cast(decoded[None, part.columns], part.space)[0, ...] for part in self.parts]
        return self.nest([x[()] if isinstance(part.space, Discrete) else x for x, part in zip(values, self.parts)])

    def decode_one(self, raw: np.ndarray) -> Any:
        """Raw [1, size] as one member of the space."""
        if isinstance(self.space, Discrete):  # a fifth of the time that arrays take
            return self.space.dtype.type(int(self.space.start) + int(raw.item()))
        return self.member(self.decode(raw)[0]) if self.nested else self.decode(raw)[0, ...]

    def nest(self, values: list[Any]) -> Any:
        """Something for each of the `parts`, in the space's own structure."""
        by_route = {part.route: value for part, value in zip(self.parts, values)}

        def build(space: Space, route: tuple) -> Any:
            inner = children(space)
            if inner is None:
                return by_route[route]
            built = {key: build(part, (*route, key)) for key, part in inner}
            return built if isinstance(space, Dict) else tuple(built.values())

        return build(self.space, ())

    def in_own_order(self) -> list[Part]:
        """The parts as the space lists them."""
        by_route = {part.route: part for part in self.parts}
        return [by_route[route] for route, _ in _leaves(self.space)]

    @cached_property
    def mask_order(self) -> np.ndarray:
        """For each logit, its place in a flat mask that has the parts as the space lists them."""
        groups = [g for part in self.in_own_order() for g in range(self.choices)[part.columns]]
        return np.argsort([k for g in groups for k in range(self.edges[g], self.edges[g + 1])])

    def mask(self, given: Any) -> np.ndarray:
        """One environment's `info["action_mask"]` as bool [logits], true where an action is legal.

        MultiDiscrete takes a mask per group or all of them end to end. MultiBinary takes an (off, on) pair per entry,
        a bool per entry (may it be on?) or Gymnasium's integer code (0: off, 1: on, 2: free). A Dict or a Tuple takes
        the same nesting, with None or nothing for a part that is free, or its discrete parts' masks end to end.
        """
        if self.continuous:
            raise UsageError(f"An action mask needs discrete actions, and {self.space} has none.")
        legal = self._nested_mask(given) if self.nested else _leaf_mask(given, self.space)
        if not np.logical_or.reduceat(legal, self.edges[:-1]).all():
            raise UsageError("The action mask leaves no legal action. Allow at least one, or end the episode.")
        return legal

    def last_mask(self, given: Any) -> np.ndarray:
        """The same at a time limit, where the value of going on is that of the legal actions. It need allow none."""
        try:
            return self.mask(given)
        except UsageError:
            return np.ones(self.logits, bool)

    def _nested_mask(self, given: Any) -> np.ndarray:
        discrete = [part for part in self.parts if not isinstance(part.space, Box)]
        if isinstance(given, Mapping) or any(x is None or not np.isscalar(x) for x in given):
            masks = _masks_by_route(given, self.space, ())
            return np.concatenate([_leaf_mask(masks.get(part.route), part.space) for part in discrete])
        if len(given) != self.logits:
            raise UsageError(f"The action mask has {len(given)} entries, but {self.space} needs {self.logits}.")
        return np.asarray(given)[self.mask_order] != 0


def mask_in(fields: Any, nested: bool = True) -> Any:
    """The mask that an `info` or a Dict observation holds, if any. In an observation it may be `nested` deeper."""
    if not isinstance(fields, Mapping):
        return None
    for key in MASK_KEYS:
        if (mask := fields.get(key)) is not None:
            return mask
    return next((mask for part in fields.values() if (mask := mask_in(part)) is not None), None) if nested else None


def one_by_one(masks: Any, space: Space | None) -> list[Any]:
    """Many masks as a list. A list or an array has one in each row.

    A dict, or a tuple where the space has parts or groups, has all the rows of one part in each entry, as a batch of
    observations does. A vector environment's `_` flags are passed over.
    """
    inner = dict(children(space) or ()) if space is not None else {}
    if isinstance(masks, Mapping):
        flags = {f"_{key}" for key in masks}
        given = {key: part for key, part in masks.items() if key not in flags}
    elif isinstance(masks, tuple) and isinstance(space, Tuple | MultiDiscrete):
        given = dict(enumerate(masks))
    else:
        return list(masks)
    parts = {key: one_by_one(part, inner.get(key)) for key, part in given.items() if part is not None}
    if len(counts := {len(part) for part in parts.values()}) > 1:
        raise UsageError(f"The parts of the action mask have different numbers of rows: {sorted(counts)}.")
    rows = [dict.fromkeys(given) | dict(zip(parts, row)) for row in zip(*parts.values())]
    return rows if isinstance(masks, Mapping) else [tuple(row.values()) for row in rows]


def _leaves(space: Space, route: tuple = ()) -> list[tuple[tuple, Any]]:
    inner = children(space)
    if inner is not None:
        return [leaf for key, part in inner for leaf in _leaves(part, (*route, key))]
    if not isinstance(space, READABLE):
        where = (
            f"has a {type(space).__name__} at {'.'.join(map(str, route))}" if route else f"is a {type(space).__name__}"
        )
        raise UsageError(
            f"The action space {where}. Tropism takes Discrete, Box, MultiDiscrete and MultiBinary, nested in Dict and "
            "Tuple: wrap the environment to convert it."
        )
    return [(route, space)]


def _place(leaf: tuple[tuple, Any]) -> tuple:
    return isinstance(leaf[1], Box), [(type(key).__name__, key) for key in leaf[0]]


def _counts(space: Any) -> np.ndarray:
    if isinstance(space, MultiBinary):
        return np.full(int(np.prod(space.shape)), 2)
    return np.ravel(space.n if isinstance(space, Discrete) else space.nvec)


def _starts(space: Any) -> np.ndarray:
    return np.zeros_like(_counts(space)) if isinstance(space, MultiBinary) else np.ravel(space.start)


def _cast(values: np.ndarray, space: Any) -> np.ndarray:
    return values.astype(space.dtype).reshape(len(values), *space.shape)


def _masks_by_route(given: Any, space: Space, route: tuple) -> dict[tuple, Any]:
    inner = children(space)
    if inner is None or given is None:
        return {route: given}
    if not isinstance(given, Mapping) and (isinstance(space, Dict) or len(given) != len(inner)):
        raise UsageError(f"The action mask must be nested as {space} is, with None for a part that is free.")
    masks, parts = given if isinstance(given, Mapping) else dict(enumerate(given)), dict(inner)
    if unknown := [key for key in masks if key not in parts]:
        raise UsageError(f"The action mask has {unknown[0]!r}, which is no part of {space}.")
    return {at: x for key in masks for at, x in _masks_by_route(masks[key], parts[key], (*route, key)).items()}


def _leaf_mask(given: Any, space: Any) -> np.ndarray:
    counts = _counts(space)
    flat = np.ones(counts.sum(), bool) if given is None else _ravel(given)
    if isinstance(space, MultiBinary) and len(flat) == len(counts):
        may_be_off = np.ones(len(flat), bool) if flat.dtype == bool else flat != 1
        flat = np.stack([may_be_off, flat != 0], axis=1).ravel()
    if len(flat) != counts.sum():
        raise UsageError(f"The action mask has {len(flat)} entries, but {space} needs {counts.sum()}.")
    return flat != 0


def _ravel(nested: Any) -> np.ndarray:
    if isinstance(nested, list | tuple) and nested and not np.isscalar(nested[0]):
        return np.concatenate([_ravel(part) for part in nested])
    return np.ravel(nested)
