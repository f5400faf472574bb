"""Motion capture as text: OpenSim's .trc, and the exports of Vicon, Qualisys, OptiTrack and DeepLabCut.

Each is known by its header, whatever the file is called.
"""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from tropism.errors import UsageError
from tropism.muscles.recordings.delimited import Delimited, Row, is_number
from tropism.muscles.recordings.markers import Capture, Marker, tracked

_VICON_SECTIONS = {"trajectories", "objects", "devices", "model outputs", "joints", "segments", "events"}
_TOP = 20  # rows in which a header begins
_SOFTWARE = {
    "pathfiletype": "OpenSim",
    "no_of_frames": "Qualisys",
    "format version": "OptiTrack",
    "scorer": "DeepLabCut",
    "frame,sub frame": "Vicon",
    "trajectories": "Vicon",
}


def software_of(text: Delimited) -> str | None:
    """Whose header the file seems to have."""
    return next((software for software, _ in _headers(text)), None)


def capture_in(text: Delimited) -> Capture | None:
    """None for any other table."""
    readers = {
        "OpenSim": _trc,
        "Qualisys": _qualisys,
        "OptiTrack": _optitrack,
        "DeepLabCut": _deeplabcut,
        "Vicon": _vicon,
    }
    for software, rows in _headers(text):
        try:
            if capture := readers[software](text, rows):
                return capture
        except UsageError:
            raise
        except (LookupError, StopIteration, ValueError) as error:
            cause = "it lacks a row or a cell"
            if isinstance(error, KeyError):
                cause = f"it lacks {error.args[0]!r}"
            elif isinstance(error, ValueError):
                cause = str(error)
            raise UsageError(
                f"{text.path} is cut short, or {software}'s header from line {rows[0].line} on is damaged: {cause}."
            ) from error
    return None


def _headers(text: Delimited) -> Iterator[tuple[str, list[Row]]]:
    """Each software whose header may begin near the top, and the rows from there."""
    for k, row in enumerate(text.head[:_TOP]):
        start = ",".join(row.cells[:2]).lower()
        software = next((software for key, software in _SOFTWARE.items() if start.startswith(key)), None)
        if software == "DeepLabCut" and not _row(text.head[k : k + 4], "bodyparts"):
            continue  # a column of that name
        if software and not (start.startswith("trajectories") and start.rstrip(",") != "trajectories"):
            yield software, text.head[k:]


def _row(rows: list[Row], label: str) -> int:
    """The place of the row that starts with `label`, among those after the first. 0 if there is none."""
    return next((k for k, row in enumerate(rows) if k and row.cells[0].lower() == label), 0)


def _number(cell: str) -> float:
    if not is_number(cell):
        raise ValueError(f"it has {cell!r} where a number belongs")
    return float(cell.replace(",", "."))


def _capture(
    text: Delimited, header: Row, width: int, markers: list[Marker], until: Collection[str] = (), **facts: Any
) -> Capture:
    """With its table under `header`. A row may leave out its last markers, if they were hidden."""
    short = {k for marker in markers if marker.axes for k in (marker.axes[0], marker.axes[-1] + 1)} | {width}
    return Capture(
        markers, lambda wanted: text.body(header.line, [""] * width, wanted, (), short, until).values, **facts
    )


def _triples(names: list[str], firsts: list[int]) -> list[Marker]:
    return [Marker(name, range(k, k + 3)) for name, k in zip(names, firsts)]


def _trc(text: Delimited, rows: list[Row]) -> Capture:
    keys, values = (list(filter(None, row.cells)) for row in (rows[1], rows[2]))  # which may be padded
    keys, values = (keys, values) if len(keys) == len(values) else (rows[1].cells, rows[2].cells)
    facts = {key.lower(): value for key, value in zip(keys, values) if value}
    count, labels = int(_number(facts["nummarkers"])), rows[3].cells
    if is_number(labels[0]) or labels[2].upper() == "X1":
        raise KeyError("Frame#")
    firsts = [k for k, label in enumerate(labels) if label and k > 1]
    names = [labels[k] for k in firsts]
    if len(names) == 3 * count:  # a name over each axis, which may end in that axis
        names = [x if x == y else x[:-1].rstrip("_. ") for x, y in zip(names[::3], names[1::3])]
    if len(names) == count:
        firsts = list(range(2, 2 + 3 * count, 3))
    elif any(k % 3 != 2 for k in firsts):
        raise UsageError(
            f"{text.path} gives {count} markers in its header, and line {rows[3].line} names {len(names)}."
        )
    header, width = rows[3 if is_number(rows[4].cells[0]) else 4], max(2 + 3 * count, firsts[-1] + 3)
    clock: dict[str, Any] = {
        "rate": _number(facts["datarate"]),
        "frames": int(_number(facts["numframes"])),
        "frame": 0,
        "time": 1,
    }
    return _capture(text, header, width, _triples(names, firsts), unit=facts["units"].lower(), **clock)


