"""Batch normalisation (Ioffe and Szegedy 2015), for critics. No policy has it."""

import torch
from torch import Tensor, nn

EPSILON, MOMENTUM = 1e-5, 0.03


class BatchNorm(nn.Module):
    """Standardises each unit by its running statistics, or if asked by those of the batch, which then move them.

    The statistics are parameters that no gradient reaches. So they lie among the weights that kernels are given.
    """

    def __init__(self, units: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(units)), nn.Parameter(torch.zeros(units))
        self.mean, self.var = nn.Parameter(torch.zeros(units)), nn.Parameter(torch.ones(units))

    def forward(self, x: Tensor, learning: int = 0) -> Tensor:
        """If some first rows are `learning`, it goes by the batch. The other rows then count as constants."""
        mean, var = self.mean.detach(), self.var.detach()
        if learning:
            x = torch.cat([x[:learning], x[learning:].detach()])
            batch_var, batch_mean = torch.var_mean(x, 0, correction=0)
            mean.lerp_(batch_mean.detach(), MOMENTUM)
            var.lerp_(batch_var.detach(), MOMENTUM)
            mean, var = batch_mean, batch_var
        return torch.addcmul(self.bias, x - mean, self.weight * (var + EPSILON).rsqrt())
