"""Evolution strategies on a policy's weights. The update is in `search/es.py`."""

from typing import Any, Literal

from tropism import search
from tropism.learners.evolution import EvolutionSettings, PopulationSize, Trials
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.settings.fields import Count, NonNegative, Positive, Sizes


class ESSettings(EvolutionSettings):
    steps: Count = 2_000_000
    hidden: Sizes = (32, 32)
    activation: Literal["tanh", "relu", "leaky_relu"] = "relu"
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


class ES:
    Settings = ESSettings

    def __init__(self, settings: ESSettings, context: Context) -> None:
        self.settings, self.trials = settings, Trials(settings, context)
        self.policy, self.fused = self.trials.policy, self.trials.fused
        self.searcher = search.ES(
            self.trials.genome.read(),
            population=settings.population,
            sigma=settings.sigma,
            lr=settings.lr,
            weight_decay=settings.weight_decay,
            shaping=settings.shaping,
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