def _vicon(text: Delimited, rows: list[Row]) -> Capture | None:
    """Nexus's trajectories or else its segments or Tracker's objects. Other sections may come first."""
    sections = (list(islice(text.rows(titles), 5)) for titles in (["trajectories"], ["objects", "segments"]))
    section: list[Row] = next(filter(None, sections), [])
    if rows[0].cells[0].lower() != "frame" and not (section[1:] and is_number(section[1].cells[0])):
        return None  # only a table's title
    if not section:
        raise UsageError(f"{text.path} is an export from Vicon with no section of Trajectories.")
    title, rate, names, axes, units = (section[k] for k in range(5))
    hertz = _number(rate.cells[0])
    if units.cells[0]:
        raise ValueError(f"line {units.line} is not its row of units")
    labels = [label.lower().removeprefix("t") for label in axes.cells]  # an object's are RX, RY, RZ, TX, TY, TZ
    firsts = [k for k in range(len(labels)) if labels[k : k + 3] == ["x", "y", "z"] and "/" not in units.cells[k]]
    markers = _triples([next(filter(None, names.cells[k::-1])) for k in firsts], firsts)
    unit = " and ".join(sorted({units.cells[k].lower() or "no stated unit" for k in firsts}))
    width = max(k + 1 for k, label in enumerate(labels) if label)
    others = _VICON_SECTIONS - {title.cells[0].lower()}  # a second of its own is another recording, and is refused
    return _capture(text, units, width, markers, others, unit=unit, rate=hertz, frame=0)


def _qualisys(text: Delimited, rows: list[Row]) -> Capture:
    """The frames' numbers and times, and the row that labels the columns, are each optional."""
    first = next(k for k, row in enumerate(rows) if not row.cells[0].replace("_", "").isalpha() or _is_null(row))
    facts = {row.cells[0].lower(): list(filter(None, row.cells[1:])) for row in rows[:first]}
    if facts["data_included"][0].upper() != "3D":
        raise UsageError(f"{text.path} holds Qualisys's {facts['data_included'][0]} data. Export the 3D markers.")
    names, count, header = facts["marker_names"], int(_number(facts["no_of_markers"][0])), rows[first - 1]
    if len(names) != count:
        raise ValueError(f"it counts {count} markers and names {len(names)}")
    labelled = not header.cells[0].lower().startswith(("marker_names", "trajectory_types", "event"))
    if not labelled and rows[first].cells[0].lower().endswith(" x"):
        header, labelled = rows[first], True
    width = max(k + 1 for row in [header][:labelled] or rows[first:] for k, cell in enumerate(row.cells) if cell)
    if labelled:
        firsts = [k for k, label in enumerate(header.cells) if label.lower().endswith(" x")]
    else:
        firsts = list(range(width % 3, width, 3)) if width % 3 != 1 else []
    if len(firsts) != count:
        raise UsageError(f"{text.path} is cut short, or its {width} columns are not those of {count} markers.")
    clock: dict[str, Any] = {"frame": 0, "time": 1} if firsts[0] else {}
    rate = _number(facts["frequency"][0]) if is_number(facts["frequency"][0]) else None  # an external clock's is EXT
    markers, frames = _triples(names, firsts), int(_number(facts["no_of_frames"][0]))
    return _capture(text, header, width, markers, unit="mm", rate=rate, frames=frames, **clock)


def _is_null(row: Row) -> bool:
    return row.cells[0].lower() in ("null", "nan")


def _optitrack(text: Delimited, rows: list[Row]) -> Capture:
    """Motive also lists where it expects each marker of a bone or a rigid body. Those are no measurements."""
    facts, last = dict(zip(map(str.lower, rows[0].cells), rows[0].cells[1:])), _row(rows, "frame")
    if not last:
        raise KeyError("Frame")
    (_, kinds), (_, names), (_, measures), header = rows[1], rows[2], rows[last - 1], rows[last]
    places = [k for k, cells in enumerate(zip(measures, header.cells)) if ",".join(cells).lower() == "position,x"]
    firsts = [k for k in places if not kinds[k].lower().endswith(" marker")]
    width = max(k + 1 for k, cell in enumerate(measures) if cell)
    clock: dict[str, Any] = {
        "rate": _number(facts["export frame rate"]),
        "frames": int(_number(facts.get("total exported frames", "0"))),
    }
    kinds_of = {"bone": "a bone in local coordinates"} if facts.get("coordinate space", "").lower() == "local" else {}
    markers = [Marker(names[k], range(k, k + 3), None, kinds_of.get(kinds[k].lower(), "")) for k in firsts]
    return _capture(text, header, width, markers, unit=facts["length units"].lower(), frame=0, time=1, **clock)


def _deeplabcut(text: Delimited, rows: list[Row]) -> Capture:
    last = _row(rows, "coords") or len(rows)
    columns = [column for column in zip(*(row.cells[1:] for row in rows[: last + 1])) if column[-1]]
    return _capture(
        text, rows[last], 1 + len(columns), tracked(columns, 1), unit="pixels", frame=0, scorer=columns[0][0]
    )
