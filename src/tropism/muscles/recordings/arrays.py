"""Arrays from NumPy and MATLAB files. Nothing is unpickled."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError, mat_struct, matfile_version

from tropism.errors import UsageError, reads_as_before, require
from tropism.muscles.recordings.columns import assign, by_column, in_frames, select_columns, series_of
from tropism.muscles.recordings.conditions import spelt
from tropism.muscles.recordings.gaps import hide_zeros
from tropism.muscles.recordings.labels import METRES, SECONDS, TIME_NAMES, role_of, split_label
from tropism.muscles.recordings.old_guesses import turned_if_ragged
from tropism.muscles.recordings.preparing import mean_of_known
from tropism.muscles.recordings.reading import DIMENSIONS, Layout
from tropism.muscles.recordings.series import Series, hertz, unpadded, with_times
from tropism.muscles.recordings.variables import counts_frames, describes, narrowed, relabelled, side_by_side

_FEW_SAMPLES = 10
_FROM_FILE = "from_file"  # marks a table's DataFrame, whose header is always read
_OBJECTS = "__function_workspace__"  # where SciPy leaves strings, durations and tables unread
_HDF5 = 2  # the major version in the header of a -v7.3 file


def read_arrays(path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """The conditions in a .npy, .npz or .mat file, or in one variable of it."""
    try:
        content = _load(path)
    except UsageError:
        raise
    except (ValueError, OSError, EOFError, IndexError, TypeError, BadZipFile, ZlibError, MatReadError) as error:
        if "allow_pickle" in str(error) and "Object arrays" in str(error):
            raise UsageError(
                f"{path} holds Python objects, and reading those could run code. For conditions of unequal length, "
                "save one array each: np.savez(file, slow=a, fast=b)."
            ) from error
        raise UsageError(f"{path} is cut short, damaged or not a {path.suffix} file.") from error
    return conditions_in(content, path.stem, str(path), layout, variable)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".mat":
        return _load_matlab(path)
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def conditions_in(node: Any, name: str | int, where: str, layout: Layout, variable: str | None = None) -> list[Series]:
    """The conditions in an array [T, C] or [K, T, C], in a list of arrays, or in named arrays.

    `name` is the node's own or, if it has none, its place in a list.
    """
    node = relabelled(node, layout.reading, where)
    node = node if variable is None else narrowed(node, variable, where)
    found = _conditions(side_by_side(node, layout.reading, where), name, where, layout)
    found = [one for old in found for one in ([old] if old.columns else select_columns(old, layout.by_place(), where))]
    if layout.one_axis and len(found) == 1 and found[0].values.shape[1] > 1:
        return by_column(found[0], layout, where)
    return found


def _conditions(node: Any, name: str | int, where: str, layout: Layout) -> list[Series]:
    named = isinstance(name, str) and not name.startswith("arr_")  # np.savez's
    if isinstance(node, Series):
        return [replace(node, name=str(name), named=named)]
    if isinstance(node, Mapping):
        return _named(node, name, where, layout)
    if hasattr(node, "columns") and (layout.reading.columns or layout.reading.ignore or _has_header(node)):
        return _data_frame(node, str(name), where, layout)
    if isinstance(node, list | tuple) and all(isinstance(item, Mapping) or _is_table(item) for item in node):
        parts = [_conditions(item, k, where, layout) for k, item in enumerate(node)]
        found = [replace(one, session=str(k + 1)) if part[1:] else one for k, part in enumerate(parts) for one in part]
        return turned_if_ragged(found, layout.reading) if reads_as_before() else found
    try:
        if np.iscomplexobj(node) or _is_clock(node):
            raise ValueError(
                "they are complex" if np.iscomplexobj(node) else "if it is the time, set columns={time: NAME}"
            )
        values = np.ma.array(node, dtype=np.float64, copy=True).filled(np.nan)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{where}: {name} is not an array of real numbers ({error}).") from error
    values = _in_order(values, layout, f"{where}: {name}")
    if values.ndim == 3:
        return [Series(str(k), unpadded(block), named=False) for k, block in enumerate(values)]
    if (index := _index_of(node)) and len(index) == len(values) and not _names_its_time(layout):
        values = in_frames(values, np.array(index), str(node.index.name), f"{where}: {name}", is_index=True)
    series, places = Series(str(name), values, named=named), layout.by_place().reading
    if layout.one_axis and values.shape[1] > 1 and not (places.columns or places.ignore):
        return by_column(series, layout, where)  # before any variable of names or rates is matched to them
    return [series]


def _in_order(values: np.ndarray, layout: Layout, what: str) -> np.ndarray:
    """An array as [time, channel] or [condition, time, channel]."""
    order, vector = layout.reading.transpose, values.ndim in (1, 2) and values.size in values.shape
    if isinstance(order, tuple) and values.size and not vector:
        if len(order) != values.ndim:
            raise UsageError(f"{what} has shape {values.shape}, and `transpose` names {len(order)} dimensions.")
        values = values.reshape(values.shape + (1,) * (4 - len(order)))
        trials = np.moveaxis(values, range(len(order)), [DIMENSIONS.index(d) for d in order])
        for trial, condition in np.ndindex(trials.shape[:2]) if layout.markers and len(trials) > 1 else ():
            hide_zeros(trials[trial, condition])
        values = mean_of_known(trials)
        return values if "condition" in order else values[0]
    time_first = order is None and values.ndim == 3 and values.shape[1] < min(len(values), _FEW_SAMPLES)  # as in MATLAB
    if values.ndim not in (1, 2, 3) or not values.size or time_first:
        raise UsageError(
            f"{what} has shape {values.shape}, not [time, channel] or [condition, time, channel]. Name its dimensions "
            "in order, as in transpose=time,channel,condition."
        )
    return values.reshape(-1, 1) if vector else np.swapaxes(values, -1, -2) if order else values


def _has_header(frame: Any) -> bool:
    """A DataFrame in Python is only an array, unless its labels say what some column is."""
    labels = [] if reads_as_before() else [str(label) for label in frame.columns]
    has_axes = any(split_label(label)[0].split("_")[-1] in ("x", "y", "z") for label in labels)
    return _FROM_FILE in frame.attrs or has_axes or any(map(role_of, labels))


def _data_frame(frame: Any, name: str, where: str, layout: Layout) -> list[Series]:
    """A MATLAB table or a pandas DataFrame, read as a CSV file would be."""
    labels = [str(label) for label in frame.columns]
    columns = assign(labels, frame.shape[1], layout, where)
    values = np.empty((len(frame), len(columns.numeric)))
    for place, k in enumerate(columns.numeric):
        column = frame.iloc[:, k]
        if k == columns.roles.get("time") and _is_clock(column):
            column, columns.labels[k] = _seconds(column), "time_s"
        elif column.dtype.kind not in "biuf":
            raise UsageError(f"{where} has a column {labels[k]!r} that is not numbers. Leave it out with `ignore`.")
        values[:, place] = column
    if (index := _index_of(frame)) and columns.frame is None and "time" not in columns.roles:
        columns = columns._replace(labels=[*columns.labels, str(frame.index.name)], frame=len(labels), indexed=True)

    def names_in(column: int) -> list[str]:
        if column == len(labels):
            return index
        return [spelt(np.ravel(label)[0]) for label in frame.iloc[:, column]]

    return series_of(values, name, names_in, columns, layout, where)


def _index_of(node: Any) -> list[str]:
    """The numbers or times that label a DataFrame's rows, which show any that were dropped."""
    if not hasattr(node, "iloc") or reads_as_before() or not len(node):
        return []
    index = _seconds(node.index) if _is_clock(node.index) else np.asarray(node.index)
    return list(map(str, index.tolist())) if index.dtype.kind in "iuf" else []


