"""Augmented random search, V2-t: a linear policy on normalised observations. The update is in `search/ars.py`."""

from typing import Literal

from tropism import search
from tropism.learners.evolution import Evolution, EvolutionSettings, PopulationSize
from tropism.learners.evolution.genome import Genome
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


class ARS(Evolution):
    Settings = ARSSettings

    def make_searcher(self, settings: ARSSettings, genome: Genome) -> search.ARS:
        return search.ARS(
            genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            lr=settings.lr,
            elite_fraction=settings.elite_fraction,
            noise_rank=settings.noise_rank,
            shapes=genome.shapes,
            seed=settings.seed,
        )
