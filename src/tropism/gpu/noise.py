"""Evolution's noise, made and summed on a GPU. Its numbers are those of `kernels/noise.py`."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tropism.devices import upload
from tropism.kernels.noise import GOLDEN, MIXING, quantiles
from tropism.search.population import Noise, Population

_AT_ONCE = 1 << 26  # numbers


@dataclass(frozen=True)
class GpuNoise(Noise):
    """Of full rank."""

    device: torch.device | None = None

    def members(self, population: Population, out: Tensor) -> None:
        """Fill `out` with `population[:]`."""
        directions, signs = population.locate(np.arange(len(population)))
        centre, scale = (self._sent(np.asarray(x, np.float32).ravel()) for x in (population.centre, population.scale))
        for some in self._pieces(len(population)):
            distinct, rows = np.unique(directions[some], return_inverse=True)
            steps = self._rows(population.key, distinct).mul_(scale)[self._sent(rows)]
            torch.addcmul(centre, steps, self._sent(signs[some, None]), out=out[some])

    def combine(self, key: int, weights: np.ndarray, squared: bool) -> np.ndarray:
        total, used = np.zeros(self.size), np.flatnonzero(weights)
        for some in self._pieces(len(used)):
            rows = self._rows(key, used[some])
            factors = self._sent(weights[used[some], None].astype(np.float32))
            total += (rows.square_() if squared else rows).mul_(factors).sum(0).numpy(force=True)
        return total

    def _pieces(self, count: int) -> list[slice]:
        step = max(_AT_ONCE // self.size, 1)
        return [slice(start, start + step) for start in range(0, count, step)]

    def _rows(self, key: int, directions: np.ndarray) -> Tensor:
        streams = _splitmix(key, self._sent(directions[:, None]))
        words = _splitmix(streams, torch.arange(-(-self.size // 4), device=self.device))
        return _quantiles(self.device)[words.view(torch.int16)[:, : self.size].int()]  # a negative index wraps round

    def _sent(self, x: np.ndarray) -> Tensor:
        assert self.device
        return upload(x, self.device)


@cache
def _quantiles(device: torch.device) -> Tensor:
    return upload(quantiles(), device)


def _splitmix(key: int | Tensor, counter: Tensor) -> Tensor:
    """In signed integers, whose shifts must be masked."""
    z = key + (counter + 1) * int(GOLDEN.view(np.int64))
    for shift, factor in MIXING:
        z = (z ^ (z >> z.new_full((), int(shift)) & z.new_full((), (1 << 64 - int(shift)) - 1))) * int(
            factor.view(np.int64)
        )
    return z
