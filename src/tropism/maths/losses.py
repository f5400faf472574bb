"""Loss terms, one value for each sample."""

from torch import Tensor


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r: an unbiased estimate of KL(old, new) that is never negative."""
    return log_ratio.expm1() - log_ratio


def value_loss(error: Tensor, huber: bool) -> Tensor:
    """Half the squared error. Huber's version goes on in a straight line beyond an error of 1."""
    if not huber:
        return 0.5 * error**2
    slope = error.clamp(-1, 1)
    return slope * (error - 0.5 * slope)
