"""The settings that say how a lab's files are laid out. Kinematics and rates share most of them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ValidationError

from tropism.errors import UsageError, suggest
from tropism.recordings.conditions import spelt
from tropism.settings.fields import Group, Positive, Real
from tropism.settings.lists import Positives, listed


def _names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {spelt(old): spelt(new) for old, new in value.items()}
    return [spelt(item) for item in listed(value)] if hasattr(listed(value), "__iter__") else value


def _rising(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError("it should be a start and a later end, in seconds")
    return span


Span = Annotated[tuple[Real, Real], BeforeValidator(listed), AfterValidator(_rising)]


class Reading(Group):
    rate: Positives | dict[Any, Positive] | None = None
    """The sampling rate in Hz, or one for each condition. None: as the file says."""
    conditions: Annotated[tuple[str, ...] | dict[str, str], BeforeValidator(_names)] | None = None
    """Names for the file's conditions: a list in its order, or a dict from its names to new ones."""
    repeats: Literal["average", "separate"] | None = None
    """What to do with conditions of one name: average them, or keep them apart as FILE_NAME. None: refuse them."""
    crop: Span | None = None
    """The start and end of what is kept of each condition, in seconds on the file's own clock."""
    periodic: bool = False
    """Each condition holds one cycle, which is repeated."""

    @property
    def allows_sessions(self) -> bool:
        """Whether a condition may come once in each of several sessions."""
        return self.repeats is not None


class RateReading(Reading):
    neurons: Literal["by_session", "by_name"] | None = None
    """Each session has neurons of its own, or columns of one name are one neuron. None: all have the same ones."""
    stretch: bool = False
    """Stretch each condition's rates to the length of its episode."""
    smooth: Positive | None = None
    """The standard deviation, in seconds, of a Gaussian to smooth with. None: 0.02 for spike times, else none."""

    @property
    def allows_sessions(self) -> bool:
        return self.repeats is not None or self.neurons is not None


def rate_reading(given: Mapping[str, Any] | None) -> RateReading:
    """A user's `reading` as settings, or an error that names the first wrong key."""
    known = RateReading.model_fields
    if not isinstance(given, Mapping | None):
        raise UsageError(f"The reading of rates is a dict with any of the keys {', '.join(known)}, not {given!r}.")
    try:
        return RateReading.model_validate(dict(given or {}))
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if key not in known:
            hint = " For one cycle of rates, set periodic=true." if key.startswith("cycl") else suggest(key, known)
            raise UsageError(f"Rates are read with no setting {key!r}.{hint} There are {', '.join(known)}.") from None
        raise UsageError(f"The rates' setting {key}={(given or {})[key]!r} is wrong: {problem['msg']}.") from None
