"""Kinematics as a muscle task's targets: in metres, by marker and axis, at every control step."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from tropism.errors import UsageError, reads_as_before, refuse_ambiguous, suggest
from tropism.muscles.recordings.conditions import find_condition, for_each_condition, joined, pair_by_distinct_parts
from tropism.muscles.recordings.gaps import bridged, first_known, hide_repeats, hide_zeros
from tropism.muscles.recordings.labels import METRES, SECONDS, split_label, with_unit_of
from tropism.muscles.recordings.old_guesses import turned_if_wide
from tropism.muscles.recordings.preparing import NO_TIMES, averaged, check_channels, cropped, mean_of_known, prepared
from tropism.muscles.recordings.reading import Layout, Reading
from tropism.muscles.recordings.series import Series, close_cycle, cycle_gap
from tropism.muscles.recordings.sources import described, gather, is_files, large_file
from tropism.settings.fields import Positive, Real
from tropism.settings.lists import Positives, listed

_CYCLES = 3
_GAP_WARNED, _GAP_REFUSED = 0.02, 0.25  # of a cycle's size
_WIDEST = 3.0  # metres: no limb moves farther
_MOST_STEPS = 10**6
_FEWEST_TICKS, _ON_A_TICK = 10, 0.25  # that show a column to be a clock, and how near it keeps to each
_SPELT_OUT = {
    f"{prefix}{word}": unit
    for prefix, unit in (("", "m"), ("centi", "cm"), ("milli", "mm"))
    for word in ("meter", "meters", "metre", "metres")
}


class KinematicsOptions(Reading):
    kinematics: Any = None
    """Positions in each condition: a file, a folder, arrays, or a dict with a file for each axis. None: cycling."""
    cycles: Positives | dict[Any, Positive] | None = None
    """How often the file's one cycle is played, or that for each condition. It implies `periodic`. None: 3."""
    scale: Annotated[tuple[Real, ...], Field(min_length=1, max_length=3), BeforeValidator(listed)] | None = None
    """What turns the file's numbers into metres, or that for each of x, y and z. A negative one flips its axis."""
    anchor: Literal["start", "centre", "center", "origin"] | None = None
    """The point of the path that is moved to where the markers rest. None: the path is in the model's world frame."""
    offset: Annotated[tuple[Real, ...], Field(min_length=2, max_length=3), BeforeValidator(listed)] | None = None
    """Metres added to x, y and z, after `scale` and `anchor`."""
    likelihood: Annotated[Real, Field(ge=0, le=1)] = 0.6
    """A pose estimator's sample is missing if its likelihood is under this. The default is DeepLabCut's own."""


class Source(NamedTuple):
    """What a condition's file held."""

    names: tuple[str, ...]  # of the markers, or else of the columns
    rate: float
    units: tuple[str, ...]


class Trajectory(NamedTuple):
    targets: np.ndarray  # [T + 1, M, 3]: at the start and after each step; NaN is a free axis or a missing sample
    phases: np.ndarray | None = None  # [T + 1]: the cycles completed by then, if the movement is periodic
    source: Source | None = None


_LAST_LARGE: dict[str, dict[str, Trajectory]] = {}  # a run makes dozens of copies of its task


def read_kinematics(
    options: KinematicsOptions, markers: tuple[str, ...], dt: float, rest: np.ndarray
) -> dict[str, Trajectory]:
    """Each condition's trajectory, by name, at steps of `dt` seconds. `rest` [M, 3] is where the markers rest."""
    if (version := large_file(options.kinematics)) is None:
        return _read(options, markers, dt, rest)
    own = {name: getattr(options, name) for name in KinematicsOptions.model_fields}
    key = repr((version, own, markers, dt, rest.tolist(), reads_as_before()))
    if (paths := _LAST_LARGE.get(key)) is None:
        _LAST_LARGE.clear()
        paths = _LAST_LARGE[key] = _read(options, markers, dt, rest)
    return paths


