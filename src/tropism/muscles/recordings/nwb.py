"""Neurodata Without Borders: a time series or the units' spikes, cut into trials and averaged by condition."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tropism.errors import UsageError, require, suggest
from tropism.muscles.recordings.columns import find_label, select_columns
from tropism.muscles.recordings.conditions import joined, name_order, spelt
from tropism.muscles.recordings.labels import role_of
from tropism.muscles.recordings.preparing import mean_of_known, warn_if_uneven
from tropism.muscles.recordings.reading import Layout, RateReading, Reading
from tropism.muscles.recordings.series import Series

_BIN = 0.005  # seconds in which spikes are counted, before they are smoothed
_SLACK = 2  # samples by which a series may fall short of a trial
_LONGEST = 3600  # seconds: a longer trial is a time in another unit


def read_nwb(path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """A series for each condition of the trials table. Trials are stretched to their mean length."""
    pynwb, reading, where = require("pynwb", "recordings"), layout.reading, str(path)
    if not layout.timed:
        raise UsageError(f"{path} is an NWB file, which has its own clock. Leave the sampling rate out.")
    with ExitStack() as stack:
        try:
            file = stack.enter_context(pynwb.NWBHDF5IO(where, "r")).read()
        except Exception as error:  # h5py, hdmf and pynwb each raise their own kinds
            raise UsageError(f"{path} is cut short, damaged or not an NWB file: {error}") from error
        source = _chosen(pynwb, file, variable, isinstance(reading, RateReading), where)
        signal = _Spikes(source) if source is file.units else _Samples(source, where)
        if file.trials is not None and len(file.trials):
            spans = _trials(file, reading, path)
        elif reading.align or any(role_of(label) == "condition" for label, _ in reading.labelled_columns):
            raise UsageError(f"{path} has no trials table, which `align` and columns={{condition: NAME}} refer to.")
        else:
            spans = {path.stem: np.array([reading.crop or signal.span()])}
        found = []
        for name, trials in spans.items():
            durations = trials[:, 1] - trials[:, 0]
            if durations.max() > _LONGEST:
                raise UsageError(f"Condition {name} of {path} lasts {durations.max():g} s. Set `crop`, in seconds.")
            if not reading.periodic:
                warn_if_uneven(name, durations.tolist())
            shares = np.linspace(0, 1, max(round(durations.mean() / signal.interval), 1) + 1)
            values = signal.mean(trials[:, :1] + shares * durations[:, None], name)
            start = reading.crop[0] if reading.crop else 0.0
            found.append(Series(name, values, shares * durations.mean(), start=start, **signal.about))
    return [one for series in found for one in select_columns(series, layout.without("condition"), where)]


def _chosen(pynwb: Any, file: Any, variable: str | None, for_rates: bool, where: str) -> Any:
    """The series that `variable` names, else the units for rates, or the only series of the right kind."""
    known = {_address(item): item for item in file.objects.values() if isinstance(item, pynwb.TimeSeries)}
    if file.units is not None and "spike_times" in file.units.colnames:
        known["units"] = file.units
    spatial = [name for name, item in known.items() if isinstance(item, pynwb.behavior.SpatialSeries)]
    if variable is not None:
        wanted = "/" + variable.removeprefix("processing/").removeprefix("acquisition/")
        candidates = [name for name in known if f"/{name}".endswith(wanted)]
    elif for_rates:
        candidates = ["units"] if "units" in known else [name for name in known if name not in spatial]
    else:
        candidates = spatial or [name for name in known if name != "units"]
    if len(candidates) != 1:
        problem = "several series that could be the data" if candidates else f"no {variable or 'such data'}"
        near = suggest(variable, (name.split("/")[-1] for name in known)) if variable and not candidates else ""
        raise UsageError(
            f"{where} has {problem}.{near} Choose with FILE:NAME from {joined(sorted(candidates or known))}."
        )
    return known[candidates[0]]


def _address(item: Any) -> str:
    """Such as "behavior/Position/hand"."""
    return item.name if item.parent.parent is None else f"{_address(item.parent)}/{item.name}"


def _trials(file: Any, reading: Reading, path: Path) -> dict[str, np.ndarray]:
    """Each condition's trials as starts and ends [K, 2], without those that lack their event or are marked invalid."""
    table = file.trials
    given = [str(column) for label, column in reading.labelled_columns if role_of(label) == "condition"]
    named = given or [name for name in table.colnames if role_of(name) == "condition"]
    others = [name for name in table.colnames if not name.endswith("_time") and name != "timeseries"]
    if not named and others:
        raise UsageError(
            f"Say which column of the trials in {path} is the condition, with columns={{condition: NAME}}. They have "
            f"{joined(others)}."
        )
    labels = _column(table, named[0], "columns", path) if named else [path.stem] * len(table)
    names = np.array([spelt(label) for label in labels])
    events = _column(table, reading.align or "start_time", "align", path)
    try:
        events = np.array(events, np.float64).reshape(len(table))
    except (TypeError, ValueError) as error:
        raise UsageError(f"align={reading.align} must name a column with one time for each trial of {path}.") from error
    spans = events[:, None] + reading.crop if reading.crop else np.stack([events, table["stop_time"][:]], axis=1)
    kept = (spans[:, 1] > spans[:, 0]) & ~np.isin(names, ["", "nan"])
    if (invalid := file.invalid_times) is not None:
        kept &= ~((spans[:, :1] < invalid["stop_time"][:]) & (spans[:, 1:] > invalid["start_time"][:])).any(axis=1)
    if not kept.any():
        raise UsageError(f"{path} has no trial with a condition, a start and a later end. Check `align` and `crop`.")
    if not kept.all():
        warnings.warn(
            f"{(~kept).sum()} of the {len(kept)} trials of {path} were left out: they lack a condition or a time, or "
            "are marked invalid.",
            stacklevel=1,
        )
    return {name: spans[kept & (names == name)] for name in sorted(set(names[kept].tolist()), key=name_order)}


