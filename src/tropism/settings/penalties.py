"""Settings of the penalties on a recurrent actor, for the learners that take extra losses."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from tropism.settings.fields import Group, Indices, NonNegative, Positive, as_words

PENALTIES = "activity_penalty", "weight_penalty", "dynamics_penalty", "fit_penalty"


class PenaltySettings(Group):
    activity_penalty: NonNegative = 0.0
    """The weight of a recurrent actor's squared hidden and input-layer activity."""
    activity_of: Annotated[tuple[str, ...], BeforeValidator(as_words)] = ()
    """Submodules of your own, by name, whose outputs `activity_penalty` is on instead."""
    weight_penalty: NonNegative = 0.0
    """The weight of its squared input and readout weights."""
    dynamics_penalty: NonNegative = 0.0
    """The weight of the squared Frobenius norm of its recurrent Jacobian."""
    fit_penalty: NonNegative = 0.0
    """The weight of the squared distance of `fit_units` from `fit_rates`."""
    fit_rates: str | None = None
    """A file of firing rates for the conditions of a Reach or Track task."""
    fit_sample_rate: Positive | None = None
    """Their sampling rate in Hz. None: as the file says, or a sample for each step."""
    fit_reading: dict[str, Any] | None = None
    """How that file is laid out, such as {transpose: true}. The manual's page on files lists the keys."""
    fit_units: Indices | None = None
    """The unit that each neuron is fitted to. None: the first units."""
