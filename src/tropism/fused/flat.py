"""The memory that kernels work on: modules' weights, end to end in one vector.

NumPy owns it, never PyTorch, which frees a tensor's memory under any other view of it when the tensor is shared with
another process. The parameters are views of it.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from tropism.kernels.vectors import aligned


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
        self.parameters = list(parameters)
        self.edges = np.array([0, *accumulate(p.numel() for p in self.parameters)])
        self.weights, self.gradient = aligned(self.edges[-1]), aligned(self.edges[-1])
        self.gradient.fill(0)
        self._numbers = {id(parameter): number for number, parameter in enumerate(self.parameters)}
        self._addresses = [self.weights[start:].ctypes.data for start in self.edges[:-1]]
        self._adopt()

    def weights_of(self, parameters: Iterable[Tensor]) -> np.ndarray:
        """The stretch of the vector that holds some consecutive parameters, such as a module's."""
        return self.weights[self._stretch(parameters)]

    def gradient_of(self, parameters: Iterable[Tensor]) -> np.ndarray:
        return self.gradient[self._stretch(parameters)]

    def matrices(self, parameters: Iterable[Tensor]) -> np.ndarray:
        """[K, 3]: where each of some matrices starts, and its shape."""
        return np.array([(self._stretch([p]).start, *p.shape) for p in parameters], np.int64).reshape(-1, 3)

    def _stretch(self, parameters: Iterable[Tensor]) -> slice:
        numbers = [self._numbers[id(parameter)] for parameter in parameters]
        assert all(later == earlier + 1 for earlier, later in pairwise(numbers))
        return slice(self.edges[numbers[0]], self.edges[numbers[-1] + 1]) if numbers else slice(0)

    def reclaim(self) -> None:
        """Make the parameters views of this memory again, after a user's code may have moved or converted them."""
        for parameter, address, gradient in zip(self.parameters, self._addresses, self._gradients):
            if parameter.data_ptr() != address:
                return self._adopt()
            if parameter.requires_grad:
                parameter.grad = gradient
        return None

    def _adopt(self) -> None:
        self._gradients = views_like(self.parameters, self.gradient)
        for parameter, weights, gradient in zip(
            self.parameters, views_like(self.parameters, self.weights), self._gradients
        ):
            weights.copy_(parameter.detach())
            parameter.grad = None
            parameter.data = weights
            if parameter.requires_grad:
                parameter.grad = gradient
