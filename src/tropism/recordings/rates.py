"""Recorded firing rates, matched to a task's conditions and put on its clock."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.recordings import Series, is_files, read_series
from tropism.recordings.conditions import find_condition, listed, meaning, pair_by_distinct_parts
from tropism.recordings.labels import SECONDS, split_label

_FEWEST_TICKS = 8
_CLOCK_JITTER = 0.1  # of a step: times are often rounded


def read_rates(source: Any, rate: Any, steps: Mapping[str, int], dt: float | None) -> dict[str, np.ndarray]:
    """Rates [T, N] at each step of the conditions that `source` covers. `steps` gives T for each condition's name.

    They come sorted by name, so that nothing made from them depends on the order of a file or of a recording.
    """
    found, conditions = read_series(source, rate), list(steps)
    names, doubt = _matched(found, conditions, is_files(source))
    rates = {name: _on_clock(series, name, steps[name], dt) for name, series in zip(names, found)}
    if doubt:
        pairs = listed(f"{series.name} as {name}" for series, name in zip(found, names))
        warnings.warn(
            f"{doubt}, so they were matched to the task's conditions by their order: {pairs}. To be sure, give them "
            "the task's names, in a `condition` column, a `conditions` variable, the files' names or a dict's keys.",
            stacklevel=3,
        )
    _warn_of_a_clock(found)
    return {name: rates[name] for name in sorted(rates, key=lambda name: (meaning(name), name))}


def _matched(found: list[Series], conditions: list[str], from_files: bool) -> tuple[list[str], str | None]:
    """The condition that each series belongs to, and why only the order could say so, if the user must be told."""
    names, one_each = [series.name for series in found], len(found) == len(conditions)
    by_name = [find_condition(name, conditions) for name in names]
    known = list(dict.fromkeys(name for name in by_name if name is not None))
    if not any(series.named for series in found):  # their names are only their places: 0, 1, ...
        doubt = "The rates do not name their conditions"
        if by_name == conditions:
            return conditions, None
        if one_each and not from_files:  # in Python, an array means the recording's order, unless it could mean both
            return conditions, doubt if len(known) == len(names) else None
        if len(known) == len(names):
            return known, doubt
    else:
        doubt = "The rates' names are not the task's"
        if len(known) == len(names):
            return known, None
        if paired := pair_by_distinct_parts(names, conditions):
            return paired, None
    numbered = names == [str(k) for k in range(len(names))]
    contradicted = any(name not in (None, other) for name, other in zip(by_name, conditions))
    if one_each and (numbered or not contradicted):
        return conditions, doubt
    raise UsageError(
        f"The rates have {len(names)} conditions ({listed(names)}), and the task has {len(conditions)} "
        f"({listed(conditions)}). Use the task's names, or give one for each, in its order."
    )


def _warn_of_a_clock(found: list[Series]) -> None:
    """A time that the reader did not take for the clock would be scored as a neuron, and an easy one to predict."""
    labels, rises = found[0].columns, np.concatenate([np.diff(series.values, axis=0) for series in found])
    suspects = [k for k, label in enumerate(labels or ()) if split_label(label)[1] in SECONDS]
    if len(rises) >= _FEWEST_TICKS:
        even = (rises.min(axis=0) > 0) & (np.ptp(rises, axis=0) < _CLOCK_JITTER * rises.max(axis=0))
        suspects += [] if even.all() else np.flatnonzero(even).tolist()
    if suspects:
        warnings.warn(
            f"Column {repr(labels[suspects[0]]) if labels else suspects[0] + 1} of the rates looks like a time or a "
            "count of samples, but was read as a neuron. Name it `time_s` or `time_ms`, or remove it.",
            stacklevel=4,
        )


def _on_clock(series: Series, name: str, steps: int, dt: float | None) -> np.ndarray:
    samples, neurons = series.values.shape
    turned = " If neurons are its rows, transpose it." if series.columns is None and neurons >= steps else ""
    if series.times is None or dt is None:
        if samples not in (steps, steps + 1):  # kinematics have a sample after the last step too
            advice = "Give the sampling rate, or a `time` column." if dt else "Give one sample for each step."
            raise UsageError(
                f"Condition {name} has {steps} steps, but its rates have {samples} samples of {neurons} neurons. "
                f"{advice}{turned}"
            )
        return series.values[:steps]
    slack = 1.5 * max(dt, series.times[-1] / max(samples - 1, 1))
    if samples < 2 or abs(series.times[-1] - steps * dt) > slack:
        raise UsageError(
            f"Condition {name} lasts {steps * dt:g} s, but its rates last {series.times[-1]:g} s ({samples} samples of "
            f"{neurons} neurons). Check the sampling rate, and cut the rates to the movement.{turned}"
        )
    return series.at(dt * np.arange(steps))
