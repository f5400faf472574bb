"""What is done to the series of any format: they are named, timed and cropped, and their repeats are averaged."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.muscles.recordings.conditions import choose_conditions, find_condition, for_each_condition, joined
from tropism.muscles.recordings.gaps import with_skipped_samples
from tropism.muscles.recordings.labels import SECONDS, split_label
from tropism.muscles.recordings.reading import Reading
from tropism.muscles.recordings.series import Series, close_cycle, seam_of

NO_TIMES = "Add a `time` column, say which column is the time with columns={time: NAME}, or give `rate` in Hz."
_UNEVEN = 1.25  # the longest repeat over the shortest
_ROUNDING = 0.75  # of a sample: less than one that was skipped


def prepared(found: list[Series], rate: Any, reading: Reading, where: str) -> list[Series]:
    """The series under their final names and on their final clocks. Repeats are still apart, and none is cropped."""
    if not found:
        raise UsageError(f"{where} holds no conditions.")
    for series in found:
        if np.isinf(series.values).any():
            raise UsageError(f"{where} has an infinite value in condition {series.name}.")
    if reading.conditions is not None:
        found = _renamed(found, reading.conditions, where)
    found = list(_name_repeats(found, reading, where))
    if rate is not None:
        return _sampled_at(found, rate)
    for k, series in enumerate(found):
        if series.times is not None:
            values, times = with_skipped_samples(series.values, series.times)
            found[k] = replace(series, values=values, times=times)
    return found


def _renamed(found: list[Series], given: tuple[str, ...] | dict[str, str], where: str) -> list[Series]:
    names = list(dict.fromkeys(series.name for series in found))
    if isinstance(given, dict):
        new = dict(zip(choose_conditions(list(given), names, "conditions"), given.values()))
    elif len(given) == len(names):
        new = dict(zip(names, given))
    else:
        raise UsageError(f"`conditions` has {len(given)} names, but {where} has {len(names)}: {joined(names)}.")
    return [replace(series, name=new[series.name], named=True) if series.name in new else series for series in found]


def _sampled_at(found: list[Series], rate: Any) -> list[Series]:
    names = list(dict.fromkeys(series.name for series in found))
    rates = np.ravel(for_each_condition(rate, names, "rate") if isinstance(rate, Mapping) else rate).astype(np.float64)
    if len(rates) not in (1, len(names)) or not (np.isfinite(rates) & (rates > 0)).all():
        raise UsageError(f"Give one positive sampling rate, or one for each of {len(names)} conditions, not {rate}.")
    hertz = dict(zip(names, np.broadcast_to(rates, len(names))))
    return [_at_rate(series, hertz[series.name]) for series in found]


def _at_rate(series: Series, rate: float) -> Series:
    """A clock that `rate` overrules still shows what was skipped, unless it lasts as long as the samples do."""
    values, ticks = series.values, series.times
    if ticks is not None and (np.diff(ticks) > 0).all():
        skipped = np.ptp(ticks) * np.array([*SECONDS.values()]) * rate - (len(values) - 1)  # in each unit it may have
        if np.abs(skipped).min() > _ROUNDING:
            values = with_skipped_samples(values, ticks)[0]
    return replace(series, values=values, times=np.arange(len(values)) / rate)


def cropped(series: Series, reading: Reading) -> Series:
    if reading.crop is None:
        return series
    start, end = reading.crop
    if series.times is None:
        raise UsageError(f"`crop` is in seconds, and condition {series.name} has no times. {NO_TIMES}")
    clock, slack = series.start + series.times, 1.001 * series.interval
    if not (start >= clock[0] - slack and end <= clock[-1] + slack):
        raise UsageError(
            f"`crop` is {start:g} to {end:g} s, but condition {series.name} spans {clock[0]:g} to {clock[-1]:g} s."
        )
    inside = clock[(clock > start + 1e-3 * slack) & (clock < end - 1e-3 * slack)]
    kept = np.concatenate([[start], inside, [end]])
    values = series.at(kept - series.start)
    return replace(series, values=values, times=kept - start, start=start, closed=not seam_of(values).size)


def _name_repeats(found: list[Series], reading: Reading, where: str) -> list[Series]:
    """The series under names that are equal just where they are to be combined."""
    if reading.repeats == "separate":
        return _separate(found)
    if reading.allows_sessions:
        found = _spelt_alike(found)
    counts = Counter((series.name, series.session if reading.allows_sessions else "") for series in found)
    if reading.repeats is None and (twice := [name for (name, _), count in counts.items() if count > 1]):
        sessions = hasattr(reading, "neurons") and not reading.allows_sessions
        raise UsageError(
            f"{where} has more than one condition named {twice[0]!r}. "
            + ("If these are sessions with different neurons, set neurons=by_session. " if sessions else "")
            + "Set repeats=average to average them, or repeats=separate to make a condition of each."
        )
    return found


def _separate(found: list[Series]) -> list[Series]:
    """Names begin with their session's, if there are several, and trials are numbered from 1."""
    several = len({series.session for series in found}) > 1
    names = [f"{one.session}_{one.name}" if several and one.session != one.name else one.name for one in found]
    names = [f"{name}_{names[: k + 1].count(name)}" if names.count(name) > 1 else name for k, name in enumerate(names)]
    return [replace(series, name=name, named=series.named or name != series.name) for series, name in zip(found, names)]


