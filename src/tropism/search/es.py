"""Evolution strategies (Salimans et al. 2017)."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tropism.errors import UsageError
from tropism.search.checks import as_fitness, as_noise, as_start, paired, positive, whole
from tropism.search.population import Population
from tropism.search.shaping import centred_ranks, z_scores
from tropism.seeding import derive

_SHAPINGS = {"ranks": centred_ranks, "z_scores": z_scores}
_BETA1, _BETA2 = 0.9, 0.99


class ES:
    """Adam on the gradient of Gaussian-smoothed fitness, estimated from mirrored pairs.

    `lr` is `sigma` unless given. Weight decay is decoupled, as in AdamW. With `noise_rank`, and the `shapes` of the
    arrays that make up the vector, the noise on each matrix has that rank.
    """

    def __init__(
        self,
        x0: ArrayLike,
        *,
        population: int = 32,
        sigma: float = 0.2,
        lr: float | None = None,
        weight_decay: float = 0.0,
        shaping: Literal["ranks", "z_scores"] = "ranks",
        noise_rank: int | None = None,
        shapes: Sequence[tuple[int, ...]] | None = None,
        seed: int = 0,
    ) -> None:
        if shaping not in _SHAPINGS:
            raise UsageError(f"shaping should be one of {', '.join(_SHAPINGS)}, not {shaping!r}.")
        self.mean = as_start(x0)
        self.population = paired(population)
        self.generation = 0
        self._sigma = positive("sigma", sigma)
        self._lr = self._sigma if lr is None else positive("lr", lr)
        self._weight_decay = positive("weight_decay", weight_decay, or_zero=True)
        self._shape = _SHAPINGS[shaping]
        self.noise = as_noise(len(self.mean), shapes, noise_rank)
        self._seed = whole("seed", seed, 0)
        self._moments = np.zeros((2, len(self.mean)))
        self._updates = 0

    def ask(self) -> Population:
        key = derive(self._seed, "noise", self.generation)
        return Population(self.mean, self._sigma, self.noise, key, self.population, mirrored=True)

    def tell(self, fitness: ArrayLike, remaining: float = 1.0) -> None:
        utility = self._shape(as_fitness(fitness, self.population, self.generation))
        if utility.any():  # on flat fitness, neither momentum nor decay moves the mean
            gradient = estimate_gradient(self.ask(), utility)
            step = self._adam(gradient * self._sigma) - self._weight_decay * self.mean
            self.mean = (self.mean + self._lr * remaining * step).astype(self.mean.dtype)
        self.generation += 1

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean, "generation": self.generation, "moments": self._moments, "updates": self._updates}

    def restore(self, state: dict[str, Any]) -> None:
        self.mean, self.generation = state["mean"].copy(), state["generation"]
        self._moments, self._updates = state["moments"].copy(), state["updates"]

    def _adam(self, gradient: np.ndarray) -> np.ndarray:
        first, second = self._moments
        first += (1 - _BETA1) * (gradient - first)
        second += (1 - _BETA2) * (gradient**2 - second)
        self._updates += 1
        return first / (1 - _BETA1**self._updates) / (np.sqrt(second / (1 - _BETA2**self._updates)) + 1e-8)


def estimate_gradient(population: Population, utility: np.ndarray) -> np.ndarray:
    """sum_i (u(x + sigma e_i) - u(x - sigma e_i)) e_i / (N sigma), over the pairs of a population of N."""
    return population.combine(utility[0::2] - utility[1::2]) / (len(population) * population.scale)
