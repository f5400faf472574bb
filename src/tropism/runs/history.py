"""A run's reports so far, for a run that has no folder to read them from."""

import math
from array import array
from collections.abc import Mapping
from typing import Any

from tropism.runs.logs import merged


class History:
    """A long run has a million reports, so each is kept as packed numbers beside a shared tuple of names."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._rows: list[tuple[str, ...]] = []
        self._values = array("d")

    def log(self, values: Mapping[str, float]) -> None:
        names = tuple(values)
        self._rows.append(self._names.setdefault(names, names))
        self._values.extend(values.values())

    def read(self) -> list[dict[str, Any]]:
        """What `read_metrics` would give."""
        values, rows = iter(self._values), []
        for names in self._rows:
            row = {name: value for name, value in zip(names, values) if math.isfinite(value)}
            rows.append(row | {name: int(row[name]) for name in ("steps", "episodes") if name in row})
        return merged(rows)
