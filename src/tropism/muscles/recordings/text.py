"""The conditions in delimited text, as people and spreadsheets save it: a row for each sample, or a column."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from tropism.decoding import decode
from tropism.errors import UsageError
from tropism.muscles.recordings.columns import assign, by_column, find_label, series_of
from tropism.muscles.recordings.conditions import meaning
from tropism.muscles.recordings.labels import (
    CONDITION_NAMES,
    COUNTERS,
    HERTZ,
    METRES,
    SECONDS,
    TIME_NAMES,
    role_of,
    same_unit,
    split_label,
)
from tropism.muscles.recordings.reading import Layout, is_place
from tropism.muscles.recordings.series import Series, unpadded

_FEWEST_CELLS = 3  # a shorter row at the top of a transposed table is a title
_CORNERS = {*COUNTERS, "neuron", "unit", "cell", "channel", "muscle", "axis", "speed", "name", "id", "label"}
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,234 is a thousand or so in one country and about one in another
_COMMENT = re.compile(r"%|#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's #DIV/0!
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_UNITS = {*SECONDS, *METRES, *HERTZ, "", "-"}


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """The conditions in a file, in order of appearance. As one axis, FILE:VARIABLE is a column."""
    if layout.one_axis and variable is not None:
        roles = {label: column for label, column in layout.reading.labelled_columns if role_of(label)}
        layout = layout.changed(columns=roles | {"axis": variable})
    order = layout.reading.transpose
    if isinstance(order, tuple) and (len(order) > 2 or "trial" in order or ("condition" in order) > layout.one_axis):
        raise UsageError(f"{path} is a table of times and channels, so `transpose` is true or false for it.")
    if order is True or (isinstance(order, tuple) and order[0] != "time"):
        found = _transposed(_rows_in(path, transposed=True), layout, path)
    else:
        named = [*(column for _, column in layout.reading.labelled_columns), *layout.reading.ignore]
        wanted = {split_label(str(column))[0] for column in named if not is_place(column)}
        found = _table(*_header_and_body(_rows_in(path, transposed=False), wanted, path), path.stem, layout, path)
    if layout.one_axis and len(found) == 1 and found[0].values.shape[1] > 1:
        return by_column(found[0], layout, str(path))
    return found


def _table(header: list[str] | None, rows: list[Row], name: str, layout: Layout, path: Path) -> list[Series]:
    columns = assign(header, len(rows[0].cells), layout.reading, str(path))
    values = _numbers(rows, columns.numeric, header, path)
    return series_of(values, name, lambda column: _conditions(rows, column, path), columns, layout.timed, str(path))


def _conditions(rows: list[Row], column: int, path: Path) -> list[str]:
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


def _transposed(rows: list[Row], layout: Layout, path: Path) -> list[Series]:
    """Rows may differ in length, and may begin with labels: their condition's, their own, or both."""
    header, rows = _heading([row for row in rows if not _is_comment(row)], path)
    group = next((k for k, label in enumerate(header) if role_of(label) == "condition"), None)
    for label, column in layout.reading.labelled_columns:
        place = int(column) if is_place(column) else find_label(column, header)
        if role_of(label) == "condition" and place is not None and all(place < len(row.cells) for row in rows):
            group, layout = place, layout.without("condition")
    lead = 0 if group is None else group + 1  # columns of labels
    while lead < min(len(row.cells) for row in rows) - 1 and _holds_labels(header, rows, lead):
        lead += 1
    own = next((k for k in reversed(range(lead)) if k != group), None)
    if layout.one_axis and lead:  # a row is a condition
        own, group = group or 0, None
    if own is not None and header and split_label(header[own])[0] in COUNTERS and _is_number(rows[0].cells[own]):
        own = None

    groups: dict[str, list[Row]] = defaultdict(list)
    name = path.stem
    for row in rows:
        name = name if group is None else row.cells[group] or name
        groups[next((known for known in groups if known.casefold() == name.casefold()), name)].append(row)
    found = []
    for name, part in groups.items():
        labels = None if own is None else [row.cells[own] or f"line {row.line}" for row in part]
        samples = zip_longest(*(row.cells[lead:] for row in part), fillvalue="")
        body = [Row(k, list(cells)) for k, cells in enumerate(samples, start=lead + 1)]
        while body and not any(body[-1].cells):
            body.pop()
        if not body:
            raise UsageError(f"{path} has no numbers for condition {name}.")
        _check_numbers(part, labels, lead, layout, path)
        found += _table(labels, body, name, layout, path)
    return [series if series.times is not None else replace(series, values=unpadded(series.values)) for series in found]


def _check_numbers(rows: list[Row], labels: list[str] | None, lead: int, layout: Layout, path: Path) -> None:
    """Report a wrong cell while its line is still known."""
    used = [rows[k] for k in assign(labels, len(rows), layout.reading, str(path)).numeric]
    width = max((len(row.cells) for row in used), default=0)
    if padded := [Row(line, cells + [""] * (width - len(cells))) for line, cells in used]:
        _numbers(padded, list(range(lead, width)), None, path)


