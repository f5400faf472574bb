"""The built-in optimiser, and the memory that it works on: modules' weights, end to end in one vector.

NumPy owns that, never PyTorch, which frees a tensor's memory under any other view of it when the tensor is shared with
another process. The parameters are views of it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import OwnKernel
from tropism.errors import UsageError
from tropism.fused.built_in import kind_of
from tropism.kernels.adam import MAX_NORM, RATES, SCALE, adam_step
from tropism.kernels.lookup import no_marks
from tropism.kernels.vectors import aligned
from tropism.nets.lookup import Lookup


class FlatAdam:
    """Adam, with the clipping of the gradient, in one kernel call. On autograd it spares a dispatch for every tensor.

    The tables of `lookups` learn only in the rows that have a gradient, as in PyTorch's SparseAdam.
    """

    def __init__(
        self,
        rates: dict[nn.Parameter, float],
        lr: float,
        max_norm: float,
        epsilon: float,
        lookups: Sequence[Lookup] = (),
    ) -> None:
        self.lr, self._rates, self._memory = lr, rates, Shared(rates)
        memory, marks = self._memory, {each.table: _marks_of(each) for each in lookups if kind_of(each) is not None}
        self._moments, self._steps = np.zeros((2, len(memory.weights)), np.float32), np.zeros(1, np.int64)
        self._settings = np.array([1, epsilon, min(max_norm, 1e30), *rates.values()], np.float32)
        places = [marks[weights].data_ptr() if weights in marks else 0 for weights in rates]
        self._stretches = np.array([(*edges, place) for edges, place in zip(pairwise(memory.edges), places)], np.int64)
        arrays = memory.weights, memory.gradient, self._moments, self._settings, self._steps, self._stretches
        numbers = *(array.ctypes.data for array in arrays), len(memory.weights), len(rates)
        state = torch.from_numpy(self._moments), torch.from_numpy(self._steps), *marks.values()
        self._kernel = OwnKernel(adam_step, numbers, [()], (*memory.views, *state), cost=40 * len(memory.weights))

    def schedule(self, scale: float) -> None:
        """From now on, step at `scale` times the learning rate."""
        self._settings[SCALE] = scale

    def retune(self, rates: dict[nn.Parameter, float], lr: float, max_norm: float) -> None:
        """The rates count from the next `discard` on."""
        self._rates.update({weights: rates[weights] for weights in self._rates})
        self.lr, self._settings[MAX_NORM] = lr, min(max_norm, 1e30)

    def step(self) -> Tensor:
        """Gives the gradient's norm before clipping. The weights stay as they are unless that is finite."""
        return self._kernel()[0]

    def discard(self) -> None:
        """Zero the gradient without a step. Learners begin with this, since a user's loop may have left anything.

        Weights that it has frozen then stay as they are, whatever their momentum.
        """
        self._memory.reclaim()
        self._memory.gradient.fill(0)
        self._settings[RATES:] = [rate * weights.requires_grad for weights, rate in self._rates.items()]

    def state(self) -> dict[str, Any]:
        return {"moments": self._moments, "steps": int(self._steps[0])}

    def restore(self, state: dict[str, Any]) -> None:
        if "moments" not in state:
            raise UsageError("This run was trained with your own optimizer=. Supply the same.")
        self._moments[:], self._steps[0] = state["moments"], state["steps"]


def _marks_of(lookup: Lookup) -> Tensor:
    if lookup.marks is None:
        lookup.marks = torch.from_numpy(no_marks(len(lookup.table)).view(np.uint8))
        lookup.table.register_hook(partial(_mark_every_row, lookup.marks))
    return lookup.marks


def _mark_every_row(marks: Tensor, gradient: Tensor | None) -> None:
    """Autograd does not say which rows it has added to."""
    if gradient is not None:
        marks.fill_(255)


def views_like(parameters: Sequence[Tensor], vector: np.ndarray) -> Sequence[Tensor]:
    """Consecutive views of a vector, with the parameters' shapes and memory formats (channels-last, say)."""
    views, start = [], 0
    for parameter in parameters:
        own = torch.from_numpy(vector[start : start + parameter.numel()])  # a storage each, as parameters usually have
        views.append(own.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride()))
        start += parameter.numel()
    return views


class Shared:
    """The one owner of the weights and gradients that kernels and PyTorch both write."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self.edges = np.array([0, *accumulate(p.numel() for p in self._parameters)])
        self.weights, self.gradient = aligned(self.edges[-1]), aligned(self.edges[-1])
        self.gradient.fill(0)
        self._addresses = [self.weights[start:].ctypes.data for start in self.edges[:-1]]
        self.views = [*views_like(self._parameters, self.weights), *views_like(self._parameters, self.gradient)]
        """A tensor for each parameter's stretch of the weights, and then of the gradient."""
        self._adopt()

    def reclaim(self) -> None:
        """Make the parameters views of this memory again, after a user's code may have moved or converted them."""
        with torch._C.DisableTorchFunction():
            for parameter, address, gradient in zip(self._parameters, self._addresses, self._gradients):
                if parameter.data_ptr() != address:
                    return self._adopt()
                if parameter.requires_grad and parameter.grad is not gradient:
                    parameter.grad = gradient
        return None

    def _adopt(self) -> None:
        """The views are made afresh, since sharing a tensor with another process moves it."""
        self._gradients = views_like(self._parameters, self.gradient)
        for parameter, weights, gradient in zip(
            self._parameters, views_like(self._parameters, self.weights), self._gradients
        ):
            weights.copy_(parameter.detach())
            parameter.grad = None
            parameter.data = weights
            if parameter.requires_grad:
                parameter.grad = gradient
