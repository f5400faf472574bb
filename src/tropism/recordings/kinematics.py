"""Kinematics as a muscle task's targets: in metres, by marker and axis, at every control step."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tropism.errors import UsageError, suggest
from tropism.recordings import Series, read_series
from tropism.recordings.labels import METRES, split_label
from tropism.settings.fields import Group, Positive
from tropism.settings.lists import Positives


class KinematicsOptions(Group):
    kinematics: Any = None
    """World positions in each condition, as `read_series` takes them. None: cycling."""
    rate: Positives | dict[Any, Positive] | None = None
    """The kinematics' sampling rate in Hz, or one for each condition. None: as the file says."""


class Trajectory(NamedTuple):
    targets: np.ndarray  # [T + 1, M, 3]: at the start and after each step; NaN leaves an axis free
    phases: np.ndarray | None = None  # [T + 1]: the cycles completed by then, if the movement is periodic


def read_kinematics(options: KinematicsOptions, markers: tuple[str, ...], dt: float) -> dict[str, Trajectory]:
    """Each condition's trajectory, by name, at steps of `dt` seconds."""
    found = read_series(options.kinematics, options.rate)
    return {series.name: Trajectory(_targets(series, markers, dt)) for series in found}


def _targets(series: Series, markers: tuple[str, ...], dt: float) -> np.ndarray:
    """A condition's kinematics in metres at every control step, [T + 1, M, 3]."""
    if series.columns is None and len(series.values) < series.values.shape[1] > 3 * len(markers):
        if series.times is not None:  # the clock was counted along the wrong axis too
            interval = series.times[1] if len(series.times) > 1 else np.nan
            series = replace(series, times=interval * np.arange(series.values.shape[1]))
        series = replace(series, values=series.values.T)
    if series.times is None:
        raise UsageError("The kinematics do not say when they were sampled. Add a `time` column, or give `rate` in Hz.")
    if not series.times[-1] >= dt:
        raise UsageError(f"Condition {series.name} lasts {series.times[-1]:g} s, less than one step of {dt:g} s.")
    values = series.at(dt * np.arange(int(series.times[-1] / dt + 1e-6) + 1))
    targets = np.full((len(values), len(markers), 3), np.nan)
    for column, (marker, axis, metres) in enumerate(_layout(series, markers)):
        targets[:, marker, axis] = metres * values[:, column]
    if np.isnan(targets).all():
        raise UsageError(f"Condition {series.name} has no target: every value is NaN.")
    return targets


def _layout(series: Series, markers: tuple[str, ...]) -> list[tuple[int, int, float]]:
    """Each column's marker, axis and unit in metres: by its name if it has one, else by its place."""
    width = series.values.shape[1]
    if series.columns is None:
        if width not in (2 * len(markers), 3 * len(markers)):
            raise UsageError(
                f"Condition {series.name} has {width} columns, but the markers {', '.join(markers)} need x and y, "
                "or x, y and z, each. Name the columns, or set `markers`."
            )
        return [(marker, axis, 1.0) for marker in range(len(markers)) for axis in range(width // len(markers))]
    known: dict[str, tuple[int, int]] = {}
    for m, marker in enumerate(split_label(name)[0] for name in markers):
        for a, axis in enumerate("xyz"):
            spellings = [f"{marker}_{axis}", f"{marker}{axis}", f"{axis}_{marker}"] + [axis] * (len(markers) == 1)
            known |= dict.fromkeys(spellings, (m, a))
    layout: list[tuple[int, int, float]] = []
    for label in series.columns:
        name, unit = split_label(label)
        if name not in known:
            raise UsageError(
                f"The kinematics have a column {label!r}, which is not an axis of {', '.join(markers)}. Name columns "
                f"like {markers[0]}_x, set `markers`, or remove the column.{suggest(name, known)}"
            )
        if (unit or "m") not in METRES:
            raise UsageError(f"The column {label!r} is in {unit!r}. Positions must be in m, cm or mm.")
        if any(known[name] == (marker, axis) for marker, axis, _ in layout):
            raise UsageError(f"The kinematics give the axis {label!r} twice.")
        layout.append((*known[name], METRES[unit or "m"]))
    if unused := [name for m, name in enumerate(markers) if all(m != marker for marker, _, _ in layout)]:
        raise UsageError(f"The kinematics have no column for the marker {unused[0]!r}.")
    return layout
