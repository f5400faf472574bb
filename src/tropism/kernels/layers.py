"""A network as a list of layer operations, with every place in its memory worked out once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import types

from tropism.kernels import batch_norm
from tropism.kernels.addresses import MATRIX, VECTOR, by_address
from tropism.kernels.jit import inlined, lean
from tropism.kernels.linear import backward_for
from tropism.kernels.operations import BATCH_NORM, COPY, KINDS, LINEAR
from tropism.kernels.vectors import LINE, aligned, matrix

_call_forward, _forward_address = by_address(VECTOR, MATRIX, MATRIX, VECTOR, types.boolean)
_call_backward, _backward_address = by_address(VECTOR, MATRIX, MATRIX, VECTOR, MATRIX, MATRIX, VECTOR)
NO_GRADIENT = np.zeros(0, np.float32)


class Layer(NamedTuple):
    kind: int  # in `operations.KINDS`
    inputs: int  # units
    outputs: int
    weights: int  # how many it has


_FIELDS = ("kind", "forward", "backward", "inputs", "outputs", "weights", "x", "y", "kept", "d", "d_x")
_OPERATION = np.dtype([(name, np.int64) for name in _FIELDS])
"""Its kind, functions' addresses and sizes, where its weights begin, and where each argument lies in the workspace."""


class Net(NamedTuple):
    """Write the inputs at `work[x:]` and call `forward`. Then write dL/d(outputs) at `work[d_y:]`, and `backward`."""

    weights: np.ndarray
    gradient: np.ndarray  # empty if it does not learn
    work: np.ndarray
    operations: np.ndarray
    rows: int  # the most that it has room for
    inputs: int
    outputs: int
    x: int
    y: int
    d_x: int
    d_y: int


def make_net(layers: Sequence[Layer], inputs: int, rows: int, weights: np.ndarray, gradient: np.ndarray) -> Net:
    """Lay the layers out, and compile those of their functions that will be called."""
    end, learns = 0, len(gradient) > 0 or not layers

    def reserve(floats: int) -> int:
        nonlocal end
        start, end = end, end + floats + -floats % LINE
        return start

    layers = _with_copies(layers)
    widest = max([inputs, *(layer.outputs for layer in layers)])
    gradients = [reserve(rows * widest * learns) for _ in range(2)]  # they take turns, from layer to layer
    first = x = reserve(rows * inputs)
    operations, weight, side = [], 0, 0
    for layer in layers:
        kind = KINDS[layer.kind]
        y, after = (x, side) if kind.in_place else (reserve(rows * layer.outputs), 1 - side)
        back = backward_for(layer.inputs, layer.outputs) if layer.kind == LINEAR else kind.backward
        functions = _forward_address(kind.forward), _backward_address(back) if learns else 0
        places = x, y, reserve(kind.room(rows, layer.inputs, layer.outputs)), gradients[after], gradients[side]
        operations.append((layer.kind, *functions, layer.inputs, layer.outputs, weight, *places))
        x, side, weight = y, after, weight + layer.weights
    sizes = rows, inputs, layers[-1].outputs if layers else inputs
    table = np.array(operations, _OPERATION)
    return Net(weights, gradient, aligned(end), table, *sizes, first, x, gradients[0], gradients[side])


def with_running_statistics(net: Net) -> Net:
    """The same network in the same workspace, whose batch normalisations go by their running statistics."""
    operations, normalising = net.operations.copy(), net.operations["kind"] == BATCH_NORM
    if normalising.any():
        operations["forward"][normalising] = _forward_address(batch_norm.by_running)
        operations["backward"][normalising] = _backward_address(batch_norm.through_running)
    return net._replace(operations=operations)


def _with_copies(layers: Sequence[Layer]) -> list[Layer]:
    """Add a copy before each layer that would overwrite what is still needed: the input, or a layer's own output."""
    result, needed = list[Layer](), True
    for layer in layers:
        if needed and KINDS[layer.kind].in_place:
            result.append(Layer(COPY, layer.inputs, layer.inputs, 0))
        result.append(layer)
        needed = KINDS[layer.kind].reads_output
    return result


@inlined
def run_forward(net: Net, rows: int, changed: bool) -> None:
    """`changed` says that the weights may have changed since the last call."""
    work = net.work
    for index in range(len(net.operations)):
        op = net.operations[index]
        x, y = matrix(work, op.x, rows, op.inputs), matrix(work, op.y, rows, op.outputs)
        _call_forward(op.forward, (net.weights[op.weights :], x, y, work[op.kept :], changed))


@inlined
def run_backward(net: Net, rows: int, to_weights: bool, to_input: bool) -> None:
    """Add dL/d(weights) to the gradient if `to_weights`, and leave dL/d(inputs) at `work[d_x:]` if `to_input`."""
    work = net.work
    for index in range(len(net.operations) - 1, -1, -1):
        op = net.operations[index]
        x, y = matrix(work, op.x, rows, op.inputs), matrix(work, op.y, rows, op.outputs)
        d = matrix(work, op.d, rows, op.outputs)
        d_x = matrix(work, op.d_x, rows if index or to_input else 0, op.inputs)
        gradient = net.gradient[op.weights if to_weights else len(net.gradient) :]
        _call_backward(op.backward, (net.weights[op.weights :], x, y, work[op.kept :], d, d_x, gradient))


forward, backward = lean(run_forward), lean(run_backward)
"""The same, to be called from Python."""
