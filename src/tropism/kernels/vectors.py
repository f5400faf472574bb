"""Sums over vectors, and views of them as matrices."""

from typing import Any

import numpy as np
from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numpy import float32

from tropism.kernels.jit import lean, reduction


@reduction
def total(x: np.ndarray) -> float32:
    result = float32(0)
    for i in range(len(x)):
        result += x[i]
    return result


@reduction
def inner(x: np.ndarray, y: np.ndarray) -> float32:
    result = float32(0)
    for i in range(len(x)):
        result += x[i] * y[i]
    return result


@intrinsic
def _matrix(_: Any, vector: Any, start: Any, rows: Any, columns: Any) -> Any:
    assert vector.layout == "C"
    result = vector.copy(ndim=2)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(vector)(context, builder, arguments[0])
        view, size = context.make_array(result)(context, builder), source.itemsize
        data, strides = builder.gep(source.data, [arguments[1]]), [builder.mul(arguments[3], size), size]
        context.populate_array(
            view, data=data, shape=list(arguments[2:]), strides=strides, itemsize=size, meminfo=source.meminfo
        )
        return impl_ret_borrowed(context, builder, result, view._getvalue())

    return result(vector, types.intp, types.intp, types.intp), emit


matrix: Any = _matrix
"""`matrix(vector, start, rows, columns)` is a view. Numba's `reshape` calls C, which costs as much as a small layer."""


@lean
def add_to_rows(rows: np.ndarray, vector: np.ndarray) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            rows[i, j] += vector[j]


@lean
def add_rows_to(vector: np.ndarray, rows: np.ndarray) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            vector[j] += rows[i, j]
