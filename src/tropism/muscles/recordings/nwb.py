"""Neurodata Without Borders: a time series or the units' spikes, cut into trials and averaged by condition."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tropism.errors import UsageError, reads_as_before, require, suggest
from tropism.muscles.recordings.columns import assign, find_label, select_columns
from tropism.muscles.recordings.conditions import joined, name_order, spelt
from tropism.muscles.recordings.gaps import hide_zeros, with_skipped_samples
from tropism.muscles.recordings.labels import role_of, split_label
from tropism.muscles.recordings.preparing import mean_of_known, warn_if_uneven
from tropism.muscles.recordings.reading import Layout, Reading
from tropism.muscles.recordings.series import Series

_BIN = 0.005  # seconds in which spikes are counted, before they are smoothed
_TICK = 1e-9  # seconds
_SLACK = 2  # samples by which a series may fall short of a trial
_LONGEST = 3600  # seconds: a longer trial is a time in another unit


def read_nwb(path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """A series for each condition of the trials table. Trials are stretched to their mean length."""
    pynwb, reading, where = require("pynwb", "recordings"), layout.reading, str(path)
    if not layout.timed:
        raise UsageError(f"{path} is an NWB file, which has its own clock. Leave the sampling rate out.")
    with ExitStack() as stack:
        try:
            io = stack.enter_context(pynwb.NWBHDF5IO(where, "r"))
            file = io.read()
        except Exception as error:  # h5py, hdmf and pynwb each raise their own kinds
            raise UsageError(f"{path} is cut short, damaged or not an NWB file: {error}") from error
        held = [item for item in file.all_children() if isinstance(item, pynwb.TimeSeries) or _has_spikes(item)]
        known = {io.manager.get_builder(item).path.removeprefix("root/"): item for item in held}
        spatial = [name for name, item in known.items() if isinstance(item, pynwb.behavior.SpatialSeries)]
        address = _chosen(known, spatial, variable, layout, where)
        invalid, source = _invalid_times(file) if not reads_as_before() else np.empty((0, 2)), known[address]
        signal = _Spikes(source, invalid) if _has_spikes(source) else _Samples(source, invalid, layout, where)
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
            found.append(
                Series(name, values, shares * durations.mean(), start=start, sources=(address,), **signal.about)
            )
    return [one for series in found for one in select_columns(series, layout.without("condition"), where)]


def _has_spikes(item: Any) -> bool:
    return "spike_times" in getattr(item, "colnames", ())


def _invalid_times(file: Any) -> np.ndarray:
    """Starts and ends, [K, 2]."""
    table = file.invalid_times
    return np.empty((0, 2)) if table is None else np.column_stack([table["start_time"][:], table["stop_time"][:]])


def _chosen(known: dict[str, Any], spatial: list[str], variable: str | None, layout: Layout, where: str) -> str:
    """The path that ends in `variable`, else that of the only units for rates, or the only series of positions."""
    series = [name for name, item in known.items() if not _has_spikes(item)]
    if variable is not None:
        wanted = variable.strip("/")
        candidates = [wanted] if wanted in known else [name for name in known if name.endswith(f"/{wanted}")]
    elif layout.markers:
        candidates = spatial or series
    elif reads_as_before():
        candidates = ["units"] if "units" in known else [name for name in series if name not in spatial]
    else:
        candidates = [name for name in known if name not in series]
    if len(candidates) != 1:
        problem = (
            "several series that could be the data"
            if candidates
            else f"no {variable or ('positions' if layout.markers else 'units')}"
        )
        near = suggest(variable, (name.split("/")[-1] for name in known)) if variable and not candidates else ""
        raise UsageError(
            f"{where} has {problem}.{near} Choose with FILE:NAME from {joined(sorted(candidates or known))}."
        )
    return candidates[0]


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
    kept &= ~_overlaps(spans[:, 0], spans[:, 1], _invalid_times(file))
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


def _columns_by_marker(width: int, layout: Layout, where: str) -> list[list[int]]:
    """The columns of a series that the task will take for each of its markers, since the file does not say."""
    if layout.one_axis or reads_as_before():
        return []
    columns = assign(None, width, layout.without("condition"), where)
    if not columns.labelled:
        return [part.tolist() for part in np.array_split(columns.data, len(layout.markers)) if len(part)]
    owners = {k: re.sub("^[xyz]_|_?[xyz]$", "", split_label(columns.labels[k])[0]) for k in columns.data}
    return [[k for k in owners if owners[k] == owner] for owner in dict.fromkeys(owners.values())]


class _Samples:
    """A TimeSeries, which is read from the disk a trial at a time."""

    def __init__(self, series: Any, invalid: np.ndarray, layout: Layout, where: str) -> None:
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
        self._are_positions, lost = bool(layout.markers), _overlaps(self._times - _TICK, self._times + _TICK, invalid)
        self._markers = _columns_by_marker(shape[-1], layout, where) if layout.markers and len(shape) > 1 else []
        if getattr(series, "confidence", None) is not None and not reads_as_before():  # a pose estimator's
            lost |= series.confidence[:] < layout.likelihood
        rows = np.where(lost, np.nan, np.arange(shape[0]))[:, None]
        self._rows = Series("", *with_skipped_samples(rows, self._times))  # where in the data each time is, if at all

    def span(self) -> tuple[float, float]:
        return self._times[0], self._times[-1]

    def mean(self, times: np.ndarray, name: str) -> np.ndarray:
        """The mean [T, C] over trials of the values at `times` [K, T]."""
        slack = _SLACK * self.interval
        firsts, lasts = np.searchsorted(self._times, [times[:, 0] - slack, times[:, -1] + slack])
        ends = np.searchsorted(self._times, [times[:, 0] + slack, times[:, -1] - slack])
        covered = (firsts < ends[0]) & (ends[1] < lasts)  # there is a sample near each end
        if not reads_as_before():  # or that end is in a gap
            covered = (firsts < lasts) & (ends[0] > 0) & (ends[1] < len(self._times))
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
        rows = self._rows.at(times.ravel()).reshape(times.shape)
        for wanted, lost, first, last in zip(times, np.isnan(rows), firsts, lasts):
            values = np.array(series.data[first:last], np.float64).reshape(last - first, -1)
            if self._are_positions:
                hide_zeros(values)
            for columns in self._markers:
                hide_zeros(marker := values[:, columns])
                values[:, columns] = marker
            values = Series("", values * scale + series.offset, self._times[first:last]).at(wanted)
            values[lost] = np.nan
            yield values


class _Spikes:
    """A units table."""

    interval = _BIN

    def __init__(self, units: Any, invalid: np.ndarray) -> None:
        self._invalid = invalid
        self._trains = [np.sort(train) for train in units["spike_times"][:]]
        self._observed = units["obs_intervals"][:] if "obs_intervals" in units.colnames else [None] * len(units)
        self.about: dict[str, Any] = {"columns": tuple(f"unit {number}" for number in units.id[:]), "spikes": True}

    def span(self) -> tuple[float, float]:
        return 0.0, float(np.concatenate([[_BIN], *self._trains]).max())

    def mean(self, times: np.ndarray, name: str) -> np.ndarray:
        """Spikes a second [T, N] in bins about `times` [K, T], over the trials in which each unit was observed then."""
        edges = np.concatenate([times[:, :1], (times[:, 1:] + times[:, :-1]) / 2, times[:, -1:]], axis=1)
        starts, ends, widths = edges[:, :-1], edges[:, 1:], np.diff(edges)
        rates, valid = np.empty((times.shape[1], len(self._trains))), ~_overlaps(starts, ends, self._invalid)
        for unit, (train, observed) in enumerate(zip(self._trains, self._observed)):
            seen = valid
            if observed is not None and reads_as_before():  # whole trials, each within one interval
                opens, closes = np.reshape(observed, (-1, 2)).T
                seen = valid & ((starts[:, :1] >= opens - _BIN) & (ends[:, -1:] <= closes + _BIN)).any(axis=1)[:, None]
            elif observed is not None:
                seen = valid & (_covered(starts, ends, np.reshape(observed, (-1, 2))) > 0.999 * widths)
            counted = np.diff(np.searchsorted(train, edges)) / widths
            rates[:, unit] = (counted * seen).sum(axis=0) / np.where(seen.any(axis=0), seen.sum(axis=0), np.nan)
        return rates


def _covered(starts: np.ndarray, ends: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    """The seconds of each span that lie in any of the intervals [K, 2], which may touch or overlap."""
    if not len(intervals):
        return np.zeros(starts.shape)
    knots = np.maximum.accumulate(intervals[np.argsort(intervals[:, 0])].ravel())
    so_far = np.cumsum(np.diff(knots, prepend=knots[0]) * (np.arange(len(knots)) % 2))
    return np.interp(ends, knots, so_far) - np.interp(starts, knots, so_far)


def _overlaps(starts: np.ndarray, ends: np.ndarray, intervals: np.ndarray) -> np.ndarray:
    return _covered(starts, ends, intervals) > 0
