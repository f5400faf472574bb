"""The items of a Sequence, or the nodes or edges of a Graph, as a network takes them. Padding is left out of it all."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from torch import Tensor, nn

from tropism.nets.normalizer import Normalizer, rounding_of
from tropism.padding import Table
from tropism.settings.policy import PolicySettings
from tropism.spaces import Obs

MOST_ONE_HOT = 1000  # values of a category


class ItemObserver(nn.Module):
    """An `Observer` for one table. All its rows share their statistics, so nothing here depends on `max_items`.

    The leaves that it is given are [N, rows, ...], and may have been trimmed to fewer rows than the table has.
    """

    def __init__(self, table: Table, settings: PolicySettings) -> None:
        super().__init__()
        self.table = table
        self.numbers: dict[str, int] = {}  # path: size in one item
        self.bits: dict[str, int] = {}  # path: size in one item
        self.categories: list[tuple[str, int, int, int]] = []  # path, entry, start, n
        for path, (_, space) in table.columns.items():
            if isinstance(space, Box | MultiBinary):
                (self.numbers if isinstance(space, Box) else self.bits)[path] = math.prod(space.shape)
                continue
            counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
            entries = enumerate(zip(np.ravel(space.start).tolist(), counts))
            self.categories += [(path, entry, start, n) for entry, (start, n) in entries]
        self.id_counts = [n for *_, n in self.categories if n > MOST_ONE_HOT]
        one_hot = sum(n for *_, n in self.categories) - sum(self.id_counts)
        self.size = sum(self.numbers.values()) + sum(self.bits.values()) + one_hot
        roundings = [rounding_of(table.columns[path].space.dtype, n) for path, n in self.numbers.items()]
        enabled = settings.normalize_obs and bool(self.numbers)
        self.normalizer = Normalizer(np.concatenate([[], *roundings]), enabled, settings.observer_version)
        self.normalized_key = f"{table.path}(normalized)"
        """A leaf that may come with the others, already worked out: the numbers, normalised."""

    def raw_numbers(self, obs: Obs) -> np.ndarray:
        """The numbers of every row side by side, [..., rows, size]."""
        shape = obs[self.table.mask].shape
        parts = [obs[path].reshape(*shape, size) for path, size in self.numbers.items()]
        return np.concatenate(parts, -1) if len(parts) > 1 else parts[0]

    def vectors(self, obs: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor]]:
        """Parts [N, rows, *] that together have `size` entries, and for each large category its values from 0."""
        shape, ids = obs[self.table.mask].shape, []
        parts = [self._normalized(obs, dtype)] if self.numbers else []
        parts += [obs[path].reshape(*shape, size).to(dtype) for path, size in self.bits.items()]
        for path, entry, start, n in self.categories:
            values = obs[path].reshape(*shape, -1)[..., entry].long()
            if n > MOST_ONE_HOT:
                ids.append((values - start).clamp(0, n - 1))  # padding may lie outside the space
            else:
                parts.append((values[..., None] == torch.arange(start, start + n, device=values.device)).to(dtype))
        return parts, ids

    def for_module(self, obs: Mapping[str, Tensor], dtype: torch.dtype, raw: bool) -> dict[str, Tensor]:
        """The leaves as a user's module gets them: with all the table's rows, and zeros for padding."""
        mask = obs[self.table.mask] != 0
        leaves = {path: obs[path].to(dtype, copy=True) for path in (*self.numbers, *self.bits)}
        if self.numbers and not raw:
            parts = (self._normalized(obs, dtype) * mask[..., None]).split(list(self.numbers.values()), -1)
            leaves |= {path: part.reshape(obs[path].shape) for path, part in zip(self.numbers, parts)}
        leaves[self.table.mask] = mask
        leaves |= {path: obs[path].long() for path in self.table.paths if path not in leaves}
        if lacking := self.table.rows - mask.shape[1]:
            for path, leaf in leaves.items():
                leaves[path] = torch.cat([leaf, leaf.new_zeros(len(leaf), lacking, *leaf.shape[2:])], 1)
        return leaves

    def _normalized(self, obs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        if self.normalized_key in obs:
            return obs[self.normalized_key]
        shape = obs[self.table.mask].shape
        raw = torch.cat([obs[path].reshape(*shape, size).double() for path, size in self.numbers.items()], -1)
        return self.normalizer(raw).to(dtype)
