"""The conditions in delimited text, as people and spreadsheets save it: a row for each sample, or a column."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tropism.errors import UsageError, reads_as_before, refuse_ambiguous
from tropism.muscles.recordings.columns import assign, by_column, find_label, in_frames, series_of
from tropism.muscles.recordings.conditions import meaning
from tropism.muscles.recordings.delimited import MISSING, Delimited, Row, is_comment, is_number
from tropism.muscles.recordings.labels import (
    CONDITION_NAMES,
    COUNTERS,
    FRAME_NAME,
    HERTZ,
    METRES,
    SECONDS,
    TIME_NAMES,
    role_of,
    same_unit,
    split_label,
)
from tropism.muscles.recordings.marker_text import capture_in, software_of
from tropism.muscles.recordings.markers import read_markers
from tropism.muscles.recordings.reading import Layout, is_place
from tropism.muscles.recordings.series import Series, unpadded

_FEWEST_CELLS = 3  # a shorter row at the top of a transposed table is a title
_CORNERS = {*COUNTERS, "neuron", "unit", "cell", "channel", "muscle", "axis", "speed", "name", "id", "label"}
_UNITS = {*SECONDS, *METRES, *HERTZ, "", "-"}


def read_text(path: Path, variable: str | None, layout: Layout) -> list[Series]:
    """The conditions in a file, in order of appearance. As one axis, FILE:VARIABLE is a column."""
    order = layout.reading.transpose
    transposed = order is True or (isinstance(order, tuple) and order[0] != "time")
    text = Delimited(path, transposed)
    if reads_as_before() and (layout.reading.columns or layout.reading.ignore):  # every file was a bare table
        with suppress(UsageError):
            return _bare(Delimited(path, transposed), variable, layout, transposed)
    if layout.markers and (capture := capture_in(text)):
        return read_markers(capture, path, variable, layout)
    try:
        return _bare(text, variable, layout, transposed)
    except UsageError as error:
        if layout.markers or not (software := software_of(text)):
            raise
        raise UsageError(
            f"{path} is an export from {software}, which is read for its markers alone. Save rates or EMG as a table "
            "with one row of names."
        ) from error


def _bare(text: Delimited, variable: str | None, layout: Layout, transposed: bool) -> list[Series]:
    """A table that does not state its layout."""
    path, order = text.path, layout.reading.transpose
    if layout.one_axis and variable is not None:
        roles = {label: column for label, column in layout.reading.labelled_columns if role_of(label)}
        layout = layout.changed(columns=roles | {"axis": variable})
    elif variable is not None:
        refuse_ambiguous(f"{path} is a table, and has no variable {variable!r}. Choose its columns with `columns`.")
    if isinstance(order, tuple) and (len(order) > 2 or "trial" in order or ("condition" in order) > layout.one_axis):
        raise UsageError(f"{path} is a table of times and channels, so `transpose` is true or false for it.")
    found = _transposed(text, layout) if transposed else _table(text, layout)
    if layout.one_axis and len(found) == 1 and found[0].values.shape[1] > 1:
        return by_column(found[0], layout, str(path))
    return found


def _table(text: Delimited, layout: Layout) -> list[Series]:
    path, named = text.path, [*(column for _, column in layout.reading.labelled_columns), *layout.reading.ignore]
    wanted = {split_label(str(column))[0] for column in named if not is_place(column)}
    after, labels, kept = _header(text, text.head, wanted)
    if len(kept) < len(labels):  # a column that is empty at first may not stay so
        after, labels, kept = _header(text, list(text.rows()), wanted)
    if not (any(labels) or layout.markers) and _starts_with_ids([row for row in text.head if row.line > after]):
        refuse_ambiguous(
            f"{path} starts with whole numbers that rise, which could be data or the numbers of neurons. Give the "
            "columns names, in place of that row or above it."
        )
    columns = assign([labels[k] for k in kept] if any(labels) else None, len(kept), layout, str(path))
    body = text.body(after, labels, [kept[k] for k in columns.numeric], [kept[k] for k in columns.worded])
    inside = [line for line in body.empty if line < body.lines[-1]]
    if len(labels) == 1 and len(steps := np.diff(body.lines)):  # a blank cell is then a blank line
        inside += [body.lines[k] + 1 for k in np.flatnonzero(steps > steps.min())]
    if inside and not (columns.worded or "time" in columns.roles):
        refuse_ambiguous(
            f"{path}, line {inside[0]}, is an empty row, which could be a missing sample or none at all. Write NaN in "
            "it, delete it, or add a `time` column."
        )

    def names_in(column: int) -> list[str]:
        cells = body.words[kept[column]]
        return cells if column == columns.frame else _conditions(cells, body.lines, path)

    return series_of(body.values, path.stem, names_in, columns, layout, str(path))


def _starts_with_ids(rows: list[Row]) -> bool:
    """Whether the first row is three or more whole numbers that rise, and no other is all whole numbers."""
    first, *others = ([cell for cell in row.cells if is_number(cell)] for row in rows)
    if len(first) < 3 or not all(map(str.isdecimal, first)) or (np.diff(np.array(first, float)) <= 0).any():
        return False
    return bool(others) and not any(cells and all(map(str.isdecimal, cells)) for cells in others)


def _conditions(cells: Sequence[str], lines: Sequence[int], path: Path) -> list[str]:
    """A blank continues the condition above it, as a merged cell does. Case does not tell two apart."""
    if not cells[0]:
        raise UsageError(f"{path}, line {lines[0]}, names no condition.")
    spellings: dict[str, str] = {}
    names: list[str] = []
    for cell in cells:
        names.append(spellings.setdefault(cell.casefold(), cell) if cell else names[-1])
    meanings = {name: meaning(name) for name in spellings.values()}
    counts = Counter(meanings[name] for name in names)
    for name in meanings:
        if counts[meanings[name]] == 1:
            line = lines[names.index(name)]
            raise UsageError(f"{path}, line {line}, is the only row of condition {name!r}. Is it misspelt, or a total?")
    return names


def _transposed(text: Delimited, layout: Layout) -> list[Series]:
    """Rows may differ in length, and may begin with labels: their condition's, their own, or both."""
    path = text.path
    header, rows = _heading([row for row in text.rows() if not _is_comment(row)], path)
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
    if own is not None and header and split_label(header[own])[0] in COUNTERS and is_number(rows[0].cells[own]):
        own = None

    groups: dict[str, list[Row]] = defaultdict(list)
    name = path.stem
    for row in rows:
        name = name if group is None else row.cells[group] or name
        groups[next((known for known in groups if known.casefold() == name.casefold()), name)].append(row)
    found = []
    for name, part in groups.items():
        labels = None if own is None else [row.cells[own] or f"line {row.line}" for row in part]
        samples = range(lead, max(map(_width, part)))
        if not samples:
            raise UsageError(f"{path} has no numbers for condition {name}.")
        columns = assign(labels, len(part), layout, str(path))
        values = text.numbers([part[k] for k in columns.numeric], samples).T
        words = {k: (part[k].cells + [""] * samples.stop)[lead : samples.stop] for k in columns.worded}
        names = {k: _conditions(words[k], [part[k].line] * len(samples), path) for k in words if k != columns.frame}
        found += series_of(values, name, (words | names).__getitem__, columns, layout, str(path))
    text.check_decimal_mark()
    found = [_unpadded(series) if series.times is None or not layout.timed else series for series in found]
    if header and FRAME_NAME.fullmatch(split_label(header[0])[0]) and not reads_as_before():
        for k, series in enumerate(found):
            frames = np.array(header[lead : lead + len(series.values)])
            if series.times is None and len(frames) == len(series.values):
                found[k] = replace(series, values=in_frames(series.values, frames, header[0], str(path)))
    return found


