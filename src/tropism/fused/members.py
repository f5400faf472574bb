"""A population of the built-in networks, run by kernels: each row goes through its own member's weights."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn

from tropism.fused.layers import lay_out
from tropism.fused.memory import with_feedback
from tropism.fused.policy import FusedPolicy
from tropism.fused.scratch import aligned
from tropism.kernels import members, recurrence
from tropism.kernels.layers import LINEAR, OPERATION
from tropism.nets.memory import Inputs
from tropism.nets.mlp import MLP
from tropism.search.population import Population

if TYPE_CHECKING:
    from tropism.policy import Policy

Places = Callable[[Tensor], np.ndarray]
"""Where each of a parameter's entries lies in a member's vector."""


class Stack:
    """Consecutive layers, and where in a member's vector their packed weights come from."""

    def __init__(self, operations: np.ndarray, inputs: int, places: Iterable[list[np.ndarray]]) -> None:
        """`places` has those of each operation's parameters."""
        operations, blocks = operations.copy(), [np.zeros(0)]
        for index, (op, own) in enumerate(zip(operations, places)):
            if op["kind"] == LINEAR and index == len(operations) - 1:
                rows = np.concatenate(own, axis=None)[None]
            else:  # a row for each input, and for each vector such as a bias
                rows = np.vstack([part.T for part in own] or [np.zeros(0)])
            op["weights"] = sum(map(len, blocks))
            blocks.append(np.pad(rows, ((0, 0), (0, -rows.shape[1] % members.LINE))).ravel())
        sizes = [inputs, *operations["outputs"].tolist()]
        self.layers = members.Layers(operations, inputs, sizes[-1], max(sizes))
        self.order = np.concatenate(blocks).astype(np.uint32)

    @classmethod
    def of(cls, mlp: nn.Module, places: Places) -> "Stack":
        assert isinstance(mlp, MLP)
        return cls(lay_out(mlp).operations, mlp.sizes[0], ([*map(places, layer.parameters())] for layer in mlp))

    def load(self, vectors: np.ndarray) -> None:
        self._packed = pack(self.order, vectors)

    def __call__(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return members.forward_each(self.layers, self._packed, rows, x)


def pack(order: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    packed = aligned(len(vectors) * len(order)).reshape(len(vectors), len(order))
    members.pack(order, vectors, packed)
    return packed


class Packed:
    def __init__(self, policy: "Policy", places: Places) -> None:
        shared = FusedPolicy(policy)  # for what members have in common: the statistics, and a Gaussian's deviations
        self.observer, self.choose, self.mlp = shared.observer, shared.choose, Stack.of(policy.mlp, places)
        self._memory, self._core, self.recurrent = policy.memory, policy.memory.core, policy.recurrent
        if self._core is not None:
            w_ih, w_hh, b_ih, b_hh = self._core.parameters()
            gates = np.array([(LINEAR, w_ih.shape[1], len(w_ih), 0, 0, 0, 0)], OPERATION)
            self._input_layer = Stack.of(policy.memory.input_layer, places)
            self._gates = Stack(gates, w_ih.shape[1], [[places(w_ih), places(b_ih)]])
            self._order = np.append(places(w_hh).T, places(b_hh)).astype(np.uint32)

    def load(self, population: Population, chunk: slice) -> None:
        vectors = population[chunk]
        self.mlp.load(vectors)
        if self._core is not None:
            self._input_layer.load(vectors)
            self._gates.load(vectors)
            self._recurrent = pack(self._order, vectors)

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.observer.vector(inputs.obs, len(rows))
        if self._core is not None:
            x, state = self._input_layer(rows, with_feedback(self._memory, x, inputs)), state.copy()
            members.step_each(recurrence.CODES[self._core.kind], self._recurrent, rows, self._gates(rows, x), state)
            h = state[:, : self._core.size]
            x = np.concatenate([h, x] if self._memory.settings.core_skip else [h], axis=1)
        return self.mlp(rows, x), state
