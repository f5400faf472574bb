"""CMA-ES (Hansen 2016), through pycma."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tropism import headroom
from tropism.errors import require
from tropism.search.checks import as_fitness, as_population, as_start, positive, whole
from tropism.seeding import stream


class CMA:
    """Adapts a full covariance matrix, so it suits up to a few hundred dimensions. Needs the `cma` extra.

    The population is 4 + 3 ln n unless given. It sets its own step size, and ignores `remaining`.
    """

    def __init__(self, x0: ArrayLike, *, population: int | None = None, sigma: float = 1.0, seed: int = 0) -> None:
        self.mean = as_start(x0)
        size = len(self.mean)
        default = 4 + int(3 * math.log(size))
        headroom.ensure(2 * size**2 * 8, f"With {size:,} numbers in x0, CMA's covariance", "Use es, ars or cem.")
        self.population = as_population(default if population is None else population, 3, numbers=2 * size)
        self.generation = 0
        random = stream(whole("seed", seed, 0), "noise")
        options = {
            "popsize": self.population,
            "randn": lambda *shape: random.standard_normal(shape),
            "seed": np.nan,  # leaves NumPy's global generator alone
            "verbose": -9,
        }
        self._strategy = require("cma", "cma").CMAEvolutionStrategy(self.mean, positive("sigma", sigma), options)
        self._members = self._strategy.ask()

    def ask(self) -> np.ndarray:
        return np.array(self._members, self.mean.dtype)

    def tell(self, fitness: ArrayLike, remaining: float = 1.0) -> None:
        scores = as_fitness(fitness, self.population, self.generation)
        if np.ptp(scores):
            self._strategy.tell(self._members, (-scores).tolist())
            self.mean = self._strategy.mean.astype(self.mean.dtype)
        self._members = self._strategy.ask()
        self.generation += 1