def _unpadded(series: Series) -> Series:
    values = unpadded(series.values)
    return replace(series, values=values, times=None if series.times is None else series.times[: len(values)])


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
            header = row.cells[: _width(row)]
        elif _is_data(row) or role_of(corner):
            return header if 2 * len(header) >= len(cells) else [], rows[k:]
    raise UsageError(
        f"{path} holds no rows of {_FEWEST_CELLS} or more numbers, and transpose=true takes each for a signal."
    )


def _holds_labels(header: list[str], rows: list[Row], column: int) -> bool:
    """A column of labels is words, or is headed unlike the samples: "speed" before "t1", "t2"."""
    cells = [row.cells[column] for row in rows]
    if any(map(role_of, cells)) or (any(map(_is_word, cells)) and not any(map(is_number, cells))):
        return True
    if column >= len(header) or (header[column] and not _is_word(header[column])):
        return False
    stem, before_last, last = (re.sub(r"[\d\W_]", "", label) for label in (header[column], *header[-2:]))
    if last != before_last:  # the samples' headings follow no pattern
        return split_label(header[column])[0] in _CORNERS
    return not header[column] or stem != last


def _width(row: Row) -> int:
    return max(k + 1 for k, cell in enumerate(row.cells) if cell)


def _is_word(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in MISSING


def _is_comment(row: Row) -> bool:
    return is_comment(row.cells[0])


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


def _header(text: Delimited, rows: list[Row], wanted: Set[str]) -> tuple[int, list[str], list[int]]:
    """The last line above the data, each column's label, and the columns that hold anything.

    Titles and comments are skipped. The header is the last row above the data, if it is as wide as they are.
    """
    path = text.path
    first = _first_data_line(rows, wanted, path)
    counting = [str(k) for k in range(len(rows[0].cells))]
    if len(counting) > 2 and rows[0].cells in (counting, ["", *counting[:-1]]):
        raise UsageError(
            f"{path} starts with 0, 1, ..., which could be data or the column numbers that pandas writes. "
            "Give the columns names, in place of that row or above it."
        )
    above = [row for row in rows if row.line < first]
    body = [row for row in rows if row.line >= first and not _is_comment(row)]
    after = above[-1].line if above else 0
    while len(above) > 1 and _is_comment(above[-1]) and not _is_comment(above[-2]):
        above.pop()
    width = max(map(_width, body))

    units = above.pop() if len(above) > 1 and _gives_units(above[-1], above[-2]) else None
    header = _labels(above[-1], width) if above else None
    if header and len(header) == width - 1 and text.quotes_its_place(body[0]):  # R heads no column of rows' names
        header = ["", *header]
    labels = (_with_units(header, units, path) if units else header) if header else [""] * width
    kept = [k for k, label in enumerate(labels) if label or any(any(row.cells[k : k + 1]) for row in body)]
    return after, labels, kept if header else list(range(kept[0], width))  # with no names, a column keeps its place


def _labels(row: Row, width: int) -> list[str] | None:
    """The row's column names, or None if it is a title. NumPy writes its header as a comment."""
    first = row.cells[0].lstrip("#% ")
    cells = [first, *row.cells[1:]] if first or not row.cells[0] else row.cells[1:]
    while cells and not cells[-1]:
        cells = cells[:-1]
    named = sum(map(bool, cells))
    if _names_a_role(row) and named > 1 and len(cells) <= width:
        return cells
    is_title = named == 1 < width or (len(cells) != width and any(" " in cell or is_number(cell) for cell in cells))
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
