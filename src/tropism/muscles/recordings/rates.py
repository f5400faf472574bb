"""Recorded firing rates or EMG, matched to a task's conditions and put on its clock."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from tropism.errors import UsageError, reads_as_before, refuse_ambiguous
from tropism.muscles.recordings.conditions import find_condition, joined, meaning, name_order, pair_by_distinct_parts
from tropism.muscles.recordings.gaps import in_long_gap
from tropism.muscles.recordings.labels import SECONDS, split_label
from tropism.muscles.recordings.preparing import NO_TIMES, averaged, check_channels, cropped, mean_of_known, prepared
from tropism.muscles.recordings.reading import Layout, RateReading, rate_reading
from tropism.muscles.recordings.series import Series, close_cycle, cycle_gap
from tropism.muscles.recordings.sources import described, gather, is_files

_FEWEST_TICKS = 8
_CLOCK_JITTER = 0.1  # of a step: times are often rounded
_SPIKE_SMOOTHING = 0.02  # seconds
_PERIOD_SLACK = 0.1  # of a cycle
_WIDEST_GAP = 0.25  # of the rates' range


def read_rates(
    source: Any,
    rate: Any,
    steps: Mapping[str, int],
    dt: float | None,
    *,
    reading: Mapping[str, Any] | None = None,
    phases: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Rates [T, N] at each step of the conditions that `source` covers. `steps` gives T for each condition's name.

    `reading` holds fields of `RateReading`. `phases` gives each condition's phase [T] in cycles, at which one cycle of
    rates is repeated. A neuron is NaN in the conditions that it was not recorded in.

    They come sorted by name, so that nothing made from them depends on the order of a file or of a recording.
    """
    settings, where = rate_reading(reading), described(source)
    if rate is not None and settings.rate is not None:
        raise UsageError("The rates' sampling rate is given twice: on its own, and as the reading's `rate`. Keep one.")
    rate = settings.rate if rate is None else rate
    found = prepared(gather(source, Layout(settings, rate is None)), rate, settings, where)
    _refuse_a_mark(found, where)
    found = [cropped(series, settings) for series in found]
    unclosed = [series.name for series in found if settings.periodic and cycle_gap(series) > _WIDEST_GAP]
    found = averaged(found, settings.periodic, by_session=True)
    places = _places(found, settings, where)

    distinct = list({series.name: series for series in found}.values())
    names = _matched(distinct, list(steps), is_files(source))
    condition_of = {series.name: name for series, name in zip(distinct, names)}
    sessions, neurons = defaultdict(list), 1 + max(max(columns) for columns in places)
    for series, columns in zip(found, places):
        name, series = condition_of[series.name], _smoothed(series, settings)
        block = np.full((steps[name], neurons), np.nan)
        if settings.periodic:
            block[:, columns] = _repeated(series, name, (phases or {}).get(name), dt, settings.stretch)
        elif settings.stretch:
            block[:, columns] = series.at_shares(np.arange(steps[name]) / steps[name])
        else:
            block[:, columns] = _on_clock(series, name, steps[name], dt)
        sessions[name].append(block)

    if unclosed:
        warnings.warn(
            f"The rates of condition {unclosed[0]} end far from where they start, so they jump once a cycle. "
            "If they are not one whole cycle, set `crop`, or leave `periodic` out.",
            stacklevel=3,
        )
    for columns in dict.fromkeys(places):
        alike = [series for series, its in zip(found, places) if its == columns]
        _refuse_a_clock(alike)
        _refuse_a_label(alike)
    return {name: mean_of_known(sessions[name]) for name in sorted(sessions, key=name_order)}


