"""Delimited text as cells and numbers, however it was saved. A long file is read a part at a time."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from tropism.decoding import open_text
from tropism.errors import UsageError, reads_as_before

MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "<na>"}
_OTHER_NAN = re.compile(  # Excel's #N/A in other languages, and what C prints on Windows
    r"#(NV|N/[DB]|\u041d/\u0414)|-?(1[.,]#(QNAN|IND)0*|nan\(ind\))"
)
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # 1,234 is a thousand or so in one country and about one in another
_COMMENT = re.compile(r'[ "]*(%|#(?![A-Z/0]+[!?]|N/A))')  # but not a spreadsheet's #DIV/0!
_OTHER_MARK = bytes.maketrans(b",.", b".,")
_HEAD, _PART = 1000, 100  # lines: those that show the layout, and those parsed at once, which then stay in the cache
_FEWEST_ALIKE = 10  # rows with the same decimals, to show that a last number with fewer was cut


class Row(NamedTuple):
    line: int
    cells: list[str]


class Body(NamedTuple):
    values: np.ndarray  # [R, C]: the columns that were asked for as numbers
    words: dict[int, list[str]]  # the columns that were asked for as text
    lines: list[int]  # of each row
    empty: list[int]  # the lines that have separators and nothing else


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_comment(text: str) -> bool:
    return _COMMENT.match(text) is not None and (reads_as_before() or not _OTHER_NAN.match(text.lstrip(' "')))


class Delimited:
    """The separator is the first that most lines of data have. A file has one decimal mark throughout."""

    def __init__(self, path: Path, transposed: bool = False) -> None:
        self.path, self._separator = path, ""
        self._marks: dict[str, tuple[int, str]] = {}  # the first number with a point, a comma, and a sure decimal comma
        self._nans: set[str] = set()  # the words that it has for a missing sample
        tail = [re.sub(r'"[^"]*"', "0", line) for _, line in deque(islice(self._lines(), _HEAD), 20)]
        if transposed:  # a few long lines of data, which titles may outnumber
            tail = [line for line in tail if 2 * len(line) >= max(map(len, tail))]
        common = [mark for mark in ("\t", ";", "|", ",") if 2 * sum(mark in line for line in tail) > len(tail)]
        if common == [","] and 2 * sum(bool(re.search(r"\d,\d+ +[+-]?\d", line)) for line in tail) > len(tail):
            common = []  # decimal commas between spaces
        self._separator = common[0] if common else " "
        self.head = list(islice(self.rows(), _HEAD))

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self.path) as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line:
                    raise UsageError(
                        f"{self.path} is not a text file. Save it as CSV in UTF-8, or as .npy, .npz, .mat or .nwb."
                    )
                if not line.isascii() or "\x1a" in line:
                    line = normalize("NFKC", line).replace("\N{MINUS SIGN}", "-").replace("\x1a", "")
                if not line.isspace() or "\t" in line:
                    yield (
                        number,
                        " ".join(line.split()) + "\n" * line.endswith("\n") if self._separator == " " else line,
                    )

    def _row(self, number: int, line: str) -> Row:
        try:
            cells = next(csv.reader([line.rstrip("\n")], delimiter=self._separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise UsageError(f"{self.path}, line {number}, cannot be read as a table row: {error}.") from error
        return Row(number, [cell.strip() for cell in cells])

    def rows(self, from_title: Collection[str] = ()) -> Iterator[Row]:
        """The rows that hold anything: all, or those from the line that is one of these titles."""
        for number, line in self._lines():
            from_title = () if from_title and line.strip('\t;|," \n').lower() in from_title else from_title
            if not from_title and any((row := self._row(number, line)).cells):
                yield row

    def quotes_its_place(self, row: Row) -> bool:
        """Whether the row starts with a whole number in quotes, and its other numbers have none."""
        line = next(line for number, line in self._lines() if number == row.line)
        return re.match(r'"\d+"', line) is not None and re.search(r'.[^"]"[-\d.,]+"', line) is None

    def body(
        self,
        after: int,
        header: Sequence[str],
        numeric: list[int],
        worded: Sequence[int] = (),
        short: Collection[int] = (),
        until: Collection[str] = (),
    ) -> Body:
        """The table under line `after`, up to any title in `until`. A row may end after a `short` number of cells."""
        body, separator = Body(np.empty((0, len(numeric))), {k: [] for k in worded}, [], []), self._separator
        lines = self._table_lines(after, len(header), short, until, body.empty)
        while part := list(islice(lines, _PART)):
            try:
                commas = "sure" in self._marks and separator != ","
                filled = _with_nans([line for _, line in part], separator, self._nans, commas)
                block = np.loadtxt(filled, comments=None, delimiter=separator, usecols=numeric, ndmin=2, quotechar='"')
                if not (commas or "." in self._marks) and len(fractions := np.argwhere(np.modf(block)[0] ** 2 > 0)):
                    self._marks["."] = part[fractions[0, 0]][0], f"{block[*fractions[0]]:g}"
            except ValueError:  # read cell by cell, which finds the decimal mark and the words for NaN
                block = self.numbers([self._row(*line) for line in part], numeric, header)
            for number, line in part if worded else ():
                cells = self._row(number, line).cells if '"' in line else line.split(separator, max(worded) + 1)
                for k in worded:
                    body.words[k].append(cells[k].strip())
            body.lines.extend(number for number, _ in part)
            body.values.resize((len(body.lines), len(numeric)), refcheck=False)  # with no second copy
            body.values[-len(part) :] = block
        if not body.lines:
            raise UsageError(f"{self.path} is cut short: it holds no rows of numbers.")
        self.check_decimal_mark()
        return body

    def _table_lines(
        self, after: int, width: int, short: Collection[int], until: Collection[str], empty: list[int]
    ) -> Iterator[tuple[int, str]]:
        """The lines of data, each with `width` cells or with blank ones after those."""
        separator = self._separator
        headings: deque[str] = deque(maxlen=2)  # which come again in files that were joined end to end
        endings: deque[str] = deque(maxlen=10 * _FEWEST_ALIKE)
        for number, line in self._lines():
            kept = line.rstrip(f"{separator} \n")
            if number <= after:
                headings.append(kept)
                continue
            filled = kept.count(separator) + bool(kept.strip())
            given = max(filled, 1) + line.count(separator, len(kept))
            if '"' in line:
                cells = self._row(number, line).cells
                filled, given = max((k + 1 for k, cell in enumerate(cells) if cell), default=0), len(cells)
            if filled == 1 and kept.strip('" ').lower() in until:
                return
            if not filled and given >= width:
                empty.append(number)
            if not filled or is_comment(kept) or kept in headings:
                continue
            ended = line.endswith("\n")
            if not ended and short and (given < width or (filled == width and _lacks_decimals(kept, endings))):
                raise UsageError(f"{self.path} is cut short in line {number}.")
            if filled > width or (given < width and (filled not in short or separator == " ")):
                raise UsageError(
                    f"{self.path}, line {number}, has {given} fields where the table has {width} columns. "
                    + ("" if ended or filled > width else "It may be cut short. ")
                    + "Fill every column (NaN for no value); with decimal commas, separate the fields by semicolons. "
                    "If time runs along the rows, set transpose=true."
                )
            endings.append(kept)
            yield number, line if ended and given >= width else line.rstrip("\n") + separator * (width - given) + "\n"

    def numbers(self, rows: Sequence[Row], columns: Sequence[int], header: Sequence[str] = ()) -> np.ndarray:
        """Those columns as floats. A row that ends before one has NaN in it."""
        values = np.full((len(rows), len(columns)), np.nan)
        for (line, cells), into in zip(rows, values):
            for place, k in enumerate(columns):
                if k >= len(cells) or (cell := cells[k]) in ("", "-"):
                    continue
                if cell.lower() in MISSING or _OTHER_NAN.fullmatch(cell):
                    self._nans.add(cell)
                    continue
                try:
                    into[place] = float(cell.replace(",", "."))
                except ValueError:
                    column = repr(header[k]) if header and header[k] else f"{k} (counting from 0)"
                    raise UsageError(
                        f"{self.path}, line {line}, has {cell!r} in column {column}, where a number belongs. If the "
                        "column names conditions, set columns={condition: NAME}; else leave it out with `ignore`. "
                        "If time runs along the rows, set transpose=true."
                    ) from None
                if "." in cell:
                    self._marks.setdefault(".", (line, cell))
                elif "," in cell and "sure" not in self._marks:
                    self._marks.setdefault("," if _GROUPED.fullmatch(cell) else "sure", (line, cell))
        return values

    def check_decimal_mark(self) -> None:
        comma, point = self._marks.get(",") or self._marks.get("sure"), self._marks.get(".")
        if comma and (point or "sure" not in self._marks):
            beside = f", beside {point[1]!r} on line {point[0]}" if point else ""
            raise UsageError(
                f"{self.path}, line {comma[0]}, has {comma[1]!r}{beside}: its comma could mark decimals or thousands. "
                "Save the file with decimal points and no thousands separators."
            )


def _with_nans(lines: list[str], separator: str, words: Collection[str], commas: bool) -> list[str]:
    """As NumPy reads them: with "nan" for blanks and `words`, and with decimal `commas` and points changed over."""
    text = "".join(lines)
    for word in words:
        text = text if word.lower() == "nan" else text.replace(word, "nan")
    if separator != " " and " " in text:
        text = text.replace(f"{separator} ", separator)
    data = bytearray(text, "utf-8").translate(_OTHER_MARK) if commas else bytearray(text, "utf-8")
    codes = np.frombuffer(data, np.uint8)  # a search for one character is many times faster than for two
    parted = codes == ord(separator)
    codes[np.flatnonzero(parted[:-1] & (parted[1:] | (codes[1:] == ord("\n"))))] = 0
    return data.decode().replace("\0", f"{separator}nan").split("\n")


def _lacks_decimals(last: str, earlier: Collection[str]) -> bool:
    """Whether a line's last number has fewer decimals than the one count that all the lines before it have."""
    *counts, own = (len(found[1]) if (found := re.search(r"\.(\d*)$", line[-40:])) else 0 for line in [*earlier, last])
    return len(counts) >= _FEWEST_ALIKE and min(counts) == max(counts) > own and not last[-1].isalpha()
