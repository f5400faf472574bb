"""A `Sequence` or a `Graph` as arrays of fixed shapes: its items first, zeros after them, and a mask of the items.

A Sequence becomes {"items", "mask"}. A Graph becomes {"nodes", "node_mask", "edges", "edge_links", "edge_mask"}.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary

from tropism.errors import TooManyItemsError, UsageError

USUAL_ITEMS = 32
EDGES_PER_ITEM = 4
"""A graph has room for this many times `max_items` edges."""


class Column(NamedTuple):
    """One leaf of an item."""

    route: tuple  # the keys that lead to it within the item
    space: Any


class Table(NamedTuple):
    """A Sequence's items, or a Graph's nodes or edges. Each of its leaves is [rows, ...]."""

    name: str  # items, nodes or edges
    path: str
    rows: int
    space: Space | None  # of one item. None for edges that have no features
    columns: dict[str, Column]  # by path
    mask: str  # the path of bool [rows]
    links: str | None = None  # for edges, the path of the nodes that they go from and to, [rows, 2]

    def leaves(self) -> Iterator[tuple[str, tuple, Space]]:
        """The path, the keys within the padded observation, and the space of each."""
        for path, (route, space) in self.columns.items():
            low, high = (np.broadcast_to(bound, (self.rows, *space.shape)) for bound in bounds(space))
            zero = np.zeros((), space.dtype)
            yield path, (self.name, *route), Box(np.minimum(low, zero), np.maximum(high, zero), dtype=space.dtype.type)
        if self.links:
            yield self.links, ("edge_links",), Box(0, self.rows // EDGES_PER_ITEM - 1, (self.rows, 2), np.int32)
        yield self.mask, (self.mask.rpartition(".")[2],), Box(0, 1, (self.rows,), np.bool_)

    @property
    def paths(self) -> list[str]:
        return [*self.columns, *([self.links] if self.links else []), self.mask]


class Padded:
    """One Sequence or Graph of an observation space."""

    def __init__(self, path: str, route: tuple, space: Any, tables: list[Table]) -> None:
        """`tables` are the items, or the nodes and the edges."""
        self.path, self.route, self.space, self.tables = path, route, space, tables
        self.is_graph = len(tables) == 2
        found = [leaf for table in tables for leaf in table.leaves()]
        self.leaves: dict[str, Any] = {path: leaf for path, _, leaf in found}
        self.routes = {path: route for path, route, _ in found}

    def part_of(self, obs: Any) -> Any:
        try:
            return reduce(getitem, self.route, obs)
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(f"The observation has nothing at {self.path}, where {self.space} belongs.") from error

    def pad(self, value: Any, batch: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
        """The leaves of a member of the space, or with `batch`, of a list of that many members."""
        out = {path: np.zeros((*batch, *leaf.shape), leaf.dtype) for path, leaf in self.leaves.items()}
        try:
            if not batch:
                self._write(value, out)
            elif len(value) != batch[0]:
                raise UsageError(f"There are {len(value)} observations at {self.path}, and not {batch[0]}.")
            for row, one in enumerate(value if batch else ()):
                self._write(one, {path: leaf[row] for path, leaf in out.items()})
        except UsageError:
            raise
        except (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"The observation does not fit {self.space} at {self.path}: {error!r}.") from error
        return out

    def _write(self, value: Any, out: dict[str, np.ndarray]) -> None:
        if not self.is_graph:
            _write_table(self.tables[0], value, self.space.stack, out)
            return
        nodes, edges = self.tables
        node_count = _write_table(nodes, value.nodes, True, out)
        links = np.asarray(() if value.edge_links is None else value.edge_links)
        if links.size and links.shape[1:] != (2,):
            raise UsageError(f"{edges.links} has shape {links.shape}, but needs a row of two nodes for each edge.")
        count = links.size // 2
        if edges.space is None:
            _mark(edges, count, out)
        elif (described := _write_table(edges, value.edges, True, out)) != count:
            raise UsageError(f"The graph at {self.path} has {count} edge_links, but features for {described} edges.")
        if count:
            kept = out[str(edges.links)][:count]
            kept[:] = links
            if links.min() < 0 or links.max() >= node_count or (kept != links).any():
                wrong = links[(links < 0) | (links >= node_count) | (kept != links)][0]
                raise UsageError(f"{edges.links} names node {wrong}, but the graph has {node_count} nodes.")

    def repad(self, obs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Leaves [N, rows, ...] that were padded to any `max_items`, padded to this one."""
        out = {}
        for table in self.tables:
            used = int(np.count_nonzero(obs[table.mask].any(0)))
            _refuse_too_many(table, used)
            for path in table.paths:
                leaf, kept = self.leaves[path], obs[path][:, :used]
                if kept.shape[2:] != leaf.shape[1:]:
                    raise UsageError(f"Each of {path} has shape {kept.shape[2:]}, but should have {leaf.shape[1:]}.")
                out[path] = np.zeros((len(kept), *leaf.shape), leaf.dtype)
                out[path][:, :used] = kept
        return out

    def random(self, count: int) -> dict[str, np.ndarray]:
        """The leaves of `count` members with a few items of moderate size, and always the same ones."""
        rng, out = np.random.default_rng(0), {}
        sizes = rng.integers(1, min(self.tables[0].rows, 4), count, endpoint=True)
        for table in self.tables:
            out[table.mask] = mask = np.arange(table.rows) < sizes[:, None]
            for path, (_, space) in table.columns.items():
                out[path] = np.zeros((*mask.shape, *space.shape), space.dtype)
                out[path][mask] = moderate_samples(space, int(sizes.sum()))
            if table.links:
                ends = rng.integers(sizes[:, None, None], size=(*mask.shape, 2))
                out[table.links] = (ends * mask[..., None]).astype(np.int32)
        return out

    def trimmed(self, obs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Its leaves without the rows that no observation of a batch uses. Few lengths result, so few tapes do."""
        found: dict[str, np.ndarray] = {}
        for table in self.tables:
            mask = obs[table.mask]
            used, rows = np.count_nonzero(mask.reshape(-1, mask.shape[-1]).any(0)), 4
            while rows < used:  # 4, 6, 8, 12, 16, 24 and so on
                rows += rows // 3 if rows % 3 == 0 else rows // 2
            kept = (slice(None),) * (mask.ndim - 1) + (slice(rows),)
            found |= {path: np.ascontiguousarray(obs[path][kept]) for path in table.paths}
        return found


def bounds(space: Any) -> tuple[Any, Any]:
    """The least and the greatest values of a Box, Discrete, MultiDiscrete or MultiBinary."""
    if isinstance(space, Box | MultiBinary):
        return (space.low, space.high) if isinstance(space, Box) else (0, 1)
    return space.start, space.start + (space.n if isinstance(space, Discrete) else space.nvec) - 1


def moderate_samples(space: Any, count: int) -> np.ndarray:
    """Members of such a space, [count, ...], and always the same ones. Floats lie near 0, or the nearest bound."""
    space = deepcopy(space)
    space.seed(0)
    if space.dtype.kind != "f":
        return np.array([space.sample() for _ in range(count)]).astype(space.dtype)
    values = np.clip(0, space.low, space.high) + space.np_random.normal(size=(count, *space.shape))
    return np.clip(values, space.low, space.high).astype(space.dtype)


def _write_table(table: Table, items: Any, stacked: bool, out: dict[str, np.ndarray]) -> int:
    """`items` are a sequence of them, or if `stacked` one item's structure with a leading axis. Gives their number."""
    if items is None or not len(items):
        return 0
    counts = set()
    for path, (route, space) in table.columns.items():
        one_by_one = route and not stacked
        given = np.asarray([reduce(getitem, route, x) for x in items] if one_by_one else reduce(getitem, route, items))
        count = len(given)
        counts.add(count)
        _mark(table, count, out)
        if not count:
            continue
        if given.shape[1:] != space.shape and _squeezed(given.shape[1:]) != _squeezed(space.shape):
            raise UsageError(f"Each of {path} has shape {given.shape[1:]}, but its space says {space.shape}.")
        kept = out[path][:count]
        kept[:] = given = given.reshape(kept.shape)
        if kept.dtype.kind != "f":
            wrong = kept != given
            if not isinstance(space, Box):
                low, high = bounds(space)
                wrong |= (kept < low) | (kept > high)
            if wrong.any():
                raise UsageError(f"One of {path} has the value {given[wrong][0]}, which is outside its space, {space}.")
    if len(counts) > 1:
        raise UsageError(f"The parts of {table.path} differ in length: {', '.join(map(str, sorted(counts)))}.")
    return counts.pop()


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [n for n in shape if n != 1]


def _mark(table: Table, count: int, out: dict[str, np.ndarray]) -> None:
    _refuse_too_many(table, count)
    out[table.mask][:count] = True


def _refuse_too_many(table: Table, count: int) -> None:
    if count > table.rows:
        each = EDGES_PER_ITEM if table.links else 1
        raise TooManyItemsError(
            f"There are {count:,} {table.name} at {table.path}, but max_items={table.rows // each} leaves room for "
            f"{table.rows:,}, and none may be dropped. Give a max_items of at least {-(-count // each)} to train, "
            "resume or load: a policy's weights do not depend on it."
        )
