"""Penalties that push a recurrent actor towards brain-like solutions (Sussillo et al. 2015).

Each is a scalar. Those that depend on activity are means over the steps where `valid`, a bool [T, B], is true.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, values, 0.0).sum() / valid.sum().clamp(min=1)


def activity(rates: Tensor, valid: Tensor) -> Tensor:
    """The squared activity of a layer, [T, B, H], summed over its units."""
    return _mean(rates.square().sum(-1), valid)


def weights(*matrices: Tensor) -> Tensor:
    """The sum of squared weights."""
    return torch.stack([matrix.square().sum() for matrix in matrices]).sum()


def tanh_dynamics(hidden: Tensor, recurrent: Tensor, valid: Tensor) -> Tensor:
    """|dh'/dh|_F^2 for h' = tanh(W h + ...), from h' [T, B, H] and W: the sum over i of (1 - h'_i^2)^2 |W[i]|^2."""
    return _mean((1 - hidden.square()).square() @ recurrent.square().sum(1), valid)


def dynamics(step: Callable[[Tensor], Tensor], states: Tensor, probes: Tensor, valid: Tensor) -> Tensor:
    """|dh'/dh|_F^2 for any `step` of `states` [T, B, S], as |v^T J|^2 for each of the `probes` v [T, B, S].

    For random signs this is unbiased (Hutchinson 1989), and costs one backward pass where J itself would cost S.
    """
    states = states if states.requires_grad else states.detach().requires_grad_()
    (projected,) = torch.autograd.grad(step(states), states, probes, create_graph=True)
    return _mean(projected.square().sum(-1), valid)


def rate_fit(units: Tensor, rates: Tensor, valid: Tensor) -> Tensor:
    """The squared distance of chosen units [T, B, N] from recorded rates. A NaN rate was not recorded."""
    recorded = ~rates.isnan()
    return _mean(((units - rates.nan_to_num()) * recorded).square().sum(-1), valid & recorded.any(-1))