def _names_its_time(layout: Layout) -> bool:
    return any(role_of(label) == "time" for label, _ in layout.reading.labelled_columns)


def _is_clock(value: Any) -> bool:
    """Whether it holds durations or dates, which have a unit of their own whatever they are called."""
    return getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")


def _seconds(value: Any) -> np.ndarray:
    """Dates count from the first."""
    value = np.asarray(value)
    value = value - value.flat[0] if value.dtype.kind == "M" else value
    return value.astype("timedelta64[ns]") / np.timedelta64(1, "s")


def _is_table(item: Any) -> bool:
    """False for a row of a table that was written as nested lists."""
    return hasattr(item, "shape") or (isinstance(item, list | tuple) and not all(np.isscalar(x) for x in item))


def _named(node: Mapping[Any, Any], name: str | int, where: str, layout: Layout) -> list[Series]:
    """Variables that describe the data are set apart. The rest are one collection, or one table a condition."""
    tables = {key for key, value in node.items() if _FROM_FILE in getattr(value, "attrs", ())}  # often called T
    about = {key: value for key, value in node.items() if describes(key) and key not in tables}
    data = {key: value for key, value in node.items() if key not in about and not _is_note(value)}
    frames = {key: data.pop(key) for key in list(data) if counts_frames(key, data[key]) and len(data) > 1}
    if not data:
        raise UsageError(f"{where} holds no array of data{', only ' + ', '.join(map(str, node)) if node else ''}.")

    parts = {key: _conditions(value, str(key), where, layout) for key, value in data.items()}
    found = [series for part in parts.values() for series in part]
    are_sessions = all(isinstance(data[key], Mapping) and len(part) > 1 for key, part in parts.items())
    if len(parts) > 1 and layout.reading.allows_sessions and are_sessions:
        found = [replace(series, session=str(key)) for key, part in parts.items() for series in part]
    elif len(parts) > 1 and (len(found) > len(parts) or set(map(str.lower, map(str, parts))) <= set("xyz")):
        raise UsageError(
            f"{where} holds several variables that could be the data: {', '.join(map(str, parts))}. "
            "Choose one by writing FILE:VARIABLE, name vectors with `columns`, or leave some out with `ignore`. "
            "If each is a session, set `neurons` or `repeats`."
        )
    if len({series.name for series in found}) < len(found) == len(parts):  # a struct for each, with the same fields
        found = [replace(series, name=str(key), named=True) for series, key in zip(found, parts)]
    if len(found) == 1 and str(name).isdigit():  # an element of a struct array is named by its place, not by its field
        found = [replace(found[0], name=str(name), named=isinstance(name, str))]
    for key, value in about.items():
        if role_of(str(key)) == "condition":
            labels = _each(np.ravel(value), len(found), key, where, shared=False)
            found = [replace(series, name=spelt(label), named=True) for series, label in zip(found, labels)]
    clocks = {str(key): value for key, value in about.items() if role_of(str(key)) != "condition"}
    if frames and not (_names_its_time(layout) or "time" in map(role_of, clocks)):
        key, numbers = next(iter(frames.items()))
        each = numbers if isinstance(numbers, list) and len(numbers) == len(found) else [numbers] * len(found)
        found = [_numbered(series, own, str(key), where) for series, own in zip(found, each)]
    return _on_one_clock(found, clocks, where, layout)


