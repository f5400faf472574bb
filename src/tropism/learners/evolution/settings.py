"""The settings that `es`, `ars` and `cem` have in common."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tropism.maths.schedules import scheduled
from tropism.settings import Settings
from tropism.settings.fields import Count, Positive

PopulationSize = Annotated[Count, Field(ge=2)]


class EvolutionSettings(Settings):
    population: PopulationSize = 64
    """Members in each generation."""
    sigma: Positive = 0.1
    """The standard deviation of the noise on each weight."""
    episodes_per_member: Count = 1
    """Episodes that each member's fitness is the mean of."""
    greedy: bool = True
    """Members take their most likely action. False: they sample."""
    num_envs: Count = 16
    """Members that play side by side. Unless given, a quarter of the population, from 8 to 64."""

    @model_validator(mode="after")
    def _size_the_batch(self) -> Self:
        if "num_envs" not in self.model_fields_set:
            object.__setattr__(self, "num_envs", min(max(self.population // 4, 8), 64, self.population))
        return self

    def schedule(self, remaining: float) -> float:
        """What the searcher is told is left of its step size, or of its extra noise."""
        return scheduled(getattr(self, "lr_schedule", "linear"), remaining)
