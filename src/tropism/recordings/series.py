"""One condition's signals over time."""

from dataclasses import dataclass

import numpy as np

from tropism.errors import UsageError
from tropism.recordings.labels import HERTZ, SECONDS


@dataclass(frozen=True, eq=False)
class Series:
    """Kinematics or firing rates in one condition."""

    name: str
    values: np.ndarray  # float64 [T, C]
    times: np.ndarray | None = None  # seconds from the first sample, [T]; None where the file does not say
    columns: tuple[str, ...] | None = None  # as the header spells them
    named: bool = True  # False where `name` is only its place among the others

    def at(self, times: np.ndarray) -> np.ndarray:
        """The values at other times, by linear interpolation, [len(times), C]. The ends hold."""
        assert self.times is not None
        return np.stack([np.interp(times, self.times, column) for column in self.values.T], axis=1)


def hertz(rates: np.ndarray, unit: str | None, where: str) -> np.ndarray:
    """A file's sampling rates in Hz."""
    if unit is not None and unit not in HERTZ:
        raise UsageError(f"{where} gives its sampling rate in {unit!r}. Use Hz.")
    return rates * HERTZ[unit or "hz"]


def seconds(times: np.ndarray, unit: str | None, where: str) -> np.ndarray:
    """A file's time stamps as seconds from the first."""
    if unit is not None and unit not in SECONDS:
        raise UsageError(f"{where} gives time in {unit!r}. Use s or ms.")
    steps = np.diff(times)
    if not np.isfinite(times).all():
        raise UsageError(f"{where} has no time for sample {np.argmin(np.isfinite(times)) + 1}.")
    if (steps <= 0).any():
        k = int(np.argmax(steps <= 0))
        raise UsageError(
            f"{where} goes from time {times[k]:g} to {times[k + 1]:g} at sample {k + 2}, but time must rise. "
            "If a new condition starts there, add a `condition` column."
        )
    if unit is None and len(steps) and np.median(steps) >= 1:
        raise UsageError(
            f"{where} has time steps of {np.median(steps):g}, which could be seconds, milliseconds or frames. "
            "Name them `time_s` or `time_ms`, or give the sampling rate."
        )
    return (times - times[0]) * SECONDS[unit or "s"]
