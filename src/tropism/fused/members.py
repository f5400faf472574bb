"""A population of the built-in networks, run by kernels: each row goes through its own member's weights."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from tropism.fused.built_in import layers_of
from tropism.fused.choice import Chooser
from tropism.fused.observer import FusedObserver
from tropism.kernels import members
from tropism.kernels.layers import Layer
from tropism.kernels.lookup import WIDTH
from tropism.kernels.operations import LINEAR
from tropism.kernels.vectors import LINE, aligned
from tropism.nets.mlp import MLP
from tropism.nets.network import PolicyNetwork
from tropism.rollout import Inputs
from tropism.search.population import Population

Places = Callable[[Tensor], np.ndarray]
"""Where each of a parameter's entries lies in a member's vector."""


class Packed:
    """For a policy with no core. One with a core is played step by step, and is as fast from a recording."""

    recurrent = False

    def __init__(self, policy: PolicyNetwork, places: Places) -> None:
        # Members have the statistics in common, and any free deviations of a Gaussian.
        log_std = [parameter.detach().numpy().copy() for parameter in policy.head.parameters()]
        self.observer, self.choose = FusedObserver(policy.observer), Chooser(policy, *log_std)
        mlp = policy.mlp
        assert isinstance(mlp, MLP)
        layers, own, inputs = layers_of(mlp), [[*map(places, layer.parameters())] for layer in mlp], mlp.sizes[0]
        self._ids = mlp.lookup.count if mlp.lookup else 0
        if self._ids:  # each member's table is read where it lies, since an episode uses too little to repay packing
            self._table = slice(own[0][0].min(), own[0][0].max() + 1)
            layers, own, inputs = layers[1:], own[1:], mlp.sizes[1]
        self.layers, self._order = _packing(layers, inputs, own)

    def pack(self, vectors: np.ndarray) -> np.ndarray:
        """Members' weights as `layers` reads them."""
        packed = aligned(len(vectors) * len(self._order)).reshape(len(vectors), -1)
        members.pack(self._order, vectors, packed)
        return packed

    def load(self, population: Population, chunk: slice) -> None:
        vectors = population[chunk]
        self._packed, self._statistics = self.pack(vectors), self.observer.statistics()
        if self._ids:
            self._tables = vectors[:, self._table].reshape(len(vectors), -1, WIDTH)

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.observer.vector(inputs.obs, len(rows), self._statistics)
        if self._ids:
            found = self._tables[rows[:, None], x[:, : self._ids].astype(np.int64)].reshape(len(x), -1)
            x = np.concatenate([found, x[:, self._ids :]], 1, dtype=np.float32)
        return members.forward_each(self.layers, self._packed, rows, x), state


def _packing(layers: list[Layer], inputs: int, places: list[list[np.ndarray]]) -> tuple[members.Layers, np.ndarray]:
    """From the places of each layer's parameters in a member's vector, where each packed weight comes from."""
    operations, blocks = [], list[np.ndarray]()
    for index, (layer, own) in enumerate(zip(layers, places)):
        if layer.kind == LINEAR and index == len(layers) - 1:
            rows = np.concatenate(own, axis=None)[None]
        else:  # a row for each input, and for each vector such as a bias
            rows = np.vstack([part.T for part in own] or [np.zeros(0)])
        operations.append((layer.kind, layer.outputs, sum(map(len, blocks))))
        blocks.append(np.pad(rows, ((0, 0), (0, -rows.shape[1] % LINE))).ravel())
    sizes = [inputs, *(layer.outputs for layer in layers)]
    packed = members.Layers(np.array(operations, members.PACKED_LAYER), inputs, sizes[-1], max(sizes))
    return packed, np.concatenate(blocks).astype(np.uint32)
