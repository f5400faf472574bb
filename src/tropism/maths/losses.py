"""Loss terms, one value for each sample."""

import torch
from torch import Tensor


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's policy loss, -min(r A, clip(r, 1 - c, 1 + c) A) (Schulman et al. 2017, equation 7).

    At r = 1 its gradient is the plain policy gradient, which is what A2C follows.
    """
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r: an unbiased estimate of KL(old, new) that is never negative."""
    return log_ratio.expm1() - log_ratio


def value_loss(error: Tensor, huber: bool) -> Tensor:
    """Half the squared error. Huber's version goes on in a straight line beyond an error of 1."""
    if not huber:
        return 0.5 * error**2
    slope = error.clamp(-1, 1)
    return slope * (error - 0.5 * slope)
