"""Evolution strategies on a policy's weights. The update is in `search/es.py`."""

from typing import Literal

from tropism import search
from tropism.learners.evolution import Evolution, EvolutionSettings, PopulationSize
from tropism.learners.evolution.genome import Genome
from tropism.settings.fields import Count, NonNegative, Positive, Sizes
from tropism.settings.policy import Activation


class ESSettings(EvolutionSettings):
    steps: Count = 2_000_000
    hidden: Sizes = (32, 32)
    activation: Activation = "relu"
    population: PopulationSize = 32
    lr: Positive = 0.04
    """Adam's step size."""
    lr_schedule: Literal["linear", "constant"] = "linear"
    """`linear` takes `lr` to 0 at the horizon."""
    weight_decay: NonNegative = 0.05
    """Each step also shrinks the weights by `lr` times this."""
    shaping: Literal["ranks", "z_scores"] = "ranks"
    """How fitness becomes each member's weight in the update."""
    noise_rank: Count | None = None
    """The rank of the noise on each weight matrix. None: full."""


class ES(Evolution):
    Settings = ESSettings

    def make_searcher(self, settings: ESSettings, genome: Genome) -> search.ES:
        return search.ES(
            genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            shaping=settings.shaping,
            noise_rank=settings.noise_rank,
            shapes=genome.shapes,
            seed=settings.seed,
        )
