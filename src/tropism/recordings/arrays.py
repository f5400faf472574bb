"""Arrays from NumPy and MATLAB files. Nothing is unpickled."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError, mat_struct

from tropism.errors import UsageError, suggest
from tropism.recordings.conditions import spelt
from tropism.recordings.labels import CONDITION_NAMES, RATE_NAMES, TIME_NAMES, split_label
from tropism.recordings.series import Series, hertz, stamped

_DESCRIPTIONS = TIME_NAMES | RATE_NAMES | CONDITION_NAMES | {"dt"}
_FEW_SAMPLES = 10


def read_arrays(path: Path, variable: str | None, timed: bool) -> list[Series]:
    """The conditions in a .npy, .npz or .mat file, or in one variable of it."""
    try:
        content = _load(path)
    except NotImplementedError as error:
        raise UsageError(f"{path} is a MATLAB v7.3 (HDF5) file. Save it again with save(..., '-v7').") from error
    except (ValueError, OSError, EOFError, IndexError, TypeError, BadZipFile, ZlibError, MatReadError) as error:
        if "allow_pickle" in str(error) and "Object arrays" in str(error):
            raise UsageError(
                f"{path} holds Python objects, and reading those could run code. For conditions of unequal length, "
                "save one array each: np.savez(file, slow=a, fast=b)."
            ) from error
        raise UsageError(f"{path} is cut short, damaged or not a {path.suffix} file.") from error
    return conditions_in(content, path.stem, str(path), timed, variable)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".mat":
        variables = loadmat(path, struct_as_record=False)
        return {name: _from_matlab(value) for name, value in variables.items() if not name.startswith("__")}
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def _from_matlab(node: Any) -> Any:
    """Structs become dicts, and cell and struct arrays become lists."""
    if isinstance(node, mat_struct):
        return {name: _from_matlab(getattr(node, name)) for name in node._fieldnames}
    if isinstance(node, np.ndarray) and node.dtype == object:
        items = [_from_matlab(item) for item in node.ravel(order="F")]
        if len(items) == 1:
            return items[0]
        return np.concatenate(items) if items and all(_is_text(item) for item in items) else items
    return node.toarray() if hasattr(node, "toarray") else node


def _is_text(node: Any) -> bool:
    return isinstance(node, np.ndarray) and node.dtype.kind in "US"


def conditions_in(node: Any, name: str | int, where: str, timed: bool, variable: str | None = None) -> list[Series]:
    """The conditions in an array [T, C] or [K, T, C], in a list of arrays, or in named arrays.

    `name` is the node's own or, if it has none, its place in a list.
    """
    if isinstance(node, Mapping):
        return _named(node, name, where, timed, variable)
    if variable is not None:
        raise UsageError(f"{where} holds one unnamed array, so it has no variable {variable!r}.")
    if isinstance(node, list | tuple) and all(isinstance(item, Mapping) or _is_table(item) for item in node):
        parts = [conditions_in(item, k, where, timed) for k, item in enumerate(node)]
        found = [replace(one, session=str(k + 1)) if part[1:] else one for k, part in enumerate(parts) for one in part]
        heights, widths = ({series.values.shape[axis] for series in found} for axis in (0, 1))
        if len(heights) == 1 < len(widths) and all(one.times is None and not one.session for one in found):
            return [replace(series, values=series.values.T) for series in found]  # what varies must be time
        return found
    try:
        if np.iscomplexobj(node):
            raise ValueError("they are complex")
        values = np.array(node, dtype=np.float64)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{where}: {name} is not an array of real numbers ({error}).") from error
    time_first = values.ndim == 3 and values.shape[1] < min(len(values), _FEW_SAMPLES)  # as MATLAB users stack them
    if values.ndim not in (1, 2, 3) or not values.size or time_first:
        raise UsageError(
            f"{where}: {name} has shape {values.shape}. Transpose it to [time, channel] or [condition, time, channel]."
        )
    if values.ndim == 3:
        return [Series(str(k), _unpadded(block), named=False) for k, block in enumerate(values)]
    values = values.reshape(-1, 1) if values.size in values.shape else values
    return [Series(str(name), values, named=isinstance(name, str) and not name.startswith("arr_"))]  # np.savez's


def _is_table(item: Any) -> bool:
    """False for a row of a table that was written as nested lists."""
    return hasattr(item, "shape") or (isinstance(item, list | tuple) and not all(np.isscalar(x) for x in item))


def _unpadded(block: np.ndarray) -> np.ndarray:
    """Rows of NaN at the end pad a short condition."""
    return block[: max(np.flatnonzero(~np.isnan(block).all(axis=1)), default=0) + 1]


def _named(node: Mapping[Any, Any], name: str | int, where: str, timed: bool, variable: str | None) -> list[Series]:
    """Variables that describe the data are set apart. The rest are one collection, or one table a condition."""
    roles = {key: split_label(str(key))[0] for key in node}
    about = {key: node[key] for key in node if roles[key] in _DESCRIPTIONS and key != variable}
    data = {key: value for key, value in node.items() if key not in about and not _is_note(value)}
    if variable is not None:
        holders = [key for key, value in data.items() if key == variable or _has_field(value, variable)]
        if not holders:
            raise UsageError(f"{where} has no variable {variable!r}.{suggest(variable, map(str, data))}")
        data = {holders[0]: data[holders[0]]}
        if holders[0] != variable:  # a field of a struct or of a struct array
            structs = data[holders[0]] if isinstance(data[holders[0]], list) else [data[holders[0]]]
            kept = [
                {k: v for k, v in s.items() if k == variable or split_label(k)[0] in _DESCRIPTIONS} for s in structs
            ]
            data = {holders[0]: kept}
    if not data:
        raise UsageError(f"{where} holds no array of data{', only ' + ', '.join(map(str, node)) if node else ''}.")

    parts = {key: conditions_in(value, str(key), where, timed) for key, value in data.items()}
    found = [series for part in parts.values() for series in part]
    if len(parts) > 1 and (len(found) > len(parts) or set(map(str.lower, map(str, parts))) <= set("xyz")):
        raise UsageError(
            f"{where} holds several variables that could be the data: {', '.join(map(str, parts))}. "
            "Put the channels side by side in one, and choose it by writing FILE:VARIABLE."
        )
    if len({series.name for series in found}) < len(found) == len(parts):  # a struct for each, with the same fields
        found = [replace(series, name=str(key), named=True) for series, key in zip(found, parts)]
    if len(found) == 1 and str(name).isdigit():  # an element of a struct array is named by its place, not by its field
        found = [replace(found[0], name=str(name), named=isinstance(name, str))]
    for key, value in about.items():
        if roles[key] in CONDITION_NAMES:
            labels = _each(np.ravel(value), len(found), key, where, shared=False)
            found = [replace(series, name=spelt(label), named=True) for series, label in zip(found, labels)]
        elif timed:
            found = _timed(found, str(key), value, where)
    return found


def _is_note(value: Any) -> bool:
    return isinstance(value, str | int | float) or _is_text(value) or getattr(value, "size", None) == 1


def _has_field(value: Any, field: str) -> bool:
    return all(isinstance(item, Mapping) and field in item for item in (value if isinstance(value, list) else [value]))


def _each(values: Any, count: int, key: str, where: str, shared: bool = True) -> list[Any]:
    """One value for each condition, from as many or, if they may share it, from one."""
    if len(values) != count and not (shared and len(values) == 1):
        raise UsageError(f"{where} has {count} conditions, but {len(values)} entries in {key!r}.")
    return list(values) * (count // len(values))


def _timed(found: list[Series], key: str, value: Any, where: str) -> list[Series]:
    role, unit = split_label(key)
    if role not in TIME_NAMES:
        steps = np.ravel(value).astype(np.float64)
        if not (steps > 0).all():
            raise UsageError(f"{where} has a {key!r} that is not positive.")
        pairs = zip(found, _each(steps if role == "dt" else 1 / hertz(steps, unit, where), len(found), key, where))
        value, unit = [np.arange(len(series.values)) * step for series, step in pairs], unit if role == "dt" else "s"
    elif not isinstance(value, list):
        value = [np.ravel(value)] if np.size(value) in np.shape(value) else list(value)

    timed = []
    for series, stamps in zip(found, _each(value, len(found), key, where)):
        stamps, values = _unpadded(np.asarray(stamps, np.float64).reshape(-1, 1))[:, 0], series.values
        if len(stamps) == values.shape[1] != len(values):
            values = values.T
        elif len(stamps) > len(values) and len(value) < len(found):
            stamps = stamps[: len(values)]  # one clock for conditions of unequal length
        if len(stamps) != len(values):
            raise UsageError(
                f"{where} has {len(stamps)} times in {key!r}, but condition {series.name} has shape {values.shape}."
            )
        timed.append(stamped(replace(series, values=values), stamps, unit, f"{where} (condition {series.name})"))
    return timed
