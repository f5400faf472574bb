"""A `Policy` run by kernels."""

from typing import TYPE_CHECKING

import numpy as np

from tropism.fused.choice import Chooser
from tropism.fused.flat import Shared, Snapshot
from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.observer import FusedObserver
from tropism.nets.memory import Inputs

if TYPE_CHECKING:
    from tropism.policy import Policy


class FusedPolicy:
    """It learns on an optimiser's `shared` memory. Without that it acts on a copy of the weights: see `refresh`."""

    def __init__(self, policy: "Policy", shared: Shared | None = None) -> None:
        self.store = store = shared or Snapshot(policy.parameters())
        self.observer = FusedObserver(policy.observer)
        self.memory = FusedMemory(policy.memory, store)
        self.mlp = FusedMLP(policy.mlp, store)
        self.choose = Chooser(policy, store.weights_of(policy.head.parameters()))

    def refresh(self) -> None:
        """Catch up with the policy's weights."""
        if isinstance(self.store, Snapshot):
            self.store.refresh()

    def forward(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last layer's outputs, [T * B, P], and the state after them."""
        remembered, state = self.memory.forward(self.observer.vector(inputs.obs, inputs.starts.size), inputs, state)
        return self.mlp.forward(remembered), state

    def backward(self, d: np.ndarray) -> None:
        self.memory.backward(self.mlp.backward(d, to_input=self.memory.core is not None))