def _column(table: Any, name: str, setting: str, path: Path) -> Any:
    if (place := find_label(name, table.colnames)) is None:
        raise UsageError(
            f"`{setting}` names {name!r}, and the trials of {path} have no such column."
            f"{suggest(name, table.colnames)} They have {joined(table.colnames)}."
        )
    return table[table.colnames[place]][:]


class _Samples:
    """A TimeSeries, which is read from the disk a trial at a time."""

    def __init__(self, series: Any, where: str) -> None:
        self._series, self._times = series, np.asarray(series.get_timestamps()[:], np.float64)
        self._where = f"{where}:{series.name}"
        shape = series.data.shape
        if len(shape) > 2 or shape[0] != len(self._times) or shape[0] < 2 or series.data.dtype.kind not in "biuf":
            raise UsageError(
                f"{self._where} has shape {shape} and {len(self._times)} times, not numbers [time, channel]."
            )
        if not (np.diff(self._times) > 0).all():
            raise UsageError(f"{self._where} has time stamps that do not rise.")
        self.interval = float(np.median(np.diff(self._times)))
        self.about: dict[str, Any] = {"unit": series.unit.lower()}

    def span(self) -> tuple[float, float]:
        return self._times[0], self._times[-1]

    def mean(self, times: np.ndarray, name: str) -> np.ndarray:
        """The mean [T, C] over trials of the values at `times` [K, T]."""
        slack = _SLACK * self.interval
        firsts, lasts = np.searchsorted(self._times, [times[:, 0] - slack, times[:, -1] + slack])
        ends = np.searchsorted(self._times, [times[:, 0] + slack, times[:, -1] - slack])
        covered = (firsts < ends[0]) & (ends[1] < lasts)  # there is a sample near each end
        if not covered.all():
            problem = f"{self._where} does not cover {sum(~covered)} of the {len(covered)} trials of condition {name}"
            if not covered.any():
                raise UsageError(f"{problem}. Check `align` and `crop`.")
            warnings.warn(f"{problem}, which were left out.", stacklevel=1)
        return mean_of_known(self._trials(times[covered], firsts[covered], lasts[covered]))

    def _trials(self, times: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> Iterator[np.ndarray]:
        series = self._series
        gains = getattr(series, "channel_conversion", None)
        scale = series.conversion * (1.0 if gains is None else np.asarray(gains[:]))
        for wanted, first, last in zip(times, firsts, lasts):
            values = np.asarray(series.data[first:last], np.float64).reshape(last - first, -1)
            yield Series("", values * scale + series.offset, self._times[first:last]).at(wanted)


class _Spikes:
    """A units table."""

    interval = _BIN

    def __init__(self, units: Any) -> None:
        self._trains = [np.sort(train) for train in units["spike_times"][:]]
        self._observed = units["obs_intervals"][:] if "obs_intervals" in units.colnames else [None] * len(units)
        self.about: dict[str, Any] = {"columns": tuple(f"unit {number}" for number in units.id[:]), "spikes": True}

    def span(self) -> tuple[float, float]:
        return 0.0, float(np.concatenate([[_BIN], *self._trains]).max())

    def mean(self, times: np.ndarray, name: str) -> np.ndarray:
        """Spikes a second [T, N] in bins about `times` [K, T], over the trials in which each unit was observed."""
        edges = np.concatenate([times[:, :1], (times[:, 1:] + times[:, :-1]) / 2, times[:, -1:]], axis=1)
        rates = np.full((times.shape[1], len(self._trains)), np.nan)
        for unit, (train, observed) in enumerate(zip(self._trains, self._observed)):
            seen = edges if observed is None else edges[_within(edges[:, 0], edges[:, -1], observed)]
            if len(seen):
                rates[:, unit] = (np.diff(np.searchsorted(train, seen)) / np.diff(seen)).mean(axis=0)
        return rates


def _within(starts: np.ndarray, ends: np.ndarray, intervals: Any) -> np.ndarray:
    """Whether each span lies in one of the intervals."""
    opens, closes = np.reshape(intervals, (-1, 2)).T
    return ((starts[:, None] >= opens - _BIN) & (ends[:, None] <= closes + _BIN)).any(axis=1)
