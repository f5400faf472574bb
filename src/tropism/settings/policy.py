"""Settings of the policy's architecture. They are saved with its weights."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tropism.settings.fields import Count, Group, Positive, Sizes

FORMAT_1_MEANT = {"observer_version": 1}
"""What a stored run or policy means where it lacks a setting, because it is older."""


class PolicySettings(Group):
    hidden: Sizes = (64, 64)
    """Layer sizes; none gives a linear policy. A recurrent core sits after the first."""
    activation: Literal["tanh", "relu", "leaky_relu"] = "tanh"
    """The nonlinearity of the hidden layers."""
    layer_norm: bool = False
    """Put a LayerNorm before each nonlinearity."""
    core: Literal["none", "rnn", "gru", "lstm"] = "none"
    """The policy's memory."""
    core_size: Count = 64
    """Units in the recurrent core."""
    core_skip: bool = True
    """Also pass the input layer around the core."""
    action_input: bool = True
    """Give a recurrent policy its previous action."""
    reward_input: bool = False
    """Give a recurrent policy its previous reward."""
    initial_std: Positive = 1.0
    """The starting deviation of continuous actions, where 1 is half their range. SAC learns its own."""
    normalize_obs: bool = True
    """Standardise vector observations by running statistics."""
    normalize_images: bool = False
    """For the built-in encoder, take each pixel's running mean from images, and scale what is left."""
    observer_version: Annotated[Count, Field(le=2)] = 2
    """1 reads observations as runs of format 1 do: a Dict in its own order, categories one-hot, variances plus 1e-8."""
    cnn: Literal["nature", "small"] = "nature"
    """The image encoder: 32-64-64 and 512 units, or four 3x3 layers of 32."""
    image_layout: Literal["auto", "chw", "hwc", "flat"] = "auto"
    """Where an image's channels are. `flat` treats it as a vector."""
    bfloat16: bool = False
    """Run the image encoder in bfloat16, which is faster on processors that support it."""

    @field_validator("core", mode="before")
    @classmethod
    def _none_is_a_core(cls, value: object) -> object:
        return "none" if value is None else value