def _places(found: list[Series], reading: RateReading, where: str) -> list[tuple[int, ...]]:
    """Where each series' columns stand among the neurons of all sessions."""
    if reading.neurons is None:
        advice = " For sessions with different neurons, set neurons=by_session, or neurons=by_name to go by the header."
        check_channels(found, where, advice)
    elif reading.neurons == "by_session":
        for session in dict.fromkeys(series.session for series in found):
            advice = " Each file or folder in a list is one session. To go by the header, set neurons=by_name."
            check_channels([series for series in found if series.session == session], f"A session of {where}", advice)
    known: dict[Any, int] = {}
    places = []
    for series in found:
        owner = series.session if reading.neurons else ""
        keys: list[Any] = [(owner, k) for k in range(series.values.shape[1])]
        if reading.neurons == "by_name":
            keys = [meaning(label) for label in series.columns or ()]
            if len(set(keys)) < series.values.shape[1]:
                raise UsageError(
                    f"neurons=by_name needs a different name for each column, and condition {series.name} lacks them. "
                    "If no neuron is in two sessions, set neurons=by_session."
                )
        places.append(tuple(known.setdefault(key, len(known)) for key in keys))
    return places


def _matched(found: list[Series], conditions: list[str], from_files: bool) -> list[str]:
    """The condition that each series belongs to. Only an array in Python goes by its order, as the recording's."""
    names, one_each, named = (
        [series.name for series in found],
        len(found) == len(conditions),
        any(s.named for s in found),
    )
    by_name = [find_condition(name, conditions) for name in names]
    known = list(dict.fromkeys(name for name in by_name if name is not None))
    all_known, in_python = len(known) == len(names), one_each and not (named or from_files)
    if by_name == conditions or len(names) == len(conditions) == 1 or (in_python and not all_known):
        return conditions
    if named and (paired := known if all_known else pair_by_distinct_parts(names, conditions)):
        return paired
    numbered = names == [str(k) for k in range(len(names))]
    by_order = one_each and (numbered or all(name in (None, other) for name, other in zip(by_name, conditions)))
    if not (reads_as_before() and (all_known or by_order)):
        raise UsageError(
            f"The rates have {len(names)} conditions ({joined(names)}), and the task has {len(conditions)} "
            f"({joined(conditions)}). Use the task's names: give them in the rates' order with `conditions`, as in "
            f"conditions={','.join(conditions[: min(len(names), 12)])}, or in a `condition` column or a dict's keys."
        )
    return known if all_known and not in_python else conditions


def _refuse_a_mark(found: list[Series], where: str) -> None:
    """Rates from which a baseline was taken have many negative values. One whole number alone stands for something."""
    negative = np.unique(np.concatenate([series.values[series.values < 0] for series in found]))
    if len(negative) == 1 and negative[0].is_integer():
        refuse_ambiguous(
            f"{where} has no negative value but {negative[0]:g}, which may mark a missing sample. If so, write NaN for "
            f"it. If it is a measurement, add {-negative[0]:g} to all of them."
        )


def _refuse_a_clock(found: list[Series]) -> None:
    """A time that the reader did not take for the clock would be scored as a neuron, and an easy one to predict."""
    labels, rises = found[0].columns, np.concatenate([np.diff(series.values, axis=0) for series in found])
    suspects = [k for k, label in enumerate(labels or ()) if split_label(label)[1] in SECONDS]
    if len(rises) >= _FEWEST_TICKS:  # a clock may jitter, skip ticks and have gaps
        rising = np.flatnonzero(~(rises <= 0).any(axis=0) & ((rises > 0).sum(axis=0) >= _FEWEST_TICKS))
        low, middle, high = np.nanquantile(rises[:, rising], [0.2, 0.5, 0.8], axis=0).reshape(3, -1)
        even = rising[(high - low < _CLOCK_JITTER * middle) | (rising.tolist() == [0])]
        suspects += even.tolist() if len(even) < rises.shape[1] else []
    if suspects:
        refuse_ambiguous(
            f"Column {repr(labels[suspects[0]]) if labels else suspects[0] + 1} of the rates looks like a time or a "
            "count of samples, and would be read as a neuron. Name it `time_s` or `time_ms`, say so with "
            "columns={time_ms: COLUMN}, or leave it out with `ignore`."
        )


