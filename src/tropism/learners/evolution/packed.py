"""Members of the built-in networks, run by kernels."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from tropism.fused.scratch import aligned
from tropism.kernels import activations, members, recurrence
from tropism.learners.evolution.genome import Genome
from tropism.nets.mlp import MLP
from tropism.policy import Inputs, Policy
from tropism.policy.actors import FusedPolicy
from tropism.search.population import Population


class Stack:
    """Consecutive layers, and where in the genome their packed weights come from."""

    def __init__(self, layers: members.Layers, genome: Genome, parameters: Iterable[Tensor]) -> None:
        places = np.concatenate([np.zeros(0), *map(genome.places, parameters)], axis=None).astype(np.uint32)
        self.layers, self.order = layers, places[members.packing_order(layers)]

    @classmethod
    def of(cls, mlp: MLP, genome: Genome) -> "Stack":
        activation = activations.CODES[mlp.activation]
        layers = members.Layers(np.array(mlp.sizes), mlp.hidden_layers, activation, mlp.layer_norm)
        return cls(layers, genome, mlp.parameters())

    def load(self, vectors: np.ndarray) -> None:
        self._packed = pack(self.order, vectors)

    def __call__(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return members.forward_each(self.layers, self._packed, rows, x)


def pack(order: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    packed = aligned(len(vectors) * len(order)).reshape(len(vectors), len(order))
    members.pack(order, vectors, packed)
    return packed


class Packed:
    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy.mlp, MLP)
        genome, shared = Genome(policy), FusedPolicy(policy)
        self.observer, self.head, self.mlp = shared.observer, shared.head, Stack.of(policy.mlp, genome)
        self._memory, self._core = shared.memory, policy.memory.core
        if self._core is not None:
            w_ih, w_hh, b_ih, b_hh = self._core.parameters()
            self._input_layer = Stack.of(policy.memory.input_layer, genome)
            self._gates = Stack(members.Layers(np.array(w_ih.shape[::-1]), 0, 0, False), genome, [w_ih, b_ih])
            self._order = np.append(genome.places(w_hh).T, genome.places(b_hh)).astype(np.uint32)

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
            x, state = self._input_layer(rows, self._memory.with_feedback(x, inputs)), state.copy()
            members.step_each(recurrence.CODES[self._core.kind], self._recurrent, rows, self._gates(rows, x), state)
            h = state[:, : self._core.size]
            x = np.concatenate([h, x] if self._memory.settings.core_skip else [h], axis=1)
        return self.mlp(rows, x), state
