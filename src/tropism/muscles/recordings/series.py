"""One condition's signals over time, and the closing of those that are one cycle."""

from dataclasses import dataclass, replace

import numpy as np

from tropism.errors import UsageError, reads_as_before
from tropism.muscles.recordings.labels import HERTZ, SECONDS

_FEWEST_SAMPLES = 4
_CLOCKS_AGREE = 0.25  # of a sample
_ON_A_SAMPLE = 1e-6  # of a step
_SEAM, _CLEARLY = 6, 4  # the samples on each side that show how a cycle closes, and by what ratio of squared errors


@dataclass(frozen=True, eq=False)
class Series:
    """Kinematics or firing rates in one condition."""

    name: str
    values: np.ndarray  # float64 [T, C]; NaN where a sample is missing
    times: np.ndarray | None = None  # seconds from the first sample, [T]; None where the file does not say
    columns: tuple[str, ...] | None = None  # as the header spells them
    named: bool = True  # False where `name` is only its place among the others
    start: float = 0.0  # the first sample's time on the file's own clock, in seconds
    session: str = ""  # which of several files, folders or structs it came from
    unit: str | None = None  # of every column, where the file gives one apart from the labels
    spikes: bool = False  # counted from spike times, and not yet smoothed
    sources: tuple[str, ...] = ()  # what the file calls the markers or the series that were read
    closed: bool = False  # a cycle whose last sample is known to be one period after its first

    @property
    def interval(self) -> float:
        """The usual time between samples, in seconds."""
        assert self.times is not None
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    def at(self, times: np.ndarray) -> np.ndarray:
        """The values at other times, [len(times), C]: on the line between two samples, if both are known. Ends hold."""
        assert self.times is not None
        places = np.interp(times, self.times, np.arange(len(self.times)))
        before, after = np.floor(places + _ON_A_SAMPLE).astype(int), np.ceil(places - _ON_A_SAMPLE).astype(int)
        values, between = self.values[before], np.flatnonzero(after > before)
        values[between] += (places - before)[between, None] * (self.values[after[between]] - values[between])
        return values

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
    repeats_first = series.closed or None
    if series.times is not None and period is not None and not series.closed:
        missing = (period - series.times[-1]) / series.interval  # samples
        if min(abs(missing), abs(missing - 1)) < _CLOCKS_AGREE:
            repeats_first = missing < 0.5
    if _repeats_first(series) if repeats_first is None else repeats_first:
        first = values[:1] if reads_as_before() else np.where(np.isnan(values[:1]), values[-1:], values[:1])
        return replace(series, values=np.concatenate([first, values[1:-1], first]), closed=not reads_as_before())
    times = None if series.times is None else np.append(series.times, series.times[-1] + series.interval)
    return replace(series, values=np.concatenate([values, values[:1]]), times=times, closed=not reads_as_before())


def seam_of(values: np.ndarray) -> np.ndarray:
    """The two last samples and the two first, in the columns that have all four."""
    seam = values.take([-2, -1, 0, 1], axis=0, mode="wrap")
    return seam if reads_as_before() else seam[:, ~np.isnan(seam).any(axis=0)]


def _repeats_first(series: Series) -> bool:
    """With samples missing at the seam, it is whichever reading lets one smooth curve pass through those about it."""
    if (seam := seam_of(series.values)).size:
        before, across, after = _lengths(np.diff(seam, axis=0))
        return across <= 0.5 * min(before, after) and not np.isnan(seam[1] - seam[2]).all()
    misfits = np.zeros(2)
    for column in series.values.T:
        if len(known := np.flatnonzero(~np.isnan(column))) >= 2 * _SEAM:
            for k, period in enumerate((len(column) - 1, len(column))):
                places, near = np.r_[known[-_SEAM:] - period, known[:_SEAM]], np.r_[known[-_SEAM:], known[:_SEAM]]
                misfits[k] += np.polyfit(places, column[near], 4, full=True)[1].sum()
    if not misfits.max() > _CLEARLY * misfits.min():
        raise UsageError(
            f"Condition {series.name} lacks samples where its cycle ends or starts, so its period could be one sample "
            "longer or shorter. Give the times at which the cycle starts and starts again, with `crop`."
        )
    return bool(misfits[0] < misfits[1])


def cycle_gap(series: Series) -> float:
    """How far a cycle ends from its start, as a share of its size. 0 if a step or two would bridge that."""
    values = series.values
    gap = _lengths(values[-1] - values[0])
    if len(values) < _FEWEST_SAMPLES or gap <= 2 * np.quantile(_lengths(np.diff(values, axis=0)), 0.9):
        return 0.0
    return float(gap / _lengths(np.fmax.reduce(values) - np.fmin.reduce(values)))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.nansum(vectors**2, axis=-1))
