"""Augmented random search, V2-t: a linear policy on normalised observations. The update is in `search/ars.py`."""

from typing import Any, Literal

from tropism import search
from tropism.learners.evolution import EvolutionSettings, PopulationSize, Trials
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.settings.fields import Count, Fraction, Positive, Sizes


class ARSSettings(EvolutionSettings):
    steps: Count = 2_000_000
    hidden: Sizes = ()
    population: PopulationSize = 16
    sigma: Positive = 0.05
    lr: Positive = 0.03
    """The step size."""
    lr_schedule: Literal["linear", "constant"] = "linear"
    """`linear` takes `lr` to 0 at the horizon."""
    elite_fraction: Fraction = 0.5
    """The share of the directions, each a mirrored pair of members, that the step is taken along."""
    noise_rank: Count | None = None
    """The rank of the noise on each weight matrix. None: full."""


class ARS:
    Settings = ARSSettings

    def __init__(self, settings: ARSSettings, context: Context) -> None:
        self.settings, self.trials = settings, Trials(settings, context)
        self.policy, self.fused = self.trials.policy, self.trials.fused
        self.searcher = search.ARS(
            self.trials.genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            lr=settings.lr,
            elite_fraction=settings.elite_fraction,
            noise_rank=settings.noise_rank,
            shapes=self.trials.genome.shapes,
            seed=settings.seed,
        )

    def step(self, remaining: float) -> Iteration:
        return self.trials.advance(self.searcher, scheduled(self.settings.lr_schedule, remaining))

    def state(self) -> dict[str, Any]:
        return self.searcher.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.searcher.restore(state)
        self.trials.resumed()

    def close(self) -> None:
        self.trials.close()
