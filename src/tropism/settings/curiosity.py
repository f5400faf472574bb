"""Settings of the curiosity bonus."""

from collections.abc import Collection
from typing import Literal, Self

from pydantic import model_validator

from tropism.settings.fields import Count, Fraction, Group, NonNegative, Positive


class CuriositySettings(Group):
    curiosity: Literal["icm", "rnd", "e3b"] | None = None
    """The curiosity bonus, if any."""
    extrinsic_weight: NonNegative = 1.0
    """The weight of the environment's reward."""
    intrinsic_weight: NonNegative = 1.0
    """The weight of the scaled bonus."""
    intrinsic_gamma: Fraction = 0.99
    """The discount of the intrinsic return."""
    hide_death: bool = False
    """Let the intrinsic return run on into the next episode, so that an ending neither pays nor costs."""
    curiosity_lr: Positive = 1e-3
    """Adam's step size for the bonus's own networks."""
    curiosity_features: Count = 64
    """The size of the bonus's embedding of an observation."""
    curiosity_minibatch_size: Count = 256
    """Transitions in each of the bonus's gradient steps. It passes once over what a learner gives it."""

    @model_validator(mode="after")
    def _leave_a_reward(self) -> Self:
        if self.extrinsic_weight == 0 and not (self.curiosity and self.intrinsic_weight):
            remedy = "an intrinsic_weight above 0" if self.curiosity else "curiosity (icm, rnd or e3b)"
            raise ValueError(f"extrinsic_weight=0 leaves no reward to learn from: it needs {remedy}")
        return self


def idle_without_a_bonus(settings: CuriositySettings, given: Collection[str]) -> list[str]:
    """Those of the `given` settings that would change a bonus, if there is none."""
    of_a_bonus = CuriositySettings.model_fields.keys() - {"extrinsic_weight"}
    changed = settings.model_dump(include=of_a_bonus, exclude_defaults=True)
    return [] if settings.curiosity else [name for name in changed if name in given]
