"""An `MLP` run by kernels."""

from functools import cached_property

import numpy as np

from tropism.fused.scratch import aligned
from tropism.kernels import activations, mlp
from tropism.nets.flat import flat_gradients, flat_weights
from tropism.nets.mlp import MLP

_NO_GRADIENT = np.zeros(0, np.float32)


class FusedMLP:
    """What `forward` and `backward` return are views of a workspace, and last until the next such call."""

    def __init__(self, module: MLP) -> None:
        self.module = module
        weights, code = flat_weights(module.parameters()).numpy(), activations.CODES[module.activation]
        self.net = mlp.Net(weights, np.array(module.sizes), module.hidden_layers, code, module.layer_norm)
        self._rows, self._work = 0, aligned(0)

    @cached_property
    def gradient(self) -> np.ndarray:
        return flat_gradients(self.module.parameters()).numpy()

    def workspace(self, rows: int) -> np.ndarray:
        if rows > self._rows:
            self._rows, self._work = rows, aligned(mlp.workspace_size(self.net, rows))
        return self._work

    def forward(self, x: np.ndarray) -> np.ndarray:
        """Contiguous float32 [N, in] to [N, out]."""
        self._x = x
        return mlp.forward(self.net, x, self.workspace(len(x)))

    def backward(self, d: np.ndarray, *, to_weights: bool = True, to_input: bool = False) -> np.ndarray:
        """Take dL/d(output) of the last `forward` (overwriting it) to the weights' gradients and to dL/dx, as asked."""
        return mlp.backward(self.net, self._x, self._work, d, self.gradient if to_weights else _NO_GRADIENT, to_input)
