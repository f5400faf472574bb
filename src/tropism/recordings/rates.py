"""Recorded firing rates, matched to a task's conditions and put on its clock."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.recordings import Series, read_series


def read_rates(source: Any, rate: Any, steps: Mapping[str, int], dt: float | None) -> dict[str, np.ndarray]:
    """Rates [T, N] at each step of the conditions that `source` covers. `steps` gives T for each condition's name."""
    found = read_series(source, rate)
    return {name: _on_clock(series, name, steps[name], dt) for name, series in zip(_matched(found, list(steps)), found)}


def _matched(found: list[Series], conditions: list[str]) -> list[str]:
    """By name if every name is known, and otherwise by order."""
    names = [series.name for series in found]
    numbered = names == [str(k) for k in range(len(names))]  # as an array's are, for want of names
    if all(name in conditions for name in names):
        return names
    contradicted = any(name in conditions and name != other for name, other in zip(names, conditions))
    if len(names) == len(conditions) and (numbered or not contradicted):
        return conditions
    raise UsageError(
        f"The rates have {len(names)} conditions ({', '.join(names[:12])}), and the task has {len(conditions)} "
        f"({', '.join(conditions[:12])}). Use the task's names, or give one for each, in its order."
    )


def _on_clock(series: Series, name: str, steps: int, dt: float | None) -> np.ndarray:
    samples, neurons = series.values.shape
    turned = " If neurons are its rows, transpose it." if series.columns is None and neurons >= steps else ""
    if series.times is None or dt is None:
        if samples not in (steps, steps + 1):  # kinematics have a sample after the last step too
            advice = "Give the sampling rate, or a `time` column." if dt else "Give one sample for each step."
            raise UsageError(
                f"Condition {name} has {steps} steps, but its rates have {samples} samples of {neurons} neurons. "
                f"{advice}{turned}"
            )
        return series.values[:steps]
    slack = 1.5 * max(dt, series.times[-1] / max(samples - 1, 1))
    if samples < 2 or abs(series.times[-1] - steps * dt) > slack:
        raise UsageError(
            f"Condition {name} lasts {steps * dt:g} s, but its rates last {series.times[-1]:g} s ({samples} samples of "
            f"{neurons} neurons). Check the sampling rate, and cut the rates to the movement.{turned}"
        )
    return series.at(dt * np.arange(steps))
