"""Running standardisation of observations."""

import torch
from torch import Tensor, nn

from tropism.maths.moments import Moments

CLIP = 10.0
EPSILON = 1e-8


class Normalizer(nn.Module):
    """Standardises [..., size] in float64, so that observations far from zero keep their detail.

    It changes only in `update`, which learners call between iterations. Acting and evaluating never move it.
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x.float()
        return ((x.double() - self.mean) / (self.var + EPSILON).sqrt()).clamp(-CLIP, CLIP).float()

    def update(self, fresh: Moments) -> None:
        """Add a sample's moments."""
        if self.enabled:
            merged = Moments(self.count.item(), self.mean.cpu().numpy(), self.var.cpu().numpy()).merge(fresh)
            self.count.fill_(merged.n)
            self.mean.copy_(torch.from_numpy(merged.mean))
            self.var.copy_(torch.from_numpy(merged.var))
