"""A policy's evolving parameters as one flat vector."""

import numpy as np
import torch

from tropism.errors import UsageError
from tropism.policy import Policy


class Genome:
    """Every trainable parameter but a Gaussian's free deviations and a value's own weights, which would only drift.

    Buffers, such as observation or BatchNorm statistics, are no part of it.
    """

    def __init__(self, policy: Policy) -> None:
        acting = set(policy.acting_weights() if getattr(policy, "value_size", 0) else policy.parameters())
        named = [(name, p) for name, p in policy.named_parameters() if p.requires_grad and p in acting]
        self.parameters = {name: p for name, p in named if not name.startswith("head.")}
        self.shapes = [tuple(p.shape) for p in self.parameters.values()]
        self.sizes = [p.numel() for p in self.parameters.values()]
        self.size = sum(self.sizes)
        if not self.size:
            raise UsageError("The policy has no trainable parameters to evolve.")

    def read(self) -> np.ndarray:
        return torch.cat([p.detach().flatten().float().cpu() for p in self.parameters.values()]).numpy()

    def split(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Each parameter's stretch of the last axis."""
        return np.split(vectors, np.cumsum(self.sizes[:-1], dtype=int), axis=-1)

    def places(self, parameter: torch.Tensor) -> np.ndarray:
        """Where each of a parameter's entries lies in the vector."""
        index = [id(p) for p in self.parameters.values()].index(id(parameter))
        return sum(self.sizes[:index]) + np.arange(parameter.numel()).reshape(parameter.shape)

    def write(self, vector: np.ndarray) -> None:
        for parameter, values in zip(self.parameters.values(), self.split(vector)):
            parameter.detach().copy_(torch.from_numpy(values).view(parameter.shape))
