"""What the formats of motion capture share: markers that are chosen by name, in frames that are numbered."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tropism.errors import UsageError, reads_as_before, suggest
from tropism.muscles.recordings.conditions import joined
from tropism.muscles.recordings.gaps import spread
from tropism.muscles.recordings.labels import split_label
from tropism.muscles.recordings.reading import Layout
from tropism.muscles.recordings.series import Series, with_times

_CLOCKS_AGREE = 0.01  # of the duration
_ON_A_TICK = 0.25  # of a frame


class Marker(NamedTuple):
    name: str
    axes: Sequence[int]  # the columns of x, y and any z
    likelihood: int | None = None  # and of the tracker's confidence in them
    is_really: str = ""  # what it is, if it is no position in the lab


class Capture(NamedTuple):
    """What a file says of itself. Only the columns that are wanted are read."""

    markers: list[Marker]
    read: Callable[[list[int]], np.ndarray]  # those columns, [T, C]
    unit: str
    rate: float | None = None
    frames: int = 0  # how many the header promises
    frame: int | None = None  # the column of their numbers
    time: int | None = None  # and of their times, in seconds
    scorer: str = ""  # DeepLabCut's network, which it adds to the video's name to name the file


def tracked(columns: Sequence[Sequence[str]], first: int) -> list[Marker]:
    """DeepLabCut's markers, from each column's scorer, any individual, body part and coordinate."""
    places: dict[str, dict[str, int]] = {}
    for k, (_, *name, coordinate) in enumerate(columns, start=first):
        places.setdefault(":".join(name), {})[coordinate.lower()] = k
    return [Marker(name, [at[a] for a in "xyz" if a in at], at.get("likelihood")) for name, at in places.items()]


def read_markers(capture: Capture, path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """The file as one condition, with a column for each axis that the task wants."""
    chosen = _chosen([marker for marker in capture.markers if marker.axes], variable, layout, path)
    used = list(dict.fromkeys(marker.name for _, marker, _ in chosen))
    markers = [next(marker for _, marker, _ in chosen if marker.name == name) for name in used]
    others = [capture.frame, capture.time, *(marker.likelihood for marker in markers)]
    wanted = [marker.axes[axis] for _, marker, axis in chosen]
    wanted += [k for marker in markers for k in marker.axes if k not in wanted] + [k for k in others if k is not None]
    table = capture.read(wanted)
    for marker in markers:
        if marker.is_really:
            raise UsageError(f"In {path}, {marker.name!r} is {marker.is_really}, and not a position in the lab.")
        own = [place for place, k in enumerate(wanted) if k in marker.axes]
        lost = np.flatnonzero(table[:, own[0]] == 0)
        lost = lost[~table[lost[:, None], own].any(axis=1)]
        if marker.likelihood is not None:
            lost = np.union1d(lost, np.flatnonzero(~(table[:, wanted.index(marker.likelihood)] >= layout.likelihood)))
        table[lost[:, None], own] = np.nan
        if np.isnan(table[:, own[0]]).all():
            cure = "" if marker.likelihood is None else f" with a `likelihood` of {layout.likelihood:g} or more"
            raise UsageError(f"{path} has no frame in which the marker {marker.name!r} was seen{cure}.")

    frames = np.arange(len(table)) + 1.0 if capture.frame is None else table[:, wanted.index(capture.frame)]
    steps = np.diff(frames)
    if not ((steps >= 1).all() and (frames % 1 == 0).all()):
        raise UsageError(f"{path} has frame numbers that do not count up. Save each recording in a file of its own.")
    stride = max(np.gcd.reduce(steps.astype(int)), 1)  # an export may keep every nth
    rows = (frames - frames[0]).astype(int) // stride
    spanned = capture.frames == rows[-1] + 1 or 0 <= capture.frames - 1 - np.ptp(frames) < stride  # rows were left out
    if len(frames) < capture.frames and not spanned:
        raise UsageError(f"{path} is cut short: its header gives {capture.frames} frames, and it has {len(frames)}.")
    if stride > 1 and capture.rate is None and capture.time is None:
        raise UsageError(
            f"{path} has one frame in {stride}, so `rate` could be the video's or the rows'. Number its rows 0, 1, 2, "
            "and give theirs."
        )
    labels, sources = tuple(label for label, _, _ in chosen), tuple(used)
    video = path.stem.partition(capture.scorer)[0] if capture.scorer and not reads_as_before() else ""
    name = video or path.stem
    series = Series(name, spread(table[:, : len(chosen)], rows), None, labels, unit=capture.unit, sources=sources)
    stamps, every = None if capture.time is None else table[:, wanted.index(capture.time)], np.arange(rows[-1] + 1)
    if not layout.timed:
        return [replace(series, times=None if stamps is None else np.interp(every, rows, stamps))]
    return [with_times(series, np.interp(every, rows, _times(capture, frames, stamps, path)), "s", str(path))]


def _times(capture: Capture, frames: np.ndarray, stamps: np.ndarray | None, path: Path) -> np.ndarray:
    """Time stamps are rounded, so the frames' numbers are the clock wherever the two agree."""
    if not (capture.rate and 0 < capture.rate < np.inf):
        if stamps is None:
            raise UsageError(f"{path} does not give its frame rate. Set `rate`, in Hz.")
        return stamps
    if stamps is None or not np.isfinite(stamps).all():
        return (frames - 1) / capture.rate
    counted, steps = stamps[0] + (frames - frames[0]) / capture.rate, np.diff(stamps)
    apart = np.abs(counted - stamps).max()
    last_digit = steps[np.diff(frames) == 1].max(initial=0) if (steps == 0).any() else 0  # if coarser than a frame
    if apart <= max(0.5 / capture.rate, last_digit):
        return counted
    ticks = (stamps - stamps[0]) * capture.rate
    if np.abs(ticks - ticks.round()).max() < _ON_A_TICK and np.median(np.diff(ticks.round())) == 1:
        return stamps[0] + ticks.round() / capture.rate  # the times keep the header's rate, and the numbers do not
    if not apart <= _CLOCKS_AGREE * np.ptp(counted):
        raise UsageError(
            f"{path} lasts {np.ptp(counted):g} s at the {capture.rate:g} Hz of its header, and {np.ptp(stamps):g} s by "
            "its times. Set `rate` to the right one."
        )
    return stamps


