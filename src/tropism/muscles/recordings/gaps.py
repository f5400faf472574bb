"""Missing samples. Whatever a format writes for one, it is NaN from its reader on.

A run from before format 3 finds none but those that its files wrote as NaN.
"""

import numpy as np
from scipy.ndimage import median_filter

from tropism.errors import UsageError, reads_as_before

LONG_GAP = 0.25  # seconds: nothing is carried from one side of a longer gap to the other
_FURTHEST = 0.1  # seconds for which a path is continued past either end
_FEWEST_STEPS, _NEARBY_STEPS, _FAR_STEPS = 10, 31, 200  # of a clock, to tell its usual step by
_MOST_INSERTED = 10_000  # rows for one gap
_SPARSEST = 100  # ticks for each sample: more is a wrong clock
_JUMP, _LEAP = 3, 1.5  # times a path's fastest step: to 0, and on from a value that was repeated


def with_skipped_samples(values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values [T, C] and their times, with a row of NaN for each tick that the clock skipped."""
    steps = np.diff(times)
    if len(steps) < _FEWEST_STEPS or steps.max() < 1.5 * steps.min() or reads_as_before():
        return values, times
    usual = median_filter(steps, min(_NEARBY_STEPS, len(steps)), mode="mirror")
    for k in np.flatnonzero(steps > 2.5 * usual):  # a long gap would multiply the rounding of that one step
        nearby = steps[max(k - _FAR_STEPS, 0) : k + _FAR_STEPS]
        alike = nearby[np.abs(nearby / usual[k] - 1) < 0.4]
        usual[k] = alike.mean() if len(alike) else usual[k]
    ticks = np.ceil(steps / usual - 0.51).clip(1, _MOST_INSERTED)
    rows = np.concatenate([[0], ticks.cumsum()]).astype(int)
    return spread(values, rows), np.interp(np.arange(rows[-1] + 1), rows, times)


def spread(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The values at `rows`, which rise from 0, with NaN between them."""
    if rows[-1] < len(values):
        return values
    if rows[-1] > _SPARSEST * len(values) + _MOST_INSERTED:
        raise UsageError(f"A recording has {len(values):,} samples where its clock or its frames count {rows[-1]:,}.")
    filled = np.full((rows[-1] + 1, values.shape[1]), np.nan)
    filled[rows] = values
    return filled


def hide_zeros(values: np.ndarray) -> None:
    """Set NaN where a marker jumps to 0 on every axis, as trackers write one that is hidden. It may rest at 0.

    `values` [T, C] are the axes of one marker, or x, y and z of several.
    """
    if reads_as_before() or not (values == 0).any():
        return
    for marker in np.split(values, 1 if values.shape[1] % 3 else values.shape[1] // 3, axis=1):
        if not (marker == 0).any():
            continue
        distances = np.linalg.norm(np.nan_to_num(marker), axis=1)  # 0 for what is missing, too
        steps = np.linalg.norm(np.nan_to_num(np.diff(marker, axis=0)), axis=1)[distances[1:] * distances[:-1] > 0]
        fastest = np.quantile(steps, 0.99) if len(steps) else 0.0
        starts, stops = runs(distances == 0)
        beside = np.pad(distances, 1)
        jumps = (np.maximum(beside[starts], beside[stops + 1]) > _JUMP * fastest) & (fastest > 0)
        marker[np.flatnonzero(distances == 0)[np.repeat(jumps, stops - starts)]] = np.nan


def hide_repeats(values: np.ndarray) -> None:
    """Set NaN where a moving marker freezes and then leaps on, as trackers write one that is hidden. It may rest.

    `values` [T, 3 M] are x, y and z of each marker.
    """
    for marker in () if reads_as_before() else np.split(values, values.shape[1] // 3, axis=1):
        given = np.flatnonzero(~np.isnan(marker).all(axis=0))
        if not len(given) or np.diff(marker[:, given[0]]).all():
            continue
        steps = np.linalg.norm(np.diff(marker[:, given], axis=0), axis=1)
        usual = steps[1:][(steps[1:] > 0) & (steps[:-1] > 0)]
        starts, stops = runs(steps == 0)
        beside = np.pad(steps, (1, 2))
        was_moving = (beside[starts] > 0) & (beside[stops + 2] > 0)
        leaps = beside[stops + 1] > _LEAP * (np.quantile(usual, 0.99) if len(usual) else np.inf)
        marker[1 + np.flatnonzero(steps == 0)[np.repeat(was_moving & leaps, stops - starts)]] = np.nan


def runs(marked: np.ndarray) -> np.ndarray:
    """Where each run of True starts, and where it has stopped, [2, runs]."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).T


def in_long_gap(missing: np.ndarray, interval: float) -> np.ndarray:
    """Which of the `missing` [T] are in a run that lasts longer than `LONG_GAP`."""
    lengths, long = np.diff(runs(missing), axis=0)[0], np.zeros_like(missing)
    long[missing] = np.repeat(lengths * interval > 1.001 * LONG_GAP, lengths)
    return long


def bridged(values: np.ndarray, interval: float) -> np.ndarray:
    """Evenly sampled values [T, ...] with their short gaps filled: by a cubic, or at either end by a line."""
    filled = np.array(values.reshape(len(values), -1).T, order="C")
    for column in filled:
        missing = np.isnan(column)
        known, wanted = np.flatnonzero(~missing), np.flatnonzero(missing & ~in_long_gap(missing, interval))
        if len(known) < 4:
            continue
        inside = (known[0] < wanted) & (wanted < known[-1])
        is_near = np.maximum(known[0] - wanted, wanted - known[-1]) * interval < 1.001 * _FURTHEST
        for places, count in ((wanted[inside], 4), (wanted[is_near & ~inside], 2)):
            firsts = np.clip(np.searchsorted(known, places) - count // 2, 0, len(known) - count)
            near = known[firsts[:, None] + np.arange(count)]
            powers = (near - places[:, None])[..., None] ** np.arange(float(count))
            column[places] = np.linalg.solve(powers, column[near][..., None])[:, 0, 0]
    return filled.T.reshape(values.shape)


def first_known(values: np.ndarray) -> np.ndarray:
    """The first row of `values` [T, ...], in which what is missing is where it is first seen."""
    return np.take_along_axis(values, np.isnan(values).argmin(axis=0, keepdims=True), axis=0)[0]