def _spelt_alike(found: list[Series]) -> list[Series]:
    """A later session's "Left" is an earlier one's "left"."""
    respelt: list[Series] = []
    for series in found:
        earlier = list(dict.fromkeys(other.name for other in respelt if other.session != series.session))
        respelt.append(replace(series, name=find_condition(series.name, earlier) or series.name))
    return respelt


def check_channels(found: Sequence[Series], where: str, advice: str = "") -> None:
    if len({series.values.shape[1] for series in found}) > 1:
        shapes = ", ".join(f"{series.name} {series.values.shape}" for series in found[:8])
        raise UsageError(
            f"{where} has conditions with different numbers of channels: {shapes}. If time runs along the rows, set "
            f"transpose=true. If only one of these is the data, choose it by writing FILE:VARIABLE.{advice}"
        )
    if len({tuple(map(split_label, series.columns)) for series in found if series.columns}) > 1:
        raise UsageError(f"{where} has conditions with different columns. Choose the same ones with `columns`.{advice}")


def averaged(found: list[Series], periodic: bool, by_session: bool = False) -> list[Series]:
    """One series for each name, or for each name in each session. Repeats are stretched to their mean length."""
    groups = defaultdict(list)
    for series in found:
        groups[series.name, series.session if by_session else ""].append(series)
    return [group[0] if len(group) == 1 else _average(group, periodic) for group in groups.values()]


def _average(repeats: list[Series], periodic: bool) -> Series:
    check_channels(repeats, f"Condition {repeats[0].name}")
    if periodic:
        repeats = [close_cycle(series) for series in repeats]
    durations = [series.times[-1] for series in repeats if series.times is not None]
    samples, all_timed = [len(series.values) for series in repeats], len(durations) == len(repeats)
    if not periodic:
        warn_if_uneven(repeats[0].name, durations if all_timed else samples, "s" if all_timed else "samples")
    shares = np.linspace(0, 1, max(samples))
    times = shares * np.mean(durations) if all_timed else None
    return replace(repeats[0], values=mean_of_known(series.at_shares(shares) for series in repeats), times=times)


def warn_if_uneven(name: str, lengths: Sequence[float], unit: str = "s") -> None:
    if max(lengths) > _UNEVEN * min(lengths):
        warnings.warn(
            f"The repeats of condition {name} last from {min(lengths):g} to {max(lengths):g} {unit}, and were "
            "stretched to one length to be averaged. To average the same span of each, set `crop`.",
            stacklevel=1,
        )


def mean_of_known(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The mean of the values that are not NaN, holding one block at a time. NaN where there is none."""
    total = count = np.zeros(())
    for block in blocks:
        total, count = total + np.nan_to_num(block), count + ~np.isnan(block)
    return total / np.where(count > 0, count, np.nan)
