"""Delimited text as people and spreadsheets save it: a row for each sample, a column for each signal."""

import csv
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from tropism.decoding import decode
from tropism.errors import UsageError
from tropism.recordings.conditions import meaning
from tropism.recordings.labels import (
    CONDITION_NAMES,
    HERTZ,
    METRES,
    RATE_NAMES,
    SECONDS,
    TIME_NAMES,
    same_unit,
    split_label,
)
from tropism.recordings.series import Series, hertz, stamped

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,234 is a thousand or so in one country and about one in another
_COMMENT = re.compile(r"%|#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_COUNTERS = {"", "index", "frame", "sample", "unnamed_0"}  # row numbers that pandas, R and trackers add
_NOTES = {"note", "notes", "comment", "comments", "remark", "remarks"}
_UNITS = {*SECONDS, *METRES, *HERTZ, "", "-"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, timed: bool) -> list[Series]:
    """The conditions in a file, in order of appearance. `timed`: take their times from the file."""
    text = decode(path.read_bytes())
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save it as CSV in UTF-8, or as .npy, .npz or .mat.")
    header, rows = _header_and_body(_rows(text, path), path)
    labels = [split_label(label) for label in header or []]
    group, time, rate = (_find(labels, names, path) for names in (CONDITION_NAMES, TIME_NAMES, RATE_NAMES))
    if any(name == "trial" for name, _ in labels):
        raise UsageError(f"{path} has a `trial` column. Average each condition's trials, or rename it `condition`.")
    skipped = {group, *(k for k, (name, _) in enumerate(labels) if name in _COUNTERS | _NOTES and (name or k == 0))}
    numeric = [k for k in range(len(rows[0].cells)) if k not in skipped]
    values = _numbers(rows, numeric, header, path)
    names = np.array([path.stem] * len(rows) if group is None else _conditions(rows, group, path))
    if time is None and (time := _clock(labels, values, names)) is not None:
        name, unit = labels[time]
        labels[time] = "time", name if name in SECONDS else unit
    if rate is not None and numeric == [k for k in (time, rate) if k is not None]:
        rate = None  # the only signal: a firing rate, not a sampling rate
    signals = [k for k in numeric if k not in (time, rate)]
    if not signals:
        raise UsageError(f"{path} has no column of data beside its times and conditions.")

    if time is not None:
        names = _respelt(names, values[:, time])
    columns = tuple(header[k] for k in signals) if header else None
    found = []
    for name in dict.fromkeys(names.tolist()):
        block, where = values[names == name], f"{path} (condition {name})"
        series = Series(name, block[:, signals], columns=columns)
        if timed and time is not None:
            series = stamped(series, block[:, time], labels[time][1], where)
        elif timed and rate is not None:
            if not (block[0, rate] > 0 and (block[:, rate] == block[0, rate]).all()):
                raise UsageError(f"{where} must have one positive sampling rate in its column {labels[rate][0]!r}.")
            series = replace(series, times=np.arange(len(block)) / hertz(block[0, rate], labels[rate][1], where))
        found.append(series)
    return found


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _rows(text: str, path: Path) -> list[_Row]:
    """The rows that hold anything. The delimiter is the first that most lines of data have."""
    lines = normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\x1a", "").splitlines()
    tail = [re.sub(r'"[^"]*"', "0", line) for line in lines if line.strip()][-20:]
    common = [mark for mark in ("\t", ";", "|", ",") if 2 * sum(mark in line for line in tail) > len(tail)]
    if common == [","] and 2 * sum(bool(re.search(r"\d,\d+ +[+-]?\d", line)) for line in tail) > len(tail):
        common = []  # decimal commas between spaces
    rows = []
    for number, line in enumerate(lines, start=1):
        spaced = line if common else " ".join(line.split())
        try:
            cells = next(csv.reader([spaced], delimiter=common[0] if common else " ", skipinitialspace=True), [])
        except csv.Error as error:
            raise UsageError(f"{path}, line {number}, cannot be read as a table row: {error}.") from error
        if any(cell.strip() for cell in cells):
            rows.append(_Row(number, [cell.strip() for cell in cells]))
    return rows


def _is_comment(row: _Row) -> bool:
    return _COMMENT.match(row.cells[0]) is not None


def _is_data(row: _Row) -> bool:
    """No more words than numbers, and not a row of dashes under the header."""
    filled = [cell for cell in row.cells if cell]
    words = sum(not _is_number(cell) and cell.lower() not in _MISSING for cell in filled)
    return not _is_comment(row) and 2 * words <= len(filled) and not _is_units(row)


def _is_units(row: _Row) -> bool:
    return all(cell.strip("()[]").lower() in _UNITS for cell in row.cells)


def _gives_units(row: _Row, header: _Row) -> bool:
    """A unit of time under the time column marks a row of units, whatever the others are."""
    under_time = (cell for cell, label in zip(row.cells, header.cells) if split_label(label)[0] in TIME_NAMES)
    return _is_units(row) or any(cell.strip("()[]").lower() in SECONDS for cell in under_time)


def _names_a_role(row: _Row) -> bool:
    return any(split_label(cell)[0] in TIME_NAMES | CONDITION_NAMES for cell in row.cells)


def _first_data_line(rows: list[_Row], path: Path) -> int:
    """Data start under a header that names time or condition or, with no such header, where numbers begin."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    for k, row in enumerate(rows[:-1]):
        if _names_a_role(row) and filled[k] >= np.median(filled) and not _is_data(row):
            found = (later for later in rows[k + 1 :] if not (_gives_units(later, row) or _is_comment(later)))
            break
    else:
        found = (row for row in rows if _is_data(row))
    if (first := next(found, None)) is None:
        raise UsageError(f"{path} holds no rows of numbers.")
    return first.line


def _header_and_body(rows: list[_Row], path: Path) -> tuple[list[str] | None, list[_Row]]:
    """Skip titles and comments. The header is the last row above the data, if it is as wide as they are."""
    first = _first_data_line(rows, path)
    counting = [str(k) for k in range(len(rows[0].cells))]
    if len(counting) > 2 and rows[0].cells in (counting, ["", *counting[:-1]]):
        raise UsageError(
            f"{path} starts with 0, 1, ..., which could be data or the column numbers that pandas writes. "
            "Give the columns names, in place of that row or above it."
        )
    above = [row for row in rows if row.line < first]
    body = [row for row in rows if row.line >= first and not _is_comment(row)]
    while len(above) > 1 and _is_comment(above[-1]) and not _is_comment(above[-2]):
        above.pop()
    width = max(max(k + 1 for k, cell in enumerate(row.cells) if cell) for row in body)

    units = above.pop() if len(above) > 1 and _gives_units(above[-1], above[-2]) else None
    header = _labels(above[-1], width) if above else None
    if header:
        repeated = [above[-1].cells, units and units.cells]  # as in files joined end to end
        body = [row for row in body if row.cells not in repeated]
        header = _with_units(header, units, path) if units else header
    width = len(header) if header else width
    for row in body:
        if len(row.cells) < width or any(row.cells[width:]):
            raise UsageError(
                f"{path}, line {row.line}, has {len(row.cells)} fields where the table has {width} columns. "
                "Fill every column (NaN for no value); with decimal commas, separate the fields by semicolons."
            )
    kept = [k for k in range(width) if (header and header[k]) or any(row.cells[k] for row in body)]
    if not header:
        kept = list(range(kept[0], width))  # with no names, an empty column inside the table still holds its place
    return header and [header[k] for k in kept], [_Row(row.line, [row.cells[k] for k in kept]) for row in body]


def _labels(row: _Row, width: int) -> list[str] | None:
    """The row's column names, or None if it is a title. NumPy writes its header as a comment."""
    first = row.cells[0].lstrip("#% ")
    cells = [first, *row.cells[1:]] if first or not row.cells[0] else row.cells[1:]
    while cells and not cells[-1]:
        cells = cells[:-1]
    named = sum(map(bool, cells))
    if _names_a_role(row) and named > 1 and len(cells) <= width:
        return cells
    is_title = named == 1 < width or (len(cells) != width and any(" " in cell or _is_number(cell) for cell in cells))
    return None if is_title or (_is_comment(row) and len(cells) != width) else cells


def _with_units(header: list[str], units: _Row, path: Path) -> list[str]:
    """The labels, each with the unit from the row under it unless it has its own."""
    labels = list(header)
    for k, (label, cell) in enumerate(zip(header, units.cells)):
        own, unit = split_label(label)[1], cell.strip("()[]-")
        if unit and own is None:
            labels[k] = f"{label} ({unit})"
        elif own and unit.lower() in SECONDS | METRES and not same_unit(own, unit.lower()):
            raise UsageError(
                f"{path}, line {units.line}, gives the unit {unit!r} to the column {label!r}, whose name says {own!r}. "
                "Correct one of the two."
            )
    return labels


def _clock(labels: list[tuple[str, str | None]], values: np.ndarray, conditions: np.ndarray) -> int | None:
    """The first column that is labelled as some kind of time, such as "bin (ms)", and that always rises."""
    for k, (name, unit) in enumerate(labels):
        timelike = unit in SECONDS or name in SECONDS or name.endswith("_time")
        if timelike and all((np.diff(values[conditions == one, k]) > 0).all() for one in set(conditions)):
            return k
    return None


def _find(labels: list[tuple[str, str | None]], names: set[str], path: Path) -> int | None:
    found = [k for k, (name, _) in enumerate(labels) if name in names]
    if len(found) > 1:
        raise UsageError(f"{path} has both {labels[found[0]][0]!r} and {labels[found[1]][0]!r} columns. Keep one.")
    return found[0] if found else None


def _conditions(rows: list[_Row], column: int, path: Path) -> list[str]:
    """A blank continues the condition above it, as a merged cell does. Case does not tell two apart."""
    names: list[str] = []
    spellings: dict[str, str] = {}
    for row in rows:
        if not (row.cells[column] or names):
            raise UsageError(f"{path}, line {row.line}, names no condition.")
        name = row.cells[column] or names[-1]
        names.append(spellings.setdefault(name.casefold(), name))
    meanings = {name: meaning(name) for name in spellings.values()}
    counts = Counter(meanings[name] for name in names)
    for name in meanings:
        if counts[meanings[name]] == 1:
            line = rows[names.index(name)].line
            raise UsageError(f"{path}, line {line}, is the only row of condition {name!r}. Is it misspelt, or a total?")
    return names


def _respelt(names: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows of 90 and of 90.0 are one condition if one clock runs through them. Those of 1.1 and 1.10 may be two."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(names.tolist()):
        spellings[meaning(name)].append(name)
    names = names.copy()
    for alike in spellings.values():
        if (np.diff(times[rows := np.isin(names, alike)]) > 0).all():
            names[rows] = alike[0]
    return names


def _numbers(rows: list[_Row], columns: list[int], header: list[str] | None, path: Path) -> np.ndarray:
    """The table as floats, NaN in the columns not asked for. A file has one decimal mark throughout."""
    cells = [(row.line, row.cells[k]) for row in rows for k in columns if _is_number(row.cells[k])]
    commas = [(line, cell) for line, cell in cells if "," in cell]
    points = [(line, cell) for line, cell in cells if "." in cell]
    if commas and (points or all(_GROUPED.fullmatch(cell) for _, cell in commas)):
        line, cell = commas[0]
        beside = f", beside {points[0][1]!r} on line {points[0][0]}" if points else ""
        raise UsageError(
            f"{path}, line {line}, has {cell!r}{beside}: its comma could mark decimals or thousands. "
            "Save the file with decimal points and no thousands separators."
        )
    values = np.full((len(rows), len(rows[0].cells)), np.nan)
    for i, row in enumerate(rows):
        for k in columns:
            try:
                if row.cells[k].lower() not in _MISSING:
                    values[i, k] = float(row.cells[k].replace(",", "."))
            except ValueError:
                column = repr(header[k]) if header else k + 1
                raise UsageError(
                    f"{path}, line {row.line}, has {row.cells[k]!r} in column {column}, where a number belongs. "
                    "Only a column headed `condition` may hold words."
                ) from None
    return values