def _heading(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """A transposed table's row that heads the samples, as "neuron,t1,t2" and "neuron,0,20" do, and its data."""
    header: list[str] = []
    for k, row in enumerate(rows):
        cells = [cell for cell in row.cells if cell]
        if len(cells) < _FEWEST_CELLS:
            continue
        corner, distinct = row.cells[0], len(set(cells)) == len(cells)
        heads = split_label(corner)[0] in _CORNERS or role_of(corner) == "condition"
        counts = len(cells) > _FEWEST_CELLS and cells == [str(n) for n in range(len(cells))]  # as pandas writes
        if distinct and (heads or counts or not _is_data(row)):
            header = row.cells[: max(n for n, cell in enumerate(row.cells) if cell) + 1]
        elif _is_data(row) or role_of(corner):
            return header if 2 * len(header) >= len(cells) else [], rows[k:]
    raise UsageError(
        f"{path} holds no rows of {_FEWEST_CELLS} or more numbers, and transpose=true takes each for a signal."
    )


def _holds_labels(header: list[str], rows: list[Row], column: int) -> bool:
    """A column of labels is words, or is headed unlike the samples: "speed" before "t1", "t2"."""
    cells = [row.cells[column] for row in rows]
    if any(map(role_of, cells)) or (any(map(_is_word, cells)) and not any(map(_is_number, cells))):
        return True
    if column >= len(header) or (header[column] and not _is_word(header[column])):
        return False
    stem, before_last, last = (re.sub(r"[\d\W_]", "", label) for label in (header[column], *header[-2:]))
    if last != before_last:  # the samples' headings follow no pattern
        return split_label(header[column])[0] in _CORNERS
    return not header[column] or stem != last


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_number(cell) and cell.lower() not in _MISSING


def _rows_in(path: Path, transposed: bool) -> list[Row]:
    """The rows that hold anything. The delimiter is the first that most lines of data have."""
    text = decode(path.read_bytes())
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save it as CSV in UTF-8, or as .npy, .npz, .mat or .nwb.")
    lines = normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").replace("\x1a", "").splitlines()
    tail = [re.sub(r'"[^"]*"', "0", line) for line in lines if line.strip()][-20:]
    if transposed:  # a few long lines of data, which titles may outnumber
        tail = [line for line in tail if 2 * len(line) >= max(map(len, tail))]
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
            rows.append(Row(number, [cell.strip() for cell in cells]))
    return rows


def _is_comment(row: Row) -> bool:
    return _COMMENT.match(row.cells[0]) is not None


def _is_data(row: Row) -> bool:
    """No more words than numbers, and not a row of dashes under the header."""
    filled = [cell for cell in row.cells if cell]
    words = sum(map(_is_word, filled))
    return not _is_comment(row) and 2 * words <= len(filled) and not _is_units(row)


def _is_units(row: Row) -> bool:
    return all(cell.strip("()[]").lower() in _UNITS for cell in row.cells)


def _gives_units(row: Row, header: Row) -> bool:
    """A unit of time under the time column marks a row of units, whatever the others are."""
    under_time = (cell for cell, label in zip(row.cells, header.cells) if split_label(label)[0] in TIME_NAMES)
    return _is_units(row) or any(cell.strip("()[]").lower() in SECONDS for cell in under_time)


def _names_a_role(row: Row, wanted: Set[str] = frozenset()) -> bool:
    return any(split_label(cell)[0] in TIME_NAMES | CONDITION_NAMES | wanted for cell in row.cells)


def _first_data_line(rows: list[Row], wanted: Set[str], path: Path) -> int:
    """Data start under a header that names time, condition or a `wanted` column, or else where numbers begin."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    for k, row in enumerate(rows[:-1]):
        numbered = k == 0 and not any(map(_is_word, rows[1].cells))  # as in "time,0.5,1": a column for each speed
        if _names_a_role(row, wanted) and filled[k] >= np.median(filled) and (numbered or not _is_data(row)):
            found = (later for later in rows[k + 1 :] if not (_gives_units(later, row) or _is_comment(later)))
            break
    else:
        found = (row for row in rows if _is_data(row))
    if (first := next(found, None)) is None:
        raise UsageError(f"{path} holds no rows of numbers.")
    return first.line


def _header_and_body(rows: list[Row], wanted: Set[str], path: Path) -> tuple[list[str] | None, list[Row]]:
    """Skip titles and comments. The header is the last row above the data, if it is as wide as they are."""
    first = _first_data_line(rows, wanted, path)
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
                "Fill every column (NaN for no value); with decimal commas, separate the fields by semicolons. "
                "If time runs along the rows, set transpose=true."
            )
    kept = [k for k in range(width) if (header and header[k]) or any(row.cells[k] for row in body)]
    if not header:
        kept = list(range(kept[0], width))  # with no names, an empty column inside the table still holds its place
    return header and [header[k] for k in kept], [Row(row.line, [row.cells[k] for k in kept]) for row in body]


def _labels(row: Row, width: int) -> list[str] | None:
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


def _with_units(header: list[str], units: Row, path: Path) -> list[str]:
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


def _numbers(rows: list[Row], columns: list[int], header: list[str] | None, path: Path) -> np.ndarray:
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
                column = repr(header[k]) if header else f"{k} (counting from 0)"
                raise UsageError(
                    f"{path}, line {row.line}, has {row.cells[k]!r} in column {column}, where a number belongs. "
                    "If the column names conditions, set columns={condition: NAME}; else leave it out with `ignore`. "
                    "If time runs along the rows, set transpose=true."
                ) from None
    return values
