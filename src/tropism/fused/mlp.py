"""An `MLP` run by kernels."""

import numpy as np
from torch import nn

from tropism.fused.flat import Shared
from tropism.fused.layers import layers_of
from tropism.fused.marks import marks_of
from tropism.kernels import layers
from tropism.kernels.lookup import keep_marks
from tropism.nets.mlp import MLP


class FusedMLP:
    """What `forward` and `backward` return are views of a workspace, and last until the next such call."""

    def __init__(self, module: nn.Module, shared: Shared, part: slice = slice(None)) -> None:
        """`part` picks some of its layers."""
        assert isinstance(module, MLP)
        self._layers, chosen = layers_of(module)[part], list(module)[part]
        self._inputs = self._layers[0].inputs if self._layers else module.sizes[0]
        parameters = [parameter for layer in chosen for parameter in layer.parameters()]
        self._vectors = shared.weights_of(parameters), shared.gradient_of(parameters)
        self._marks = marks_of(module.lookup) if module.lookup in chosen and module.lookup else None
        self._net: layers.Net | None = None

    def net(self, rows: int) -> layers.Net:
        """The network, with room for this many rows."""
        if self._net is None or rows > self._net.rows:
            self._net = layers.make_net(self._layers, self._inputs, rows, *self._vectors)
            if self._marks is not None:
                keep_marks(self._net.work[self._net.operations[0]["kept"] :], self._marks)
        return self._net

    def forward(self, x: np.ndarray) -> np.ndarray:
        """[N, in] to [N, out]."""
        if not self._layers:
            return x
        net = self.net(len(x))
        _view(net, net.x, len(x), net.inputs)[:] = x
        layers.forward(net, len(x), True)
        return _view(net, net.y, len(x), net.outputs)

    def backward(self, d: np.ndarray, *, to_input: bool = False) -> np.ndarray:
        """Take dL/d(output) of the last `forward` to the weights' gradients, and to dL/dx if that is asked for."""
        if not self._layers:
            return d
        net = self.net(len(d))
        _view(net, net.d_y, len(d), net.outputs)[:] = d
        layers.backward(net, len(d), True, to_input)
        return self.d_inputs(len(d))

    def d_inputs(self, rows: int) -> np.ndarray:
        """dL/dx, as the last backward pass left it."""
        net = self.net(rows)
        return _view(net, net.d_x, rows, net.inputs)


def _view(net: layers.Net, start: int, rows: int, columns: int) -> np.ndarray:
    return net.work[start : start + rows * columns].reshape(rows, columns)
