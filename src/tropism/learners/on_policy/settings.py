"""The settings that PPO and A2C share."""

from typing import Literal

from tropism.learners.gradient_settings import GradientSettings
from tropism.settings.fields import Fraction, NonNegative


class OnPolicySettings(GradientSettings):
    gae_lambda: Fraction = 0.95
    """Trades the bias of the advantages (0) against their variance (1)."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus."""
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    value_loss: Literal["squared", "huber"] = "squared"
    """The form of the value loss."""
    normalize_advantages: bool = True
    """Standardise each rollout's advantages."""
