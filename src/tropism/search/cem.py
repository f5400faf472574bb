"""The cross-entropy method, with the decaying extra noise of Szita and Lorincz (2006)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tropism.search.checks import as_fitness, as_population, as_start, count_elites, positive, whole
from tropism.search.population import Noise, Population
from tropism.search.shaping import elite_weights
from tropism.seeding import derive


class CEM:
    """A diagonal Gaussian, refitted to the best `elite_fraction` of each generation.

    Its deviation starts at `sigma`. So that it does not collapse early, each refit adds noise of deviation
    `extra_noise * sigma * remaining ** 2`.
    """

    def __init__(
        self,
        x0: ArrayLike,
        *,
        population: int = 64,
        sigma: float = 1.0,
        elite_fraction: float = 0.2,
        extra_noise: float = 0.25,
        seed: int = 0,
    ) -> None:
        self.mean = as_start(x0)
        self.population = as_population(population, 2)
        self.generation = 0
        self.std = np.full_like(self.mean, positive("sigma", sigma))
        self._elites = count_elites(elite_fraction, self.population, "members")
        self._extra = positive("extra_noise", extra_noise, or_zero=True) * sigma
        self.noise = Noise([self.mean.shape])
        self._seed = whole("seed", seed, 0)

    def ask(self) -> Population:
        key = derive(self._seed, "noise", self.generation)
        return Population(self.mean, self.std, self.noise, key, self.population, mirrored=False)

    def tell(self, fitness: ArrayLike, remaining: float = 1.0) -> None:
        scores = as_fitness(fitness, self.population, self.generation)
        if np.ptp(scores):
            members, weights = self.ask(), elite_weights(scores, self._elites)
            shift = members.combine(weights)  # in units of the old deviation, as is the variance
            variance = np.maximum(members.combine(weights, squared=True) - shift**2, 0)
            self.mean = (self.mean + self.std * shift).astype(self.mean.dtype)
            self.std = np.hypot(self.std * np.sqrt(variance), self._extra * remaining**2).astype(self.mean.dtype)
        self.generation += 1

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "generation": self.generation}

    def restore(self, state: dict[str, Any]) -> None:
        self.mean, self.std, self.generation = state["mean"].copy(), state["std"].copy(), state["generation"]
