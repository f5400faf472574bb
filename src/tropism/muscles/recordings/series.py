"""One condition's signals over time, and the closing of those that are one cycle."""

from dataclasses import dataclass, replace

import numpy as np

from tropism.errors import UsageError
from tropism.muscles.recordings.labels import HERTZ, SECONDS

_FEWEST_SAMPLES = 4
_CLOCKS_AGREE = 0.25  # of a sample


@dataclass(frozen=True, eq=False)
class Series:
    """Kinematics or firing rates in one condition."""

    name: str
    values: np.ndarray  # float64 [T, C]
    times: np.ndarray | None = None  # seconds from the first sample, [T]; None where the file does not say
    columns: tuple[str, ...] | None = None  # as the header spells them
    named: bool = True  # False where `name` is only its place among the others
    start: float = 0.0  # the first sample's time on the file's own clock, in seconds
    session: str = ""  # which of several files, folders or structs it came from
    unit: str | None = None  # of every column, where the file gives one apart from the labels
    spikes: bool = False  # counted from spike times, and not yet smoothed

    @property
    def interval(self) -> float:
        """The usual time between samples, in seconds."""
        assert self.times is not None
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    def at(self, times: np.ndarray) -> np.ndarray:
        """The values at other times, by linear interpolation, [len(times), C]. The ends hold."""
        assert self.times is not None
        return np.stack([np.interp(times, self.times, column) for column in self.values.T], axis=1)

    def at_shares(self, shares: np.ndarray) -> np.ndarray:
        """The values at shares of the way from the first sample, 0, to the last, 1."""
        times = np.arange(len(self.values), dtype=np.float64) if self.times is None else self.times
        return replace(self, times=times).at(shares * times[-1])


def unpadded(block: np.ndarray) -> np.ndarray:
    """Rows of NaN at the end pad a short condition."""
    return block[: max(np.flatnonzero(~np.isnan(block).all(axis=1)), default=0) + 1]


def hertz(rates: np.ndarray, unit: str | None, where: str) -> np.ndarray:
    """A file's sampling rates in Hz."""
    if unit is not None and unit not in HERTZ:
        raise UsageError(f"{where} gives its sampling rate in {unit!r}. Use Hz.")
    return rates * HERTZ[unit or "hz"]


def with_times(series: Series, times: np.ndarray, unit: str | None, where: str) -> Series:
    """The series on the clock of a file's time stamps."""
    if unit is not None and unit not in SECONDS:
        raise UsageError(f"{where} gives time in {unit!r}. Say which it is with columns={{time_s: NAME}} or time_ms.")
    steps = np.diff(times)
    if not np.isfinite(times).all():
        raise UsageError(f"{where} has no time for sample {np.argmin(np.isfinite(times)) + 1}.")
    if (steps <= 0).any():
        k = int(np.argmax(steps <= 0))
        raise UsageError(
            f"{where} goes from time {times[k]:g} to {times[k + 1]:g} at sample {k + 2}, but time must rise. "
            "If a new condition starts there, add a `condition` column, or name it with columns={condition: NAME}."
        )
    if unit is None and len(steps) and np.median(steps) >= 1:
        raise UsageError(
            f"{where} has time steps of {np.median(steps):g}, which could be seconds, milliseconds or frames. "
            "Name them `time_s` or `time_ms`, say so with columns={time_ms: NAME}, or give the sampling rate."
        )
    seconds = SECONDS[unit or "s"]
    return replace(series, times=(times - times[0]) * seconds, start=times[0] * seconds)


def close_cycle(series: Series, period: float | None = None) -> Series:
    """The cycle with a last sample that is its first, one period later.

    The file's own last sample is taken for that one if it comes at the `period` that is expected, in seconds. Where
    that does not settle it, it is if it lies nearer to the first than half a step.
    """
    values = series.values
    if len(values) < _FEWEST_SAMPLES:
        raise UsageError(
            f"Condition {series.name} has {len(values)} samples, too few for a cycle. If time runs along the rows of "
            "its file, set transpose=true."
        )
    steps = _lengths(np.diff(values, axis=0))
    repeats_first = _lengths(values[-1] - values[0]) <= 0.5 * min(steps[0], steps[-1])
    repeats_first &= not np.isnan(values[-1] - values[0]).all()
    if series.times is not None and period is not None:
        missing = (period - series.times[-1]) / series.interval  # samples
        if min(abs(missing), abs(missing - 1)) < _CLOCKS_AGREE:
            repeats_first = missing < 0.5
    if repeats_first:
        return replace(series, values=np.concatenate([values[:-1], values[:1]]))
    times = None if series.times is None else np.append(series.times, series.times[-1] + series.interval)
    return replace(series, values=np.concatenate([values, values[:1]]), times=times)


def cycle_gap(series: Series) -> float:
    """How far a cycle ends from its start, as a share of its size. 0 if a step or two would bridge that."""
    values = series.values
    gap = _lengths(values[-1] - values[0])
    if len(values) < _FEWEST_SAMPLES or gap <= 2 * np.quantile(_lengths(np.diff(values, axis=0)), 0.9):
        return 0.0
    return float(gap / _lengths(np.fmax.reduce(values) - np.fmin.reduce(values)))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.nansum(vectors**2, axis=-1))
