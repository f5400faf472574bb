"""Motion capture in binary files: C3D, and DeepLabCut's H5."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tropism.errors import UsageError, require
from tropism.muscles.recordings.markers import Capture, Marker, tracked
from tropism.muscles.recordings.series import unpadded

_BLOCK, _MOST_IN_HEADER = 512, 65535  # a C3D file's unit of bytes, and the last frame that its header can count
_PART = 10_000  # frames
_MODELLED = ("ANGLES", "FORCES", "MOMENTS", "POWERS")  # which C3D stores as if they were points


def c3d_capture(path: Path) -> Capture:
    """The library reads the parameters. It yields frames one by one, so those are read here, many at a time."""
    c3d = require("c3d", "recordings")
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of parts that are not used
            reader = c3d.Reader(file)
        groups = [f"LABELS{k if k > 1 else ''}" for k in range(1, 2 + reader.point_used // 255)]
        names = [name for group in groups for name in _names(reader, group)]
        modelled = {name: f"one of the {kind.lower()}" for kind in _MODELLED for name in _names(reader, kind)}
        units, start = reader.get("POINT:UNITS"), reader.get("TRIAL:ACTUAL_START_FIELD")
        unit = units.string_value.strip(" \0").lower() if units and units.dimensions else ""
        first = int(reader.first_frame if start is None else start.uint16_array[:2] @ np.array([1, 1 << 16]))
        last, points, scale = int(reader.last_frame), int(reader.point_used), float(reader.point_scale)
    except Exception as error:  # the library asserts, and unpacks what may not be there
        raise UsageError(f"{path} is cut short, damaged or not a C3D file: {error}") from error
    word = np.dtype((">" if reader.proc_type == "MIPS" else "<") + ("f4" if scale < 0 else "i2"))
    words, offset = 4 * points + int(reader.header.analog_count), _BLOCK * (int(reader.header.data_block) - 1)
    held = (path.stat().st_size - offset) // max(words * word.itemsize, 1)
    uncounted = last == _MOST_IN_HEADER and held > last - first  # such a file goes on to its end
    count = held if uncounted else last - first + 1
    if not 0 < count <= held:
        raise UsageError(f"{path} is cut short: its header gives {count} frames, and it has {max(held, 0)}.")

    def read(wanted: list[int]) -> np.ndarray:
        """A point is x, y, z and a residual, which is negative where it was not seen. Column -1 is the frame."""
        table, axes = np.empty((count, len(wanted))), np.array(wanted[:-1])
        for row in range(0, count, _PART):
            raw = np.fromfile(path, word, words * min(_PART, count - row), offset=offset + row * words * word.itemsize)
            if reader.proc_type == "DEC" and scale < 0:
                raw = c3d.c3d.DEC_to_IEEE_BYTES(raw.tobytes())
            raw = raw.reshape(-1, words)
            values = raw.take(axes, axis=1) * (1.0 if scale < 0 else scale)
            table[row : row + _PART, :-1] = np.where(raw.take(axes | 3, axis=1) < 0, np.nan, values)
        table[:, -1] = first + np.arange(count)
        padding = min(_BLOCK, count) * uncounted  # zeros, in fewer frames than that
        ending = table[len(table) - padding :, :-1]
        return table[: len(table) - padding + len(unpadded(np.where(ending == 0, np.nan, ending)))]

    markers = [Marker(name, range(4 * k, 4 * k + 3), None, modelled.get(name, "")) for k, name in enumerate(names)]
    return Capture(markers[:points], read, unit or "no stated unit", float(reader.point_rate), frame=-1)


def _names(reader: Any, parameter: str) -> list[str]:
    found = reader.get(f"POINT:{parameter}")
    return [str(name).strip(" \0") for name in found.string_array] if found and all(found.dimensions or [0]) else []


class _Labels(pickle.Unpickler):
    """pandas keeps a table's labels as a pickle. This takes text, lists and tuples from it, and can import nothing."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"its labels name {module}.{name}, which could run code")


def deeplabcut_capture(path: Path) -> Capture:
    """A DataFrame in either of pandas's layouts, with its columns in a block for each type of number."""
    h5py = require("h5py", "recordings")
    try:
        with h5py.File(path) as file:
            (group,) = (item for item in file.values() if "pandas_type" in item.attrs)
            if "table" in group:
                table = group["table"][:]
                names = [name for name in table.dtype.names if name != "index"]
                labels = [_Labels(io.BytesIO(group["table"].attrs[f"{name}_kind"])).load() for name in names]
                blocks = [table["index"], *(table[name] for name in names)]
            else:
                names = [f"block{k}" for k in range(group.attrs["nblocks"])]
                labels = [_fixed_labels(group, f"{name}_items") for name in names]
                blocks = [group["axis1"][:], *(group[f"{name}_values"][:] for name in names)]
        markers = tracked([[str(part) for part in label] for block in labels for label in block], 1)
        scorer = str(labels[0][0][0])
        columns = [column for block in blocks for column in block.reshape(len(block), -1).T]
        if any(block.dtype.kind not in "iuf" for block in blocks):
            raise ValueError("its frames and positions are not all numbers")
    except Exception as error:  # h5py raises many kinds
        raise UsageError(f"{path} is cut short, damaged or not DeepLabCut's tracking of a video: {error}") from error
    return Capture(
        markers, lambda wanted: np.array([columns[k] for k in wanted], float).T, "pixels", frame=0, scorer=scorer
    )


def _fixed_labels(group: Any, name: str) -> list[tuple[str, ...]]:
    levels = [group[f"{name}_level{k}"][:][group[f"{name}_label{k}"][:]] for k in range(group.attrs[f"{name}_nlevels"])]
    return list(zip(*(np.char.decode(level).tolist() for level in levels)))
