"""A `Policy` run by kernels."""

from typing import TYPE_CHECKING

import numpy as np

from tropism.fused.choice import head_of
from tropism.fused.flat import Shared
from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.observer import FusedObserver

if TYPE_CHECKING:
    from tropism.policy import Policy


class FusedPolicy:
    """It learns on an optimiser's `shared` memory. `Mirror` is the twin that acts."""

    def __init__(self, policy: "Policy", shared: Shared) -> None:
        self.observer = FusedObserver(policy.observer)
        self.memory = FusedMemory(policy.memory, shared)
        self.mlp = FusedMLP(policy.mlp, shared)
        self.head = head_of(policy, shared.weights_of(policy.head.parameters()))

    def backward(self, d: np.ndarray) -> None:
        self.memory.backward(self.mlp.backward(d, to_input=self.memory.core is not None))