def _read(options: KinematicsOptions, markers: tuple[str, ...], dt: float, rest: np.ndarray) -> dict[str, Trajectory]:
    if options.cycles is not None:
        options = options.model_copy(update={"periodic": True})
    source, where = options.kinematics, described(options.kinematics)
    layout = Layout(options, options.rate is None, markers=markers, likelihood=options.likelihood)
    found = _gather_axes(source, layout) if _is_by_axis(source, markers) else gather(source, layout)
    found = prepared(found, options.rate, options, where)
    check_channels(found, where)
    if reads_as_before():
        found = [turned_if_wide(series, len(markers), options) for series in found]
    sources = {series.name: _source_of(series) for series in found}
    found = [cropped(_in_metres(series, markers, options), options) for series in found]
    _check_unit(found, options)
    if options.periodic:
        _check_closing(found)
    found = averaged(found, options.periodic)
    found = [close_cycle(series) for series in found] if options.periodic else found

    shift = _shift(found, options, rest)
    paths = {}
    for series, cycles in zip(found, _cycles(options, [series.name for series in found])):
        assert series.times is not None
        duration = series.times[-1] * cycles
        if not 1 <= duration / dt + 1e-6 < _MOST_STEPS:
            extent = "less than one step" if duration < dt else f"over {_MOST_STEPS:,} steps"
            raise UsageError(f"Condition {series.name} lasts {duration:g} s, {extent} of {dt:g} s. Check `rate`.")
        times = dt * np.arange(int(duration / dt + 1e-6) + 1)
        phases = times / series.times[-1] if options.periodic else None
        values = series.at(times) if phases is None else series.at_shares(phases % 1)
        if np.isnan(values).all():
            raise UsageError(f"Condition {series.name} has no target: every value is NaN.")
        values += np.tile(shift, len(markers))
        paths[series.name] = Trajectory(values.reshape(len(times), -1, 3), phases, sources[series.name])
    return paths


def _source_of(series: Series) -> Source:
    rate = 1 / (series.interval or np.nan) if series.times is not None else np.nan
    return Source(series.sources or series.columns or (), rate, tuple(dict.fromkeys(_units_of(series))))


def _in_metres(series: Series, markers: tuple[str, ...], options: KinematicsOptions) -> Series:
    """The series with a column for each axis of each marker, [T, 3 M]."""
    axes = _axes_of(series, markers, options)
    if series.times is None:
        raise UsageError(f"The kinematics do not say when they were sampled. {NO_TIMES}")
    if not (series.columns or series.sources or options.columns) and _is_a_clock(series.values[:, 0], series.interval):
        refuse_ambiguous(
            f"The first column of condition {series.name} counts its samples or their times, and would be read as x. "
            "Leave it out with `ignore` or, if it is x, list the axes' columns, as in columns=0,1,2."
        )
    factors = [_factor(options.scale, axis, unit or "m") for (_, axis), unit in zip(axes, _units_of(series))]
    values = np.multiply(series.values, factors, out=series.values)  # every reader gives a copy
    places = [3 * marker + axis for marker, axis in axes]
    if places != list(range(3 * len(markers))):
        values, given = np.full((len(values), 3 * len(markers)), np.nan), values
        values[:, places] = given
    if not series.sources:  # a format's reader has done it
        hide_zeros(values)
    hide_repeats(values)
    return replace(series, values=values, columns=None)


def _is_a_clock(column: np.ndarray, interval: float) -> bool:
    """Whether it keeps to the samples' own ticks, as frames or in some unit of time. It may skip a few."""
    column = column[~np.isnan(column)]
    if len(column) < _FEWEST_TICKS or not (np.diff(column) > 0).all():
        return False
    counts = ((column - column[0]) / tick for tick in {1.0, *(interval / unit for unit in SECONDS.values())})
    return any(np.abs(x - x.round()).max() < _ON_A_TICK and np.median(np.diff(x.round())) == 1 for x in counts)


def _check_unit(found: list[Series], options: KinematicsOptions) -> None:
    for series in found if options.scale is None else ():
        if (width := np.fmax.reduce(np.fmax.reduce(series.values) - np.fmin.reduce(series.values))) > _WIDEST:
            refuse_ambiguous(
                f"Condition {series.name} would move over {width:.3g} m. If the file is in mm, set scale=0.001; in cm, "
                "0.01; and if it is in metres, 1. If some number stands for a missing sample, write NaN for it."
            )


