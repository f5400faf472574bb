"""One condition's signals over time, and what the labels in a file mean."""

import re
from dataclasses import dataclass

import numpy as np

from tropism.errors import UsageError

SECONDS = {"s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "ms": 1e-3, "msec": 1e-3, "milliseconds": 1e-3}
METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3}
TIME_NAMES = {"t", "time", "times", "timestamp"}
RATE_NAMES = {"rate", "fs", "sample_rate", "sampling_rate", "samplerate", "samplingrate"}
CONDITION_NAMES = {"condition", "conditions", "cond"}


@dataclass(frozen=True, eq=False)
class Series:
    """Kinematics or firing rates in one condition."""

    name: str
    values: np.ndarray  # float64 [T, C]
    times: np.ndarray | None = None  # seconds from the first sample, [T]; None where the file does not say
    columns: tuple[str, ...] | None = None  # as the header spells them

    def at(self, times: np.ndarray) -> np.ndarray:
        """The values at other times, by linear interpolation, [len(times), C]. The ends hold."""
        assert self.times is not None
        return np.stack([np.interp(times, self.times, column) for column in self.values.T], axis=1)


def split_label(label: str) -> tuple[str, str | None]:
    """A label as a plain name and a unit: "Hand X (cm)", "hand.x [cm]" and "hand_x_cm" give ("hand_x", "cm")."""
    bracketed = re.fullmatch(r"(.+?)\s*[(\[]\s*(.+?)\s*[)\]]", label.strip().lower())
    words = re.findall(r"[^\W_]+", bracketed[1] if bracketed else label.lower())
    if bracketed:
        return "_".join(words), bracketed[2]
    if len(words) > 1 and words[-1] in {*SECONDS, *METRES, "hz"}:
        return "_".join(words[:-1]), words[-1]
    return "_".join(words), None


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
