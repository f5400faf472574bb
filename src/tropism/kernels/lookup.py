"""The operation of `nets.lookup.Lookup`, and the search for the rows of its table that have a gradient.

Its weights are the table [rows, WIDTH]. A step uses few of the rows, so `backward` sets a bit for each one that it adds
to. These bits are the table's marks, and they spare Adam a pass over the rest.
"""

import numpy as np
from numpy import ndarray as Array

from tropism.kernels.jit import addressed
from tropism.kernels.vectors import inner, words

WIDTH = 16
"""Of the tables that it takes."""
_BITS = 32  # in a word of marks


def no_marks(rows: int) -> Array:
    return np.zeros(-(-rows // _BITS), np.uint32)


def room(rows: int, inputs: int, outputs: int) -> int:
    """It keeps the address of its marks."""
    return 2


def keep_marks(kept: Array, marks: Array) -> None:
    """Tell `backward` where to mark. This must come before its first call, and `marks` must outlive its last."""
    kept[:2].view(np.int64)[0] = marks.ctypes.data


@addressed
def forward(w: Array, x: Array, y: Array, kept: Array, changed: bool) -> None:
    """x begins with row numbers, which `Senses` has kept within the table."""
    ids = (y.shape[1] - x.shape[1]) // (WIDTH - 1)
    for i in range(len(x)):
        for k in range(ids):
            row = int(x[i, k])
            for j in range(WIDTH):
                y[i, k * WIDTH + j] = w[row * WIDTH + j]
        for j in range(x.shape[1] - ids):
            y[i, ids * WIDTH + j] = x[i, ids + j]


@addressed
def backward(w: Array, x: Array, y: Array, kept: Array, d: Array, d_x: Array, gradient: Array) -> None:
    ids, marks = (y.shape[1] - x.shape[1]) // (WIDTH - 1), words(kept[:2].view(np.int64)[0])
    for i in range(len(x) if len(gradient) else 0):
        for k in range(ids):
            row = int(x[i, k])
            marks[row // _BITS] |= 1 << row % _BITS
            for j in range(WIDTH):
                gradient[row * WIDTH + j] += d[i, k * WIDTH + j]
    for i in range(len(d_x)):
        for k in range(ids):
            d_x[i, k] = 0
        for j in range(x.shape[1] - ids):
            d_x[i, ids + j] = d[i, ids * WIDTH + j]


@addressed
def find_rows(gradient: Array, tables: Array, stretches: Array, found: Array) -> None:
    """List the tables' rows whose gradient is not zero, and clear the marks. `adam.Adam` describes the arguments.

    Marking a row that has no gradient changes no bit of the result.
    """
    count, square = len(stretches) - tables[:, 1].sum(), np.float64(0)
    for k in range(count):
        part = gradient[stretches[k, 0] : stretches[k, 1]]
        square += inner(part, part)
    for t in range(len(tables)):
        first, rows, marks = tables[t, 0], tables[t, 1], words(tables[t, 2])
        for word in range(-(-rows // _BITS)):
            bits, row = np.int64(marks[word]), word * _BITS
            marks[word] = 0
            while bits and row < rows:
                if bits & 1:
                    start = first + row * WIDTH
                    part = gradient[start : start + WIDTH]
                    if part.any():
                        stretches[count, 0], stretches[count, 1] = start, start + WIDTH
                        count, square = count + 1, square + inner(part, part)
                bits, row = bits >> 1, row + 1
    found[0], found[1] = count, square