def _factor(scale: tuple[float, ...] | None, axis: int, unit: str) -> float:
    """Metres for each of a column's units."""
    if scale is None:
        if unit not in METRES:
            raise UsageError(f"The kinematics are in {unit}, not m, cm or mm. Set `scale` to the metres in one.")
        return METRES[unit]
    if len(scale) == axis == 2:
        raise UsageError("`scale` has two numbers, and the kinematics have a z axis. Give one number, or three.")
    factor, metres = scale[axis % len(scale)], METRES.get(unit, 1.0)
    if metres != 1 and abs(factor) <= metres:
        raise UsageError(
            f"The kinematics say that they are in {unit}, and are turned into metres by that. A `scale` of {factor:g} "
            "would do so again: leave it out, or give only signs, as in scale=[1,-1,1]."
        )
    return factor * metres


def _check_closing(found: list[Series]) -> None:
    worst = max(found, key=cycle_gap)
    problem = f"Condition {worst.name} ends {cycle_gap(worst):.0%} of its size away from where it starts"
    cure = "Keep one whole cycle with `crop`, or leave `cycles` and `periodic` out to play it once."
    if cycle_gap(worst) > _GAP_REFUSED:
        raise UsageError(f"{problem}, so it is not one cycle. {cure}")
    if cycle_gap(worst) > _GAP_WARNED:
        warnings.warn(f"{problem}, so its target jumps once a cycle. {cure}", stacklevel=1)


