"""What each column of a table is, by its label or as the user says, and the conditions that the table then holds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tropism.errors import UsageError, reads_as_before, suggest
from tropism.muscles.recordings.conditions import joined, meaning, spelt
from tropism.muscles.recordings.delimited import is_number
from tropism.muscles.recordings.gaps import spread
from tropism.muscles.recordings.labels import COUNTERS, FRAME_NAME, ROLES, SECONDS, role_of, split_label, with_unit_of
from tropism.muscles.recordings.old_guesses import first_rising
from tropism.muscles.recordings.reading import Column, Layout
from tropism.muscles.recordings.series import Series, hertz, unpadded, with_times

_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}


class Columns(NamedTuple):
    """Places in a table, from 0."""

    labels: list[str]
    labelled: bool  # whether the labels of the data are names, and not only places
    data: list[int]
    roles: dict[str, int]  # of the time, rate, condition and trial, where there is one
    frame: int | None  # of the frames' or the rows' numbers, which show any that were dropped
    likelihoods: dict[int, int]  # of a pose estimator's confidence in each column of data that has one
    clocks: list[int]  # labelled as some kind of time, such as "bin (ms)", in a stored run's file
    indexed: bool = False  # `frame` is a DataFrame's index, which is labelled after its columns

    @property
    def numeric(self) -> list[int]:
        timing = [self.roles[role] for role in ("time", "rate") if role in self.roles]
        return sorted({*self.data, *timing, *self.likelihoods.values(), *self.clocks})

    @property
    def worded(self) -> list[int]:
        return [k for k in (self.roles.get("condition"), self.roles.get("trial"), self.frame) if k is not None]


def find_label(wanted: Column, labels: Sequence[str]) -> int | None:
    """The place of the label that is `wanted`, as it is spelt or else apart from case, punctuation and unit."""
    if isinstance(wanted, int):
        return None
    for plain in (str, split_label, lambda label: split_label(label)[0]):
        if len(alike := [k for k, label in enumerate(labels) if plain(label) == plain(wanted)]) == 1:
            return alike[0]
    return None


def _place(wanted: Column, header: Sequence[str] | None, width: int, setting: str, where: str) -> int:
    if (place := find_label(wanted, header or ())) is not None:
        return place
    if str(wanted).isdecimal() and int(wanted) < width:
        return int(wanted)
    plain = [split_label(label)[0] for label in header or ()]
    names = f": {joined(header)}.{suggest(str(wanted).lower(), plain)}" if header else ", with no names."
    raise UsageError(
        f"`{setting}` names {wanted!r}, which is not one column of {where}. That has {width}, numbered from 0{names}"
    )


def assign(header: Sequence[str] | None, width: int, layout: Layout, where: str) -> Columns:
    labels, reading = list(header or [f"column {k}" for k in range(width)]), layout.reading
    names = [split_label(label)[0] for label in labels]
    ignored = {_place(column, header, width, "ignore", where) for column in reading.ignore}
    given = [(label, _place(column, header, width, "columns", where)) for label, column in reading.labelled_columns]
    taken = [place for _, place in given]
    if len({*taken, *ignored}) < len(taken) + len(ignored):
        raise UsageError(f"`columns` and `ignore` name a column of {where} twice. Give each one meaning.")
    for label, place in given:
        labels[place] = with_unit_of(labels[place], label) if label else labels[place]
    roles = {role: place for label, place in given if (role := role_of(label))}
    chosen = [place for label, place in given if not role_of(label)]

    free = [k for k in range(width) if k not in ignored and k not in taken]
    for role in ROLES:
        found = [k for k in free if role_of(labels[k]) == role]
        if found and role == "trial" and not (reading.repeats or chosen or role in roles):
            raise UsageError(
                f"{where} has a `trial` column. Average each condition's trials with repeats=average, or make each a "
                "condition with columns={condition: trial}."
            )
        if found[1:] and role not in roles:
            one, other = labels[found[0]], labels[found[1]]
            raise UsageError(f"{where} has both {one!r} and {other!r} columns. Choose with columns={{{role}: NAME}}.")
        roles = {role: found[0]} | roles if found else roles
    if chosen and ("time" in roles or not layout.timed):
        roles.pop("rate", None)

    rest = [k for k in free if not role_of(labels[k]) and names[k] not in _NOTES]
    counters = [k for k in rest if names[k] in COUNTERS and (names[k] or k == 0)]
    frames = [k for k in rest if FRAME_NAME.fullmatch(names[k])]
    rest = [k for k in rest if k not in counters]
    clocks = [k for k in rest if _is_timelike(labels[k]) and "time" not in roles]
    labelled = header is not None or any(label and not role_of(label) for label, _ in given)
    if reads_as_before():
        return Columns(labels, labelled, chosen or rest, roles, None, {}, clocks)
    if clocks and not (chosen and (not layout.timed or "rate" in roles)):
        raise UsageError(
            f"{where} has a column {labels[clocks[0]]!r}, which may be its clock. If so, set columns={{time: "
            f"{labels[clocks[0]]}}}, with time_s or time_ms if it has no unit. If not, leave it out with `ignore`."
        )

    scored = [k for k in rest if layout.markers and names[k].endswith("likelihood")]
    scores = {names[k].removesuffix("likelihood"): k for k in scored}  # hand_likelihood is that of hand_x
    data = chosen or [k for k in rest if k not in frames and k not in scored]
    likelihoods = {k: scores[stem] for k in data for stem in ("", names[k][:-1]) if stem in scores}
    counting = frames + counters + clocks
    if "time" in roles:
        counting = [] if layout.timed else frames
    return Columns(labels, labelled, data, roles, next(iter(counting), None), likelihoods, [])


def _is_timelike(label: str) -> bool:
    name, unit = split_label(label)
    return unit in SECONDS or name in SECONDS or name.endswith("_time")


def series_of(
    values: np.ndarray, name: str, names_in: Callable[[int], list[str]], columns: Columns, layout: Layout, where: str
) -> list[Series]:
    """A series for each condition and trial of a table, in order of appearance. `values` are its numeric columns.

    `names_in` reads a column as a name for each row. With no column of conditions, the one condition is `name`.
    """
    names = names_in(columns.roles["condition"]) if "condition" in columns.roles else [name] * len(values)
    trials = names_in(columns.roles["trial"]) if "trial" in columns.roles else [""] * len(values)
    labels, time, rate = columns.labels, columns.roles.get("time"), columns.roles.get("rate")
    data, place = columns.data, {k: place for place, k in enumerate(columns.numeric)}
    if columns.clocks:
        conditions = _rows_of(names, trials).values()
        time = first_rising(values[:, [place[k] for k in columns.clocks]], conditions, columns.clocks)
        data = [k for k in data if k != time]
    if not data and rate is not None:
        data, rate = [rate], None  # the only signal: a firing rate, not a sampling rate
    if not data:
        raise UsageError(f"{where} has no column of data beside its times and conditions.")
    for k, likelihood in columns.likelihoods.items():
        values[~(values[:, place[likelihood]] >= layout.likelihood), place[k]] = np.nan

    if time is not None and "condition" in columns.roles:
        names = _respelt(np.array(names), values[:, place[time]]).tolist()
    frames = None if columns.frame is None else np.array(names_in(columns.frame))
    found, places = [], [place[k] for k in data]
    for (name, _), rows in _rows_of(names, trials).items():
        block, at = values if len(rows) == len(values) else values[rows], f"{where} (condition {name})"
        signals = block[:, places[0] : places[-1] + 1] if (np.diff(places) == 1).all() else block.take(places, axis=1)
        if frames is not None and columns.frame is not None:
            signals = in_frames(signals, frames[rows], labels[columns.frame], at, columns.indexed)
        series = Series(name, signals, columns=tuple(labels[k] for k in data) if columns.labelled else None)
        if rate is not None:
            (word, unit), rates = split_label(labels[rate]), block[:, place[rate]]
            is_the_clock = layout.timed and time is None
            if not (rates[0] > 0 and (rates == rates[0]).all()) and (is_the_clock or not reads_as_before()):
                raise UsageError(
                    f"{at} must have one positive sampling rate in its column {word!r}. If that is a signal, name the "
                    "data with `columns`."
                )
            if is_the_clock:
                series = replace(series, times=np.arange(len(signals)) / hertz(rates[0], unit, at))
        if time is not None and layout.timed:
            word, unit = split_label(labels[time])
            series = with_times(series, block[:, place[time]], word if word in SECONDS else unit, at)
        elif time is not None and frames is None and not reads_as_before():
            series = replace(series, times=block[:, place[time]].copy())
        found.append(series)
    return found


def in_frames(values: np.ndarray, cells: np.ndarray, label: str, where: str, is_index: bool = False) -> np.ndarray:
    """With NaN for the frames that were dropped. Other numbers of rows may skip for other reasons."""
    numbers = np.array([float(cell.replace(",", ".")) if is_number(cell) else np.nan for cell in cells.tolist()])
    steps, are_frames = np.diff(numbers), FRAME_NAME.fullmatch(split_label(label)[0])
    if not np.nan_to_num(steps).any():
        return values
    if are_frames and (steps > 0).all() and not (steps % 1).any():
        return spread(values, np.r_[0, steps.cumsum()].astype(int) // np.gcd.reduce(steps.astype(int)))
    odd = ~((steps > 0) & (steps < 1.5 * steps[steps > 0].min(initial=np.inf)))
    if not odd.any() or ((steps <= 0).any() and not are_frames):  # rows that were sorted keep their old numbers
        return values
    k, column = int(odd.argmax()), label or 0
    if is_index:
        raise UsageError(
            f"{where} goes from {cells[k]} to {cells[k + 1]} in its index. If each row follows the last, call "
            "reset_index(drop=True). If not, number the samples in an index named `frame`: those it skips are missing."
        )
    raise UsageError(
        f"{where} goes from {cells[k]} to {cells[k + 1]} in its column {column!r}. If each row follows the last, set "
        f"ignore={column}. If not, give each sample one row, and name the column `frame`: those it skips are missing."
    )


def _rows_of(names: Sequence[str], trials: Sequence[str]) -> dict[tuple[str, str], list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(zip(names, trials)):
        rows[key].append(row)
    return rows


def _respelt(names: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows of 90 and of 90.0 are one condition if one clock runs through them. Those of 1.1 and 1.10 may be two."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(names.tolist()):
        spellings[meaning(name)].append(name)
    names = names.copy()
    for alike in spellings.values():
        if (np.diff(times[rows := np.isin(names, alike)]) > 0).all():
            names[rows] = alike[0]
    return names


def select_columns(series: Series, layout: Layout, where: str) -> list[Series]:
    """An array's series, read as a table whose columns `columns` and `ignore` name."""
    if not (layout.reading.columns or layout.reading.ignore):
        return [series]
    columns = assign(series.columns, series.values.shape[1], layout, where)
    values, named = series.values, series.named or "condition" in columns.roles
    numbers = values[:, columns.numeric]
    found = series_of(numbers, series.name, lambda k: list(map(spelt, values[:, k])), columns, layout, where)
    if found[0].times is None and series.times is not None and len(found) == 1:
        found = [replace(found[0], times=series.times, start=series.start)]
    kept = {name: getattr(series, name) for name in ("session", "unit", "spikes", "sources", "closed")}
    return [replace(one, named=named, **kept) for one in found]


def by_column(series: Series, layout: Layout, where: str) -> list[Series]:
    """The conditions in a table of one axis, which has a column for each. A short one is padded with NaN."""
    samples, count = series.values.shape
    if count > samples and layout.reading.transpose is None:
        raise UsageError(
            f"{where} would be {count} conditions of {samples} samples. If each row is a condition, set transpose=true."
        )
    found = []
    for k in range(count):
        values = unpadded(series.values[:, [k]])
        times = None if series.times is None else series.times[: len(values)]
        name = series.columns[k] if series.columns else str(k)
        found.append(replace(series, name=name, values=values, times=times, columns=None, named=bool(series.columns)))
    return found
