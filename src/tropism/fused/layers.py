"""Which layers have an operation in `kernels/layers.py`, and where each one's weights and activity lie."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from tropism.kernels.activations import LEAK, LEAKY_RELU, RELU, TANH
from tropism.kernels.layers import LAYER_NORM, LINEAR, NORM_EPSILON, OPERATION

_NONLINEARITIES = {nn.Tanh: TANH, nn.ReLU: RELU}


def kind_of(layer: nn.Module) -> int | None:
    """The operation that computes just what this layer does, if there is one."""
    if type(layer) is nn.Linear and layer.bias is not None:
        return LINEAR
    if type(layer) is nn.LayerNorm and layer.bias is not None and np.float32(layer.eps) == NORM_EPSILON:
        return LAYER_NORM
    if type(layer) is nn.LeakyReLU and np.float32(layer.negative_slope) == LEAK:
        return LEAKY_RELU
    return _NONLINEARITIES.get(type(layer))


class Layout(NamedTuple):
    operations: np.ndarray  # of `OPERATION`
    activity: int  # floats that one row's forward pass leaves in the workspace
    widest: int  # units
    largest: int  # floats in the largest weight matrix

    def workspace_size(self, rows: int) -> int:
        return rows * (self.activity + 2 * self.widest) + self.largest


def lay_out(layers: Iterable[nn.Module]) -> Layout:
    """The operations for a list of layers that begins with a linear one."""
    operations: list[tuple] = []
    units, weights, x, end, x_is_needed = 0, 0, 0, 0, False
    for layer in layers:
        kind = kind_of(layer)
        inputs, units = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (units, units)
        y = end if kind == LINEAR or x_is_needed else x
        kept = max(end, y + units)
        operations.append((kind, inputs, units, weights, x, y, kept))
        end = kept + (units + 1 if kind == LAYER_NORM else 0)
        x, x_is_needed = y, kind not in (LINEAR, LAYER_NORM)  # a nonlinearity's slope is read off its output
        weights += sum(parameter.numel() for parameter in layer.parameters())
    table = np.array(operations, OPERATION)
    widest = np.maximum(table["inputs"], table["outputs"]).max(initial=0)
    largest = (table["inputs"] * table["outputs"])[table["kind"] == LINEAR].max(initial=0)
    return Layout(table, end, int(widest), int(largest))
