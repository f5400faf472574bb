"""A generation held as a centre and a seed. Members are regenerated when needed, so none is ever stored."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tropism.kernels.noise import gaussian_rows

_BLOCK = 1 << 17  # numbers drawn at once, few enough to stay in the processor's cache


class Factors(NamedTuple):
    """The low-rank perturbations `left^T @ right` of one matrix, in K directions."""

    left: np.ndarray  # [K, rank, rows], already divided by sqrt(rank)
    right: np.ndarray  # [K, rank, columns]


@dataclass(frozen=True)
class Noise:
    """Unit-variance directions for a vector that is made of arrays of the given shapes.

    With a `rank`, each matrix wider and taller than that gets A B^T / sqrt(rank) for Gaussian A and B (EGGROLL,
    Sarkar et al. 2025). Sums avoid BLAS, whose rounding depends on the number of threads.
    """

    shapes: Sequence[tuple[int, ...]]
    rank: int = 0

    def parts(self, key: int, directions: np.ndarray) -> list[np.ndarray | Factors]:
        """For each shape, its factors or its flat noise [K, size]."""
        widths = [self.rank * sum(shape) if self._factored(shape) else math.prod(shape) for shape in self.shapes]
        blocks = np.split(gaussian_rows(key, directions, sum(widths)), np.cumsum(widths[:-1], dtype=int), axis=1)
        parts: list[np.ndarray | Factors] = []
        for shape, block in zip(self.shapes, blocks):
            if self._factored(shape):
                left, right = np.split(block.reshape(len(block), self.rank, sum(shape)), shape[:1], axis=2)
                parts.append(Factors(left / math.sqrt(self.rank), right))
            else:
                parts.append(block)
        return parts

    def rows(self, key: int, directions: np.ndarray) -> np.ndarray:
        """The directions in full, float32 [K, n]."""
        if not self.rank:
            return gaussian_rows(key, directions, self.size)
        return np.concatenate([_expand(part) for part in self.parts(key, directions)], axis=1)

    def combine(self, key: int, weights: np.ndarray, squared: bool) -> np.ndarray:
        total, used, block = np.zeros(self.size), np.flatnonzero(weights), self.block
        for start in range(0, len(used), block):
            directions = used[start : start + block]
            rows = self.rows(key, directions)
            total += np.einsum("k,kn->n", weights[directions].astype(np.float32), rows * rows if squared else rows)
        return total

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def block(self) -> int:
        return 2 * max(1, _BLOCK // self.size)

    def _factored(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and 0 < self.rank < min(shape)


def _expand(part: np.ndarray | Factors) -> np.ndarray:
    """One of `Noise.parts` as flat noise, [K, size]."""
    if isinstance(part, Factors):
        matrices = np.einsum("kri,krj->kij", *part)
        return matrices.reshape(len(matrices), math.prod(matrices.shape[1:]))
    return part


@dataclass(frozen=True)
class Population:
    """The members `centre + scale * noise`, indexed like an array [size, n].

    If mirrored, members 2i and 2i + 1 lie at plus and minus direction i. Otherwise member i lies at direction i.
    """

    centre: np.ndarray
    scale: float | np.ndarray
    noise: Noise
    key: int
    size: int
    mirrored: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> np.ndarray:
        members = np.arange(self.size)[index]
        directions, signs = self.locate(np.atleast_1d(members))
        distinct, rows = np.unique(directions, return_inverse=True)
        steps = self.noise.rows(self.key, distinct).astype(self.centre.dtype, copy=False)
        steps *= self.scale
        out = np.take(steps, rows, axis=0)
        out *= signs[:, None]
        out += self.centre
        return out if members.ndim else out[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        for start in range(0, self.size, self.block):
            yield from self[start : start + self.block]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @property
    def block(self) -> int:
        """An even number of members that is cheap to hold at once."""
        return self.noise.block

    def locate(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The direction that each member lies in, and its sign."""
        if self.mirrored:
            return members // 2, (1 - 2 * (members % 2)).astype(np.float32)
        return members, np.ones(len(members), np.float32)

    def parts(self, index: slice) -> list[np.ndarray | Factors]:
        """These members' distances from the centre, as `Noise.parts`. Only for a scale that is one number."""
        directions, signs = self.locate(np.arange(self.size)[index])
        step = signs[:, None] * self.scale
        return [
            part._replace(left=part.left * step[..., None]) if isinstance(part, Factors) else part * step
            for part in self.noise.parts(self.key, directions)
        ]

    def combine(self, weights: np.ndarray, squared: bool = False) -> np.ndarray:
        """The weighted sum [n] of the directions, or of their squares. Those of weight zero cost nothing."""
        return self.noise.combine(self.key, weights, squared)
