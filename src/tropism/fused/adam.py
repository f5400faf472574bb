"""The twin of PyTorch's Adam."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn

from tropism.errors import DivergenceError, UsageError
from tropism.fused.flat import Shared
from tropism.fused.layers import kind_of
from tropism.fused.marks import marks_of
from tropism.kernels.adam import Adam, adam_step, finder_address, unit_rows
from tropism.kernels.lookup import find_rows
from tropism.nets.lookup import Lookup


class FlatAdam:
    """Adam in one kernel call. It serves the autograd path too, where it spares a dispatch for every tensor.

    The tables of `lookups` learn at `lr`, and only in the rows that have a gradient, as in PyTorch's SparseAdam.
    The rows of the `unit` matrices are kept at length 1.
    """

    def __init__(
        self,
        rates: dict[nn.Parameter, float],
        lr: float,
        max_norm: float,
        epsilon: float,
        lookups: Sequence[Lookup] = (),
        unit: Sequence[Tensor] = (),
    ) -> None:
        self.memory = Shared(rates)
        self.weights, self.gradient = self.memory.weights, self.memory.gradient
        self.unit = self.memory.matrices(unit)
        self.lr, self.moments = lr, np.zeros((2, len(self.weights)), np.float32)
        lookups = [lookup for lookup in lookups if kind_of(lookup) is not None]
        stretches = dict(zip(rates, pairwise(self.memory.edges)))
        self._marks = [marks_of(lookup) for lookup in lookups]  # the kernel has only their addresses
        tables = [(stretches.pop(each.table)[0], len(each.table), marks_of(each).ctypes.data) for each in lookups]
        rows = sum(len(lookup.table) for lookup in lookups)
        self.adam = Adam(
            self.weights,
            self.gradient,
            self.moments,
            stretches=np.pad(np.array([*stretches.values()], np.int64).reshape(-1, 2), ((0, rows), (0, 0))),
            rates=np.append([rates[parameter] for parameter in stretches], np.full(rows, float(lr))),
            steps=np.zeros(1, np.int64),
            epsilon=float(epsilon),
            max_norm=float(max_norm),
            tables=np.array(tables, np.int64).reshape(-1, 3),
            find_rows=finder_address(find_rows) if lookups else 0,
            found=np.zeros(2),
        )

    @property
    def steps(self) -> int:
        return int(self.adam.steps[0])

    def step(self, scale: float = 1.0) -> float:
        """Take a step at `scale` times the learning rate. Returns the gradient's norm before clipping."""
        norm = DivergenceError.unless_finite(adam_step(self.adam, float(scale)))
        if len(self.unit):
            unit_rows(self.weights, self.unit)
        return norm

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
