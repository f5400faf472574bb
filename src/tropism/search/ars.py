"""Augmented random search (Mania et al. 2018)."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from tropism.search.checks import as_fitness, as_noise, as_start, count_elites, paired, positive, whole
from tropism.search.population import Population
from tropism.search.shaping import elite_weights, z_scores
from tropism.seeding import derive


class ARS:
    """Steps along the best directions, by their fitness differences over the deviation of the fitness used.

    A direction is as good as the better of its two members, and `elite_fraction` of the directions are kept. `lr` is
    `sigma` unless given. `noise_rank` and `shapes` are as in `ES`.
    """

    def __init__(
        self,
        x0: ArrayLike,
        *,
        population: int = 16,
        sigma: float = 0.2,
        lr: float | None = None,
        elite_fraction: float = 0.5,
        noise_rank: int | None = None,
        shapes: Sequence[tuple[int, ...]] | None = None,
        seed: int = 0,
    ) -> None:
        self.mean = as_start(x0)
        self.population = paired(population)
        self.generation = 0
        self._sigma = positive("sigma", sigma)
        self._lr = self._sigma if lr is None else positive("lr", lr)
        self._elites = count_elites(elite_fraction, self.population // 2, "directions")
        self.noise = as_noise(len(self.mean), shapes, noise_rank)
        self._seed = whole("seed", seed, 0)

    def ask(self) -> Population:
        key = derive(self._seed, "noise", self.generation)
        return Population(self.mean, self._sigma, self.noise, key, self.population, mirrored=True)

    def tell(self, fitness: ArrayLike, remaining: float = 1.0) -> None:
        pairs = as_fitness(fitness, self.population, self.generation).reshape(-1, 2)
        weights = elite_weights(pairs.max(axis=1), self._elites)
        plus, minus = z_scores(pairs[weights > 0]).T
        weights[weights > 0] *= plus - minus
        self.mean = (self.mean + self._lr * remaining * self.ask().combine(weights)).astype(self.mean.dtype)
        self.generation += 1

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean, "generation": self.generation}

    def restore(self, state: dict[str, Any]) -> None:
        self.mean, self.generation = state["mean"].copy(), state["generation"]
