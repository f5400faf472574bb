"""Kinematics and firing rates, read from the files that people keep them in."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.recordings.arrays import conditions_in, read_arrays
from tropism.recordings.conditions import for_each_condition
from tropism.recordings.labels import split_label
from tropism.recordings.series import Series
from tropism.recordings.text import read_text

__all__ = ["SamplingRate", "Series", "is_files", "read_series"]

SamplingRate = float | Sequence[float] | Mapping[Any, float] | None

_ARRAYS = (".npy", ".npz", ".mat")
_TEXT = (".csv", ".tsv", ".txt")


def is_files(source: Any) -> bool:
    """Whether `source` is a path or a list of paths, and not the data themselves."""
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def read_series(source: Any, rate: SamplingRate = None) -> list[Series]:
    """One series for each condition in `source`, all with the same channels.

    `source` is a file, "FILE:VARIABLE", a folder or list of files, or arrays as a .npz file would hold them.
    `rate`, in Hz, takes the place of any times in the source. It is one number, or one for each condition: by name,
    or in the source's order.
    """
    timed = rate is None
    if isinstance(source, str | os.PathLike):
        where, found = str(source), _read(str(source), timed)
    elif is_files(source):
        where, found = "The list of files", [series for item in source for series in _read(str(item), timed)]
    else:
        where, found = "The data", conditions_in(source, 0, "The data", timed)
    if not found:
        raise UsageError(f"{where} holds no conditions.")
    _check_channels(found, where)
    if twice := [name for name, count in Counter(series.name for series in found).items() if count > 1]:
        raise UsageError(f"{where} has more than one condition named {twice[0]!r}.")
    for series in found:
        if np.isinf(series.values).any():
            raise UsageError(f"{where} has an infinite value in condition {series.name}.")
    if rate is None:
        return found
    if isinstance(rate, Mapping):
        rate = for_each_condition(rate, (series.name for series in found), "rate")
    rates = np.ravel(rate).astype(np.float64)
    if len(rates) not in (1, len(found)) or not (np.isfinite(rates) & (rates > 0)).all():
        raise UsageError(f"Give one positive sampling rate, or one for each of {len(found)} conditions, not {rate}.")
    pairs = zip(found, np.broadcast_to(rates, len(found)))
    return [replace(series, times=np.arange(len(series.values)) / hertz) for series, hertz in pairs]


def _read(text: str, timed: bool) -> list[Series]:
    path, variable = Path(text).expanduser(), None
    if not path.exists() and (chosen := re.fullmatch(r"(.+\.\w+):(\w+)", text)):
        path, variable = Path(chosen[1]).expanduser(), chosen[2]
    if path.is_dir():
        files = [file for file in path.iterdir() if file.suffix.lower() in _ARRAYS + _TEXT and file.name[0] != "."]
        return [series for file in sorted(files, key=_natural_order) for series in _read(str(file), timed)]
    if not path.is_file():
        raise UsageError(f"There is no file at {path.absolute()}.")
    if path.suffix.lower() not in _ARRAYS:
        return read_text(path, timed)
    found = read_arrays(path, variable, timed)
    return [replace(found[0], name=path.stem, named=True)] if len(found) == 1 else found


def _natural_order(file: Path) -> list[Any]:
    """Sorts reach2 before reach10."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", file.name))]


def _check_channels(found: list[Series], where: str) -> None:
    if len({series.values.shape[1] for series in found}) > 1:
        listed = ", ".join(f"{series.name} {series.values.shape}" for series in found[:8])
        raise UsageError(
            f"{where} has conditions with different numbers of channels: {listed}. "
            "If only one of these is the data, choose it by writing FILE:VARIABLE."
        )
    if len({tuple(map(split_label, series.columns)) for series in found if series.columns}) > 1:
        raise UsageError(f"{where} has conditions with different columns. Give them the same ones, in the same order.")
