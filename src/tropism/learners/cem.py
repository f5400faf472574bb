"""The cross-entropy method on a policy's weights. The update is in `search/cem.py`."""

from typing import Any

from tropism import search
from tropism.learners.evolution import EvolutionSettings, Trials
from tropism.learners.protocol import Context, Iteration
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


class CEM:
    Settings = CEMSettings

    def __init__(self, settings: CEMSettings, context: Context) -> None:
        self.trials = Trials(settings, context)
        self.policy, self.fused = self.trials.policy, self.trials.fused
        self.searcher = search.CEM(
            self.trials.genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            elite_fraction=settings.elite_fraction,
            extra_noise=settings.extra_noise,
            seed=settings.seed,
        )

    def step(self, remaining: float) -> Iteration:
        iteration = self.trials.advance(self.searcher, remaining)
        iteration.metrics["sigma"] = float(self.searcher.std.mean())
        return iteration

    def state(self) -> dict[str, Any]:
        return self.searcher.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.searcher.restore(state)
        self.trials.resumed()

    def close(self) -> None:
        self.trials.close()
