"""Settings of the policy's architecture. They are saved with its weights."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from tropism.settings.fields import Count, Group, Natural, Positive, Reals, Sizes, as_words

Output = Literal["logits", "probs", "mean", "log_std", "std", "distribution", "value", "state", "_"]
Activation = Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]


class PolicySettings(Group):
    hidden: Sizes = (64, 64)
    """Layer sizes; none gives a linear policy. A recurrent core sits after the first."""
    activation: Activation = "tanh"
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
    outputs: Annotated[tuple[Output, ...], BeforeValidator(as_words)] = ()
    """What each part of the tuple that your `network` returns is. None given: by their names, types and shapes."""
    initial_std: Positive = 1.0
    """The starting deviation of continuous actions, where 1 is half their range. SAC learns its own."""
    action_range: Reals = ()
    """Where to explore, as a low and a high for each continuous dimension, or one pair for all. None given: the bounds,
    or where one is lacking, a range that a short trial finds."""
    joint_actions: bool = False
    """Score each combination of several discrete choices, and not each choice alone. DQN does, for up to 256."""
    normalize_obs: bool = True
    """Standardise observations by running statistics, for the built-in layers. Images of bytes are only scaled."""
    normalize_module_obs: bool = False
    """Standardise them for your own modules too. Giving `normalize_obs=True` turns this on."""
    balance_obs: bool = False
    """Make features quieter the more others repeat them, so that a few independent ones are not drowned."""
    normalize_images: bool = False
    """For the built-in encoder, take each pixel's running mean from images, and scale what is left."""
    fixed_obs_clip: Positive | None = None
    """Set by `tropism import`: the observation statistics never move, and what they standardise is clipped here."""
    observer_version: Annotated[Count, Field(le=3)] = 3
    """The format whose rules the policy reads its inputs and scales its actions by. A stored policy keeps its own."""
    max_items: Natural | None = None
    """Room for the items of a Sequence or the nodes of a Graph, and for four times as many edges. None: at least four
    times the most that some random play meets. 0: such parts of an observation are left out."""
    cnn: Literal["nature", "small"] = "nature"
    """The image encoder: 32-64-64 and a dense layer, or four 3x3 layers of 32."""
    cnn_features: Count = 512
    """Units in that dense layer."""
    image_layout: Literal["auto", "chw", "hwc", "flat"] = "auto"
    """Where an image's channels are. `flat` treats it as a vector."""
    bfloat16: bool = False
    """Run the image encoder in bfloat16, which is faster on processors that support it."""

    @field_validator("core", mode="before")
    @classmethod
    def _none_is_a_core(cls, value: object) -> object:
        return "none" if value is None else value
