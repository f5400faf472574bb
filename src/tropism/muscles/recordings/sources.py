"""From what a user names, be it files, folders or arrays, to the reader of each format."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tropism.errors import UsageError, reads_as_before
from tropism.muscles.recordings.arrays import conditions_in, read_arrays
from tropism.muscles.recordings.conditions import spelt
from tropism.muscles.recordings.marker_binary import c3d_capture, deeplabcut_capture
from tropism.muscles.recordings.markers import read_markers
from tropism.muscles.recordings.nwb import read_nwb
from tropism.muscles.recordings.reading import Layout
from tropism.muscles.recordings.series import Series
from tropism.muscles.recordings.text import read_text
from tropism.settings.locations import split_variable

_ARRAYS = (".npy", ".npz", ".mat")
_TEXT = (".csv", ".tsv", ".txt")
_CAPTURES = {".c3d": c3d_capture, ".h5": deeplabcut_capture}
_LARGE = 10**7  # bytes


def is_files(source: Any) -> bool:
    """Whether `source` is a path, or a list or dict of paths, and not the data themselves."""
    if isinstance(source, Mapping | list | tuple):
        return all(map(is_files, source.values() if isinstance(source, Mapping) else source))
    return isinstance(source, str | os.PathLike)


def described(source: Any) -> str:
    """What a message calls the source."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    return "The list of files" if is_files(source) else "The data"


def large_file(source: Any) -> tuple[str, int, int] | None:
    """What tells this version of it from any other, if `source` is one file that is slow to read."""
    if isinstance(source, str | os.PathLike) and (path := Path(split_variable(str(source))[0]).expanduser()).is_file():
        status = path.stat()
        return (str(path.resolve()), status.st_mtime_ns, status.st_size) if status.st_size >= _LARGE else None
    return None


def gather(source: Any, layout: Layout) -> list[Series]:
    """Every series in `source`. Each entry of a list, a dict or a folder is a session."""
    if not is_files(source):
        name = "" if isinstance(source, Mapping) and not reads_as_before() else 0  # a lone key is a name too
        return conditions_in(source, name, "The data", layout)
    if isinstance(source, Mapping):
        parts = {spelt(key): gather(item, layout) for key, item in source.items()}
        return _in_sessions(
            {key: [replace(part[0], name=key, named=True)] if len(part) == 1 else part for key, part in parts.items()}
        )
    if isinstance(source, list | tuple):
        return _in_sessions({name: gather(item, layout) for name, item in zip(_session_names(source), source)})
    text, variable = split_variable(str(source))
    path = Path(text).expanduser()
    if path.is_dir():
        return gather([f"{entry}:{variable}" if variable else entry for entry in _entries(path, layout)], layout)
    if not path.is_file():
        raise UsageError(f"There is no file at {path.absolute()}.")
    suffix = path.suffix.lower()
    if suffix == ".nwb":
        return read_nwb(path, variable, layout)
    if layout.reading.align is not None:
        raise UsageError(f"`align` names a column of an NWB file's trials, and {path} is not one. Use `crop` alone.")
    if suffix in (*_CAPTURES, ".trc") and not layout.markers:
        raise UsageError(f"A {suffix} file is read for its markers alone, so {path} cannot give rates or EMG.")
    if suffix in _CAPTURES:
        return read_markers(_CAPTURES[suffix](path), path, variable, layout)
    if suffix not in _ARRAYS:
        return read_text(path, variable, layout)
    found = read_arrays(path, variable, layout)
    return [replace(found[0], name=path.stem, named=True)] if len(found) == 1 else found


def _in_sessions(parts: Mapping[str, list[Series]]) -> list[Series]:
    if len(parts) == 1:  # a list of one folder is that folder
        return next(iter(parts.values()))
    return [replace(series, session=name) for name, part in parts.items() for series in part]


def _session_names(items: list[Any] | tuple[Any, ...]) -> list[str]:
    """The files' names. Where those are not all different: their folders', their variables', or else their places."""
    if all(isinstance(item, str | os.PathLike) for item in items):
        paths = [(Path(text), variable or "") for text, variable in (split_variable(str(item)) for item in items)]
        for names in zip(*((path.stem, path.parent.name, variable) for path, variable in paths)):
            if len(set(names)) == len(items):
                return list(names)
    return [str(k + 1) for k in range(len(items))]


def _entries(folder: Path, layout: Layout) -> list[Path]:
    """A folder's recordings; if it has none, its NWB files; or else its folders. reach2 comes before reach10."""
    visible = [entry for entry in folder.iterdir() if entry.name[0] != "."]
    files = [entry for entry in visible if entry.suffix.lower() in _ARRAYS + _TEXT]
    for suffix in (".trc", *_CAPTURES) if layout.markers and not reads_as_before() else ():
        stems = {file.stem for file in files}  # one recording may have been saved in two formats
        files += [entry for entry in visible if entry.suffix.lower() == suffix and entry.stem not in stems]
    files = files or [entry for entry in visible if entry.suffix.lower() == ".nwb"]
    return sorted(files or filter(Path.is_dir, visible), key=_natural_order)


def _natural_order(file: Path) -> list[Any]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", file.name))]
