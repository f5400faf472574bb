"""The settings that say how a lab's files are laid out. Kinematics and rates share most of them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ValidationError

from tropism.errors import UsageError, suggest
from tropism.muscles.recordings.conditions import spelt
from tropism.muscles.recordings.labels import role_of
from tropism.settings.fields import Group, Positive, Real
from tropism.settings.lists import Positives, listed

Column = int | str
SamplingRate = float | Sequence[float] | Mapping[Any, float] | None
DIMENSIONS = ("trial", "condition", "time", "channel")
_CHANNELS = {"neuron", "unit", "muscle", "axi", "axe"}  # without a final s


def _names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {spelt(old): spelt(new) for old, new in value.items()}
    return [spelt(item) for item in listed(value)] if isinstance(listed(value), Iterable) else value


def _rising(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError("it should be a start and a later end, in seconds")
    return span


def _column(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise ValueError("a column is a name, or a number from 0")
    if str(value).startswith("-"):
        raise ValueError("a column is a name, or a number from 0. To flip an axis, give it a negative `scale`")
    return value if isinstance(value, str) else int(value)


def _column_list(value: Any) -> Any:
    return tuple(map(_column, listed(value))) if isinstance(listed(value), Iterable) else value


def _columns(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return _column_list(value)
    roles = [role for label in value if (role := role_of(str(label)))]
    if len(set(roles)) < len(roles):
        raise ValueError("the time, the rate, the condition and the trial are one column each")
    return {str(label): _column(column) for label, column in value.items()}


def _dimensions(value: Any) -> Any:
    if isinstance(value, bool) or str(value).lower() in ("true", "false", "0", "1"):
        return value
    words = [str(word).lower().removesuffix("s") for word in listed(value)] if isinstance(value, Iterable) else []
    names = tuple("channel" if word in _CHANNELS else word for word in words)
    if "time" not in names or len(set(names)) < len(names) or not set(names) <= set(DIMENSIONS):
        raise ValueError(f"it should be true, false, or an array's dimensions in order, out of {', '.join(DIMENSIONS)}")
    return names


def is_place(column: Column) -> bool:
    return str(column).isdecimal()


Span = Annotated[tuple[Real, Real], BeforeValidator(listed), AfterValidator(_rising)]


class Reading(Group):
    rate: Positives | dict[Any, Positive] | None = None
    """The sampling rate in Hz, or one for each condition. None: as the file says."""
    columns: Annotated[tuple[Column, ...] | dict[str, Column], BeforeValidator(_columns)] | None = None
    """The data's columns in order, by name or from 0. Or what each is: {time_ms: 0, condition: speed, x: PosZ}."""
    ignore: Annotated[tuple[Column, ...], BeforeValidator(_column_list)] = ()
    """Columns or variables that are left out."""
    transpose: Annotated[bool | tuple[str, ...], BeforeValidator(_dimensions)] | None = None
    """Time runs along each row. Or an array's dimensions in order, such as "channel,time,condition"."""
    conditions: Annotated[tuple[str, ...] | dict[str, str], BeforeValidator(_names)] | None = None
    """Names for the file's conditions: a list in its order, or a dict from its names to new ones."""
    repeats: Literal["average", "separate"] | None = None
    """What to do with conditions of one name: average them, or keep them apart as FILE_NAME. None: refuse them."""
    crop: Span | None = None
    """The start and end of what is kept of each condition, in seconds on the file's own clock."""
    align: str | None = None
    """The column of an NWB file's trials whose times are 0 on that clock. None: each trial's start."""
    periodic: bool = False
    """Each condition holds one cycle, which is repeated."""

    @property
    def allows_sessions(self) -> bool:
        """Whether a condition may come once in each of several sessions."""
        return self.repeats is not None

    @property
    def labelled_columns(self) -> list[tuple[str | None, Column]]:
        """Each column that `columns` names, after the label that it is given, if any."""
        return [*self.columns.items()] if isinstance(self.columns, dict) else [(None, c) for c in self.columns or ()]


class Layout(NamedTuple):
    """What the reader of a format is told."""

    reading: Reading
    timed: bool = True  # take times from the file. If not, its clock is kept in any unit, to show what it skips
    one_axis: bool = False  # the file holds one axis of kinematics, so a table has a column for each condition
    markers: tuple[str, ...] = ()  # the task's, if these are kinematics
    likelihood: float = 0.0  # under which a tracker's sample is missing

    def changed(self, **settings: Any) -> "Layout":
        return self._replace(reading=self.reading.model_copy(update=settings))

    def without(self, role: str) -> "Layout":
        """The same, once a reader has dealt with the column that `columns` gives this role."""
        if not isinstance(self.reading.columns, dict):
            return self
        return self.changed(columns={k: column for k, column in self.reading.columns.items() if role_of(k) != role})

    def by_place(self) -> "Layout":
        """The same, with only the columns that go by their numbers."""
        columns, ignore = self.reading.columns or (), tuple(filter(is_place, self.reading.ignore))
        if isinstance(columns, dict):
            return self.changed(columns={k: c for k, c in columns.items() if is_place(c)}, ignore=ignore)
        return self.changed(columns=tuple(filter(is_place, columns)), ignore=ignore)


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
