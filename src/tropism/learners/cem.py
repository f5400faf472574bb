"""The cross-entropy method on a policy's weights. The update is in `search/cem.py`."""

from tropism import search
from tropism.learners.evolution import Evolution, EvolutionSettings
from tropism.learners.evolution.genome import Genome
from tropism.learners.protocol import Iteration
from tropism.settings.fields import Count, Fraction, NonNegative, Positive, Sizes


class CEMSettings(EvolutionSettings):
    steps: Count = 2_000_000
    hidden: Sizes = ()
    sigma: Positive = 0.5
    """The standard deviation of the noise on each weight, until the first refit."""
    elite_fraction: Fraction = 0.2
    """The share of the members that the distribution is refitted to."""
    extra_noise: NonNegative = 0.25
    """Noise added at each refit, as a share of `sigma`. It decays to 0 at the horizon."""


class CEM(Evolution):
    Settings = CEMSettings

    def make_searcher(self, settings: CEMSettings, genome: Genome) -> search.CEM:
        return search.CEM(
            genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            elite_fraction=settings.elite_fraction,
            extra_noise=settings.extra_noise,
            seed=settings.seed,
        )

    def step(self, remaining: float) -> Iteration:
        iteration = super().step(remaining)
        iteration.metrics["sigma"] = float(self.searcher.std.mean())
        return iteration