def _numbered(series: Series, numbers: Any, key: str, where: str) -> Series:
    """With NaN for the frames that were dropped, if there is a number for each sample and it has no times yet."""
    if series.times is not None or isinstance(numbers, list) or numbers.size != len(series.values):
        return series
    at = f"{where} (condition {series.name})"
    return replace(series, values=in_frames(series.values, numbers.ravel().astype(str), key, at))


def _on_one_clock(found: list[Series], clocks: dict[str, Any], where: str, layout: Layout) -> list[Series]:
    """Times come before a sampling rate, and a struct's own rate before the file's."""
    may_turn, stamps = layout.reading.transpose is None, [key for key in clocks if role_of(key) == "time"]
    if reads_as_before():  # the last one held
        for key in clocks if layout.timed else ():
            found = _timed(found, key, clocks[key], where, may_turn)
        return found
    if not layout.timed:
        return [_with_ticks(series, clocks[stamps[0]], k) for k, series in enumerate(found)] if stamps else found
    keys = stamps or [key for key in clocks if any(series.times is None for series in found)]
    if not keys:
        return found
    first, *others = (_timed(found, key, clocks[key], where, may_turn) for key in keys)
    for key, other in zip(keys[1:], others):
        if not np.allclose([one.interval for one in first], [one.interval for one in other], rtol=1e-3):
            raise UsageError(f"{where} has both {keys[0]!r} and {key!r}, which disagree. Leave one out with `ignore`.")
    return [new if stamps or old.times is None else old for old, new in zip(found, first)]


def _with_ticks(series: Series, clock: Any, place: int) -> Series:
    """With the clock that `rate` overrules, or with its own of a list of them, if that has a tick for each sample."""
    if isinstance(clock, list) and place < len(clock) and np.ndim(clock[place]):
        clock = clock[place]
    if not isinstance(clock, np.ndarray) or clock.dtype.kind not in "iufmM" or clock.size != len(series.values):
        return series
    return replace(series, times=(_seconds(clock) if _is_clock(clock) else clock.astype(np.float64)).ravel())


def _is_note(value: Any) -> bool:
    return isinstance(value, str | int | float) or _is_text(value) or getattr(value, "size", None) == 1


