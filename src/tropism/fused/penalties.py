"""The twin of the penalties in `maths/regularisers.py`. It reads the unroll that the actor's own loss has just made."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from tropism.fused.flat import Shared
from tropism.fused.memory import FusedMemory


class PenaltiesTwin:
    def __init__(self, memory: FusedMemory, shared: Shared, matrices: Sequence[Tensor]) -> None:
        """`matrices` are those that `weight_penalty` is for."""
        assert memory.core is not None
        self._memory, self._tanh = memory, memory.core.kind == "rnn"
        self._matrices = [(shared.weights_of([matrix]), shared.gradient_of([matrix])) for matrix in matrices]
        recurrent, size = [memory.core.layer.weight_hh_l0], memory.core.size
        self._recurrent = shared.weights_of(recurrent).reshape(-1, size)
        self._recurrent_gradient = shared.gradient_of(recurrent).reshape(-1, size)

    def knows(self, name: str) -> bool:
        """A gated core's Jacobian needs second derivatives, which only autograd has."""
        return name != "dynamics_penalty" or self._tanh

    def backward(
        self, weights: Mapping[str, float], trained: np.ndarray, units: Sequence[int], rates: np.ndarray | None
    ) -> dict[str, float]:
        """Add the gradients of the penalties in `weights`, and give each one's value.

        `trained` is a bool [T, B], and `rates` [T, B, N] are what `units` are fitted to.
        """
        all_hidden, all_drive = self._memory.activity()
        rows = np.flatnonzero(trained)
        hidden, drive, count = all_hidden[rows], all_drive[rows], max(len(rows), 1)
        d_hidden, d_drive, found = np.zeros_like(hidden), np.zeros_like(drive), {}
        if weight := weights.get("activity_penalty"):
            found["activity_penalty"] = float(np.square(hidden).sum() + np.square(drive).sum()) / count
            d_hidden += 2 * weight / count * hidden
            d_drive += 2 * weight / count * drive
        if weight := weights.get("weight_penalty"):
            found["weight_penalty"] = sum(float(np.square(matrix).sum()) for matrix, _ in self._matrices)
            for matrix, gradient in self._matrices:
                gradient += 2 * weight * matrix
        if weight := weights.get("dynamics_penalty"):
            slopes, row_squares = 1 - np.square(hidden), np.square(self._recurrent).sum(1)
            gains = np.square(slopes).sum(0) / count
            found["dynamics_penalty"] = float((gains * row_squares).sum())
            d_hidden -= 4 * weight / count * hidden * slopes * row_squares
            self._recurrent_gradient += 2 * weight * gains[:, None] * self._recurrent
        if (weight := weights.get("fit_penalty")) and rates is not None:
            wanted = rates.reshape(trained.size, -1)[rows]
            misses, recorded = np.nan_to_num(hidden[:, units] - wanted), max(int((~np.isnan(wanted)).any(1).sum()), 1)
            found["fit_penalty"] = float(np.square(misses).sum()) / recorded
            d_hidden[:, units] += 2 * weight / recorded * misses
        self._memory.backward_from_activity(rows, d_hidden, d_drive)
        return found