def _refuse_a_label(found: list[Series]) -> None:
    """A speed or a session's number, written on every row, would be scored as a neuron too. One may be silent."""
    if min(len(series.values) for series in found) < _FEWEST_TICKS:
        return
    lows, highs = (np.array([end.reduce(series.values) for series in found]) for end in (np.fmin, np.fmax))
    is_steady, labels = ~(highs > lows).any(axis=0), found[0].columns
    suspects = np.flatnonzero(is_steady & (np.fmax.reduce(highs) > np.fmin.reduce(lows)))
    if len(suspects) and not is_steady.all():
        refuse_ambiguous(
            f"Column {repr(labels[suspects[0]]) if labels else suspects[0] + 1} of the rates has one value for each "
            "condition, as a label does, and would be read as a neuron. Leave it out with `ignore`."
        )


def _smoothed(series: Series, reading: RateReading) -> Series:
    seconds = reading.smooth or (_SPIKE_SMOOTHING if series.spikes else None)
    if seconds is None:
        return series
    if series.times is None or not series.interval:
        raise UsageError(f"`smooth` is in seconds, and condition {series.name} has no times. {NO_TIMES}")
    if seconds > series.times[-1]:
        raise UsageError(f"smooth={seconds:g} is in seconds, and longer than condition {series.name}.")
    width, ends = seconds / series.interval, "wrap" if reading.periodic else "reflect"
    smoothed = np.empty_like(series.values)
    for column, into in zip(series.values.T, smoothed.T):
        long = in_long_gap(np.isnan(column), series.interval) & (not reads_as_before())
        copies = 1 + int(4 * width + 1) * (long & ~np.r_[False, long[:-1]])  # widens it past the Gaussian's reach
        column = np.repeat(column, copies)
        total, weight = gaussian_filter1d([np.nan_to_num(column), ~np.isnan(column)], width, mode=ends)
        into[:] = (total / np.where(np.isnan(column), np.nan, weight))[copies.cumsum() - 1]
    return replace(series, values=smoothed)


def _repeated(series: Series, name: str, phases: np.ndarray | None, dt: float | None, stretch: bool) -> np.ndarray:
    if phases is None or not np.isfinite(phases).all():
        raise UsageError(
            f"periodic=true repeats the rates at the movement's phase, and condition {name} has none. Give the task "
            "one cycle of kinematics, with `cycles`."
        )
    pace = np.diff(phases).max(initial=0.0)  # cycles a step, once the movement is up to speed
    period = dt / pace if dt and pace and not stretch else None
    cycle = close_cycle(series, period)
    if period and cycle.times is not None and abs(cycle.times[-1] - period) > _PERIOD_SLACK * period + cycle.interval:
        raise UsageError(
            f"A cycle of condition {name} lasts {period:.3g} s, but its rates last {cycle.times[-1]:.3g} s. Check the "
            "sampling rate, keep one cycle with `crop`, or set stretch=true if they are one cycle."
        )
    return cycle.at_shares(phases % 1)


def _on_clock(series: Series, name: str, steps: int, dt: float | None) -> np.ndarray:
    samples, neurons = series.values.shape
    others = " For one cycle set periodic=true, and to fit them to the episode stretch=true."
    if series.columns is None and neurons >= min(samples, steps):
        others += " If neurons are its rows, set transpose=true."
    if series.times is None or dt is None:
        if samples not in (steps, steps + 1):  # kinematics have a sample after the last step too
            advice = "Give the sampling rate, or a `time` column." if dt else "Give one sample for each step."
            raise UsageError(
                f"Condition {name} has {steps} steps, but its rates have {samples} samples of {neurons} neurons. "
                f"{advice}{others}"
            )
        return series.values[:steps]
    slack = 1.5 * max(dt, series.times[-1] / max(samples - 1, 1))
    if samples < 2 or abs(series.times[-1] - steps * dt) > slack:
        raise UsageError(
            f"Condition {name} lasts {steps * dt:g} s, but its rates last {series.times[-1]:g} s ({samples} samples of "
            f"{neurons} neurons). Check the sampling rate, and cut the rates to the movement with `crop`.{others}"
        )
    return series.at(dt * np.arange(steps))
