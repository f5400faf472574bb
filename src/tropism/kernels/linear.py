"""The linear layer's operation. Its weights are the matrix [out, in], and then the bias."""

from typing import Any

import numpy as np

from tropism.kernels.blocks import GROUP, PANEL, add_rows, pack, packed_product, product
from tropism.kernels.jit import addressed, inlined
from tropism.kernels.matmul import ADD, SET, inner_of_rows, transposition
from tropism.kernels.vectors import LINE, matrix

_FEW = 2  # outputs, up to which each is an inner product
_DEPTH = 512  # rows that are packed at once, so that a group has room for at least one of the widest panels


def backward_for(inputs: int, outputs: int) -> Any:
    """The faster one. Packing pays where the rows are long, and each is used often. Both give the same bits."""
    return wide_backward if inputs >= 192 and outputs >= 32 else backward


def room(rows: int, inputs: int, outputs: int) -> int:
    """It keeps its matrix transposed, in panels."""
    wide = backward_for(inputs, outputs) is wide_backward
    return wide_room(rows, inputs, outputs) if wide else _panels_size(inputs, outputs)


def wide_room(rows: int, inputs: int, outputs: int) -> int:
    """After the matrix come a group of panels, and then d transposed."""
    return _panels_size(inputs, outputs) + GROUP + rows * outputs


@inlined
def _panels_size(inputs: int, outputs: int) -> int:
    return inputs * (outputs + -outputs % PANEL)


@addressed
def forward(w: np.ndarray, x: np.ndarray, y: np.ndarray, kept: np.ndarray, changed: bool) -> None:
    """A row's result has the same bits however many rows there are, so workers can share a batch out."""
    inputs, outputs = x.shape[1], y.shape[1]
    bias = matrix(w, outputs * inputs, 1, outputs)
    if outputs <= _FEW:
        weight = matrix(w, 0, outputs, inputs)
        for j in range(outputs):
            for i in range(len(y)):
                y[i, j] = inner_of_rows(x, i, weight, j) + bias[0, j]
        return
    if changed:
        for j in range(0, outputs, PANEL):
            units = matrix(w, j * inputs, min(PANEL, outputs - j), inputs)
            transposition(units, matrix(kept, j * inputs, inputs, PANEL))
    packed_product(x, matrix(kept, 0, inputs, PANEL), y, False, bias)


@addressed
def backward(
    w: np.ndarray, x: np.ndarray, y: np.ndarray, kept: np.ndarray, d: np.ndarray, d_x: np.ndarray, gradient: np.ndarray
) -> None:
    inputs, outputs = x.shape[1], d.shape[1]
    if len(gradient):
        product(d.T, x, matrix(gradient, 0, outputs, inputs), True)
        add_rows(d, matrix(gradient, outputs * inputs, 1, outputs))
    product(d, matrix(w, 0, outputs, inputs), d_x, False)


@inlined
def _pack_and_multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool, panels: np.ndarray) -> None:
    for k in range(0, len(b), _DEPTH):
        end = min(k + _DEPTH, len(b))
        width = len(panels) // (end - k) * PANEL
        for j in range(0, c.shape[1], width):
            pack(b[k:end, j : j + width], panels)
            packed_product(a[:, k:end], panels, c[:, j : j + width], add or k > 0, None)


@addressed
def wide_backward(
    w: np.ndarray, x: np.ndarray, y: np.ndarray, kept: np.ndarray, d: np.ndarray, d_x: np.ndarray, gradient: np.ndarray
) -> None:
    """Long rows begin at addresses that compete for the same few places in the cache, so columns are copied first."""
    (rows, inputs), outputs = x.shape, d.shape[1]
    start = _panels_size(inputs, outputs)
    panels, transposed = matrix(kept, start, GROUP // PANEL, PANEL), matrix(kept, start + GROUP, outputs, rows)
    if len(gradient):
        for i in range(0, rows, LINE):  # so that each cache line is read once, and written once
            transposition(d[i : i + LINE], transposed[:, i:])
        _pack_and_multiply(transposed, x, matrix(gradient, 0, outputs, inputs), ADD, panels)
        add_rows(d, matrix(gradient, outputs * inputs, 1, outputs))
    if len(d_x):
        _pack_and_multiply(d, matrix(w, 0, outputs, inputs), d_x, SET, panels)
