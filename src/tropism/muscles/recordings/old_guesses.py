"""The guesses at a table's layout that are now refused. A run from before format 3 is still read by them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tropism.muscles.recordings.reading import Reading
from tropism.muscles.recordings.series import Series


def first_rising(values: np.ndarray, conditions: Iterable[list[int]], columns: Sequence[int]) -> int | None:
    """Of the columns that are labelled as some kind of time, the clock is the first that rises in every condition."""
    blocks = [values[rows] for rows in conditions]
    return next((k for j, k in enumerate(columns) if all((np.diff(block[:, j]) > 0).all() for block in blocks)), None)


def turned_if_ragged(found: list[Series], reading: Reading) -> list[Series]:
    """In a list of arrays of one height and several widths, what varies is time."""
    heights, widths = ({series.values.shape[axis] for series in found} for axis in (0, 1))
    unsaid = reading.transpose is None and not (reading.columns or reading.allows_sessions)
    if unsaid and len(heights) == 1 < len(widths) and all(one.times is None and not one.session for one in found):
        return [replace(series, values=series.values.T) for series in found]
    return found


def turned_if_wide(series: Series, markers: int, reading: Reading) -> Series:
    """Kinematics with more columns than rows, and than the markers have axes, have time along their rows."""
    rows, columns = series.values.shape
    if not rows < columns > 3 * markers or series.columns or reading.transpose is not None or reading.crop:
        return series
    times = None if series.times is None else (series.times[1] if rows > 1 else np.nan) * np.arange(columns)
    return replace(series, values=series.values.T, times=times)