def _chosen(markers: list[Marker], variable: str | None, layout: Layout, path: Path) -> list[tuple[str, Marker, int]]:
    """Each column's label for the task, and its marker and axis in the file."""
    if variable is not None:
        markers = [_find(variable, markers) or _refuse(variable, markers, layout, path)]
    wanted = layout.reading.labelled_columns
    if not wanted:
        lone = len(markers) == len(layout.markers) == 1  # then the two need not have one name
        wanted = [(name, markers[0].name if lone else name) for name in layout.markers]
    chosen = []
    for label, name in ((label, str(name)) for label, name in wanted):
        if marker := _find(name, markers):
            stem = label or marker.name
            chosen += [(f"{stem}_{'xyz'[axis]}", marker, axis) for axis in range(len(marker.axes))]
            continue
        stem, axis = name[:-1], "xyz".find(name[-1:].lower())
        marker = markers[0] if not stem and len(markers) == 1 else _find(stem, markers)
        if marker is None or not 0 <= axis < len(marker.axes):
            marker = _refuse(name, markers, layout, path)
        if label and split_label(label)[1]:
            raise UsageError(f"{path} gives its own unit. Leave that of {label!r} out of `columns`.")
        chosen.append((label or name, marker, axis))
    return chosen


def _find(name: str, markers: list[Marker]) -> Marker | None:
    """The one marker of this name: as it is spelt, apart from case and punctuation, or without its subject's name."""
    for spelling in (str, _plain, lambda text: _plain(text.rpartition(":")[2])):
        if alike := [
            marker for marker in markers if spelling(marker.name) == (name if spelling is str else _plain(name))
        ]:
            return None if alike[1:] else alike[0]
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _refuse(name: str, markers: list[Marker], layout: Layout, path: Path) -> Marker:
    names, ours = [marker.name for marker in markers], layout.markers[0]
    raise UsageError(
        f"{path} has no one marker named {name!r}.{suggest(name, names)} It has {joined(names, 100)}. Choose by name, "
        f"with columns={{{ours}: MARKER}} or, axis by axis, columns={{{ours}_x: MARKER_z, ...}}."
    )