def _cycles(options: KinematicsOptions, names: list[str]) -> list[float]:
    if isinstance(options.cycles, dict):
        return for_each_condition(options.cycles, names, "cycles")
    counts = options.cycles or (_CYCLES if options.periodic else 1,)
    if len(counts) not in (1, len(names)):
        raise UsageError(f"`cycles` needs one number, or one for each of {len(names)} conditions, not {len(counts)}.")
    return list(counts) * (len(names) // len(counts))


def _shift(found: list[Series], options: KinematicsOptions, rest: np.ndarray) -> np.ndarray:
    """One translation [3] for every marker and condition, so that they keep their places among each other."""
    shift = np.zeros(3)
    shift[: len(options.offset or ())] = options.offset or ()
    if options.anchor is None:
        return shift
    if options.anchor == "origin":
        return shift + rest[0]
    paths = [series.values if reads_as_before() else bridged(series.values, series.interval) for series in found]
    if options.anchor == "start":
        point = mean_of_known(map(first_known, paths))
    else:
        values = np.concatenate(paths)
        point = (np.fmin.reduce(values) + np.fmax.reduce(values)) / 2
    return shift + np.nan_to_num(mean_of_known(rest - point.reshape(-1, 3)))


def _spellings(markers: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    """The marker and axis that each plain name stands for."""
    known: dict[str, tuple[int, int]] = {}
    for m, marker in enumerate(split_label(name)[0] for name in markers):
        for a, axis in enumerate("xyz"):
            spellings = [f"{marker}_{axis}", f"{marker}{axis}", f"{axis}_{marker}"] + [axis] * (len(markers) == 1)
            known |= dict.fromkeys(spellings, (m, a))
    return known


def _axes_of(series: Series, markers: tuple[str, ...], reading: Reading) -> list[tuple[int, int]]:
    """Each column's marker and axis: by its place if it has no name or `columns` is a list, else by its name."""
    known, width = _spellings(markers), series.values.shape[1]
    named = [known.get(split_label(label)[0]) for label in series.columns or ()]
    if series.columns is None or isinstance(reading.columns, tuple):
        if width not in (2 * len(markers), 3 * len(markers)):
            raise UsageError(
                f"Condition {series.name} has {width} columns, but the markers {', '.join(markers)} need x and y, or "
                "x, y and z, each. Say which they are with `columns`, or set `markers`. If time runs along the rows, "
                "set transpose=true. A file for each axis is given as kinematics={x: FILE, y: FILE}."
            )
        placed = [(marker, axis) for marker in range(len(markers)) for axis in range(width // len(markers))]
        if named and None not in named and set(named) != set(placed):
            raise UsageError(
                f"As a list, `columns` would take {joined(series.columns or ())} for x and y, whatever their names "
                "say. Give each axis its column, as in columns={x: NAME, z: NAME}."
            )
        return placed
    axes: list[tuple[int, int]] = []
    for label, axis in zip(series.columns, named):
        if axis is None:
            raise UsageError(
                f"The kinematics have a column {label!r}, which is not an axis of {', '.join(markers)}."
                f"{suggest(split_label(label)[0], known)} Say which columns are the axes with "
                f"columns={{{markers[0]}_x: NAME, ...}}, leave it out with `ignore`, or set `markers`."
            )
        if axis in axes:
            raise UsageError(f"The kinematics give the axis {label!r} twice. Choose with `columns`.")
        axes.append(axis)
    if unused := [name for m, name in enumerate(markers) if all(m != marker for marker, _ in axes)]:
        raise UsageError(f"The kinematics have no column for the marker {unused[0]!r}. Check `columns` and `markers`.")
    return axes


def _units_of(series: Series) -> list[str]:
    """Each column's unit as its label or its file gives it, and otherwise ""."""
    labels = series.columns or [""] * series.values.shape[1]
    return [_SPELT_OUT.get(unit, unit) for unit in (split_label(label)[1] or series.unit or "" for label in labels)]


def _is_by_axis(source: Any, markers: tuple[str, ...]) -> bool:
    """Whether `source` is a dict with a file for each axis. In any other dict, the keys are conditions."""
    if not isinstance(source, Mapping):
        return False
    names = {split_label(str(key))[0] for key in source}
    if is_files(source):
        return bool(names & {*_spellings(markers), *"xyz"})
    return len(names) > 1 and names <= set("xyz")


def _gather_axes(source: Mapping[Any, Any], layout: Layout) -> list[Series]:
    """Each condition with a column from every file, labelled by that file's key."""
    parts = {str(key): gather(item, layout._replace(one_axis=True)) for key, item in source.items()}
    for key, part in parts.items():
        if not part or any(series.values.shape[1] != 1 for series in part):
            raise UsageError(
                f"{described(source[key])} is the axis {key}, so it must hold one signal for each condition. Choose it "
                "with FILE:VARIABLE or `columns`, or set `transpose`."
            )
    lead = next((part for part in parts.values() if part[0].named), next(iter(parts.values())))
    found = []
    for first, *axes in zip(lead, *(_in_order_of(lead, part, key) for key, part in parts.items())):
        clock = next((axis for axis in axes if axis.times is not None), first)
        apart = layout.timed and not all(_on_clock_of(clock, axis) for axis in axes)
        if apart or len({len(axis.values) for axis in axes}) > 1:
            counts = ", ".join(f"{len(axis.values)} of {key}" for key, axis in zip(parts, axes))
            raise UsageError(f"The axes of condition {first.name} are not sampled at the same times: it has {counts}.")
        labels = tuple(with_unit_of(axis.columns[0] if axis.columns else "", key) for key, axis in zip(parts, axes))
        values = np.hstack([axis.values for axis in axes])
        found.append(replace(first, values=values, times=clock.times, start=clock.start, columns=labels))
    return found


def _on_clock_of(clock: Series, axis: Series) -> bool:
    if axis.times is None or clock.times is None:
        return True
    return np.allclose(axis.start + axis.times, clock.start + clock.times, rtol=0, atol=0.1 * clock.interval)


def _in_order_of(lead: list[Series], part: list[Series], key: str) -> list[Series]:
    """One axis's conditions, paired with another's by name or, where either has no names, by place."""
    wanted, names = [series.name for series in lead], [series.name for series in part]
    if len(names) == len(wanted):
        if names == wanted or len(names) == 1 or not (lead[0].named and part[0].named):
            return part
        for paired in ([find_condition(name, names) for name in wanted], pair_by_distinct_parts(wanted, names)):
            if paired and set(paired) == set(names) and len(set(names)) == len(names):
                return [part[names.index(str(name))] for name in paired]
    raise UsageError(f"The axis {key} has the conditions {joined(names)}, and another has {joined(wanted)}.")
