"""The twin of PyTorch's Adam."""

from typing import Any

import numpy as np
from torch import nn

from tropism.errors import DivergenceError, UsageError
from tropism.fused.flat import Shared
from tropism.kernels.adam import Adam, adam_step


class FlatAdam:
    """Adam in one kernel call. It serves the autograd path too, where it spares a dispatch for every tensor."""

    def __init__(self, rates: dict[nn.Parameter, float], lr: float, max_norm: float, epsilon: float) -> None:
        self.memory = Shared(rates)
        self.weights, self.gradient = self.memory.weights, self.memory.gradient
        self.lr, self.moments = lr, np.zeros((2, len(self.weights)), np.float32)
        schedule = self.memory.edges, np.array([*rates.values()], float), np.zeros(1, np.int64)
        self.adam = Adam(self.weights, self.gradient, self.moments, *schedule, float(epsilon), float(max_norm))

    @property
    def steps(self) -> int:
        return int(self.adam.steps[0])

    def step(self, scale: float = 1.0) -> float:
        """Take a step at `scale` times the learning rate. Returns the gradient's norm before clipping."""
        return DivergenceError.unless_finite(adam_step(self.adam, float(scale)))

    def discard(self) -> None:
        """Zero the gradient without a step. Learners begin with this, since a user's loop may have left anything."""
        self.memory.reclaim()
        self.gradient.fill(0)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments, "steps": self.steps}

    def restore(self, state: dict[str, Any]) -> None:
        if "moments" not in state:
            raise UsageError("This run was trained with your own optimizer=. Supply the same.")
        self.moments[:], self.adam.steps[0] = state["moments"], state["steps"]
