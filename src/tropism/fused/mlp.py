"""An `MLP` run by kernels."""

import numpy as np
from torch import nn

from tropism.fused.flat import Store
from tropism.fused.layers import lay_out
from tropism.fused.scratch import aligned
from tropism.kernels import layers

_NO_GRADIENT = np.zeros(0, np.float32)


class FusedMLP:
    """What `forward` and `backward` return are views of a workspace, and last until the next such call."""

    def __init__(self, module: nn.Module, store: Store) -> None:
        assert isinstance(module, nn.Sequential)
        self._layout = layout = lay_out(module)
        self.net = layers.Net(store.weights_of(module.parameters()), layout.operations, layout.activity, layout.widest)
        self.gradient = store.gradient_of(module.parameters())
        self._rows, self._work = 0, aligned(0)

    def workspace(self, rows: int) -> np.ndarray:
        if rows > self._rows:
            self._rows, self._work = rows, aligned(self._layout.workspace_size(rows))
        return self._work

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Contiguous float32 [N, in] to [N, out]."""
        self._x = x
        return layers.forward(self.net, x, self.workspace(len(x)))

    def backward(self, d: np.ndarray, *, to_weights: bool = True, to_input: bool = False) -> np.ndarray:
        """Take dL/d(output) of the last `forward` (overwriting it) to the weights' gradients and to dL/dx, as asked."""
        gradient = self.gradient if to_weights else _NO_GRADIENT
        return layers.backward(self.net, self._x, self._work, d, gradient, to_input)