def _each(values: Any, count: int, key: str, where: str, shared: bool = True) -> list[Any]:
    """One value for each condition, from as many or, if they may share it, from one."""
    if len(values) != count and not (shared and len(values) == 1):
        raise UsageError(f"{where} has {count} conditions, but {len(values)} entries in {key!r}.")
    return list(values) * (count // len(values))


def _timed(found: list[Series], key: str, value: Any, where: str, may_turn: bool) -> list[Series]:
    role, unit = split_label(key)
    if _is_clock(value) or (isinstance(value, list) and all(map(_is_clock, value))):
        value, unit = list(map(_seconds, value)) if isinstance(value, list) else _seconds(value), "s"
    if role not in TIME_NAMES:
        steps = np.ravel(value).astype(np.float64)
        if not (steps > 0).all():
            raise UsageError(f"{where} has a {key!r} that is not positive.")
        pairs = zip(found, _each(steps if role == "dt" else 1 / hertz(steps, unit, where), len(found), key, where))
        value, unit = [np.arange(len(series.values)) * step for series, step in pairs], unit if role == "dt" else "s"
    elif not isinstance(value, list):
        value = [np.ravel(value)] if np.size(value) in np.shape(value) else list(value)
        if len(value) not in (1, len(found)) and len(value[0]) == len(found):  # a column for each condition
            value = list(np.transpose(value))

    timed = []
    for series, stamps in zip(found, _each(value, len(found), key, where)):
        stamps, values = unpadded(np.asarray(stamps, np.float64).reshape(-1, 1))[:, 0], series.values
        if may_turn and len(stamps) == values.shape[1] != len(values):
            values = values.T
        elif len(stamps) > len(values) and len(value) < len(found):
            stamps = stamps[: len(values)]  # one clock for conditions of unequal length
        if len(stamps) != len(values):
            raise UsageError(
                f"{where} has {len(stamps)} times in {key!r}, but condition {series.name} has shape {values.shape}. "
                "Check `transpose`."
            )
        timed.append(with_times(replace(series, values=values), stamps, unit, f"{where} (condition {series.name})"))
    return timed


def _load_matlab(path: Path) -> dict[str, Any]:
    """The variables as dicts, lists and arrays, the same whichever version saved them."""
    variables = None if matfile_version(path)[0] == _HDF5 else loadmat(path, struct_as_record=False)
    if variables is None or (_OBJECTS in variables and not reads_as_before()):
        matio = require("matio", "recordings")
        try:
            variables = matio.load_from_mat(path, add_table_attrs=True)
        except Exception as error:  # h5py and the reader raise many kinds
            raise UsageError(f"{path} is cut short, or not as MATLAB saves with -v7 or -v7.3: {error}") from error
    return {name: _plain(value) for name, value in variables.items() if not name.startswith("__")}


def _plain(node: Any) -> Any:
    """Structs become dicts, and cell and struct arrays become lists. So does a table with an array in each row."""
    if isinstance(node, mat_struct):
        return {name: _plain(getattr(node, name)) for name in node._fieldnames}
    if isinstance(node, Mapping):
        return {name: _plain(value) for name, value in node.items()}
    if hasattr(node, "columns"):
        rows = node.to_dict("records") if any(np.size(cell) > 1 for cell in node.head(1).to_numpy().flat) else None
        if len(units := node.attrs.get("VariableUnits", node.attrs.get("varUnits", ()))) == len(node.columns):
            node.columns = [f"{name} ({unit})" if unit in METRES | SECONDS else name for name, unit in zip(node, units)]
        if _is_clock(node.index):  # a timetable
            node = node.assign(time_s=_seconds(node.index))
        node.attrs[_FROM_FILE] = True
        return node if rows is None else [_plain(row) for row in rows]
    if type(node).__module__.startswith("matio"):  # objects, functions and empty places hold no data
        return ""
    if hasattr(node, "toarray"):
        return node.toarray()
    if not isinstance(node, np.ndarray):
        return node
    if node.dtype.kind == "T":  # MATLAB's string
        return np.array(node.ravel(order="F").tolist(), str)
    items: list[Any]
    if node.dtype.names and type(node) is np.ndarray:
        items = [{name: _plain(item[name]) for name in node.dtype.names} for item in node.ravel(order="F")]
    elif node.dtype == object:
        items = [_plain(item) for item in node.ravel(order="F")]
    else:
        return node
    if len(items) == 1:
        return items[0]
    return np.concatenate(items) if items and all(_is_text(item) for item in items) else items


def _is_text(node: Any) -> bool:
    return isinstance(node, np.ndarray) and node.dtype.kind in "US"
