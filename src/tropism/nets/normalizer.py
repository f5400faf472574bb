"""Running standardisation of observations."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tropism.maths.moments import Moments

CLIP = 10.0
_ROUNDING = 1e-12  # a spread below this share of the mean is float64's own noise on a constant
_TINY = 1e-300


def steadied(mean: Any, var: Any, version: int, rounding: float = _ROUNDING, tiny: Any = _TINY) -> Any:
    """The variance to divide by, for arrays or tensors. No unit is too small for it.

    A feature that has never varied has no unit to go by, and nothing has been learnt of it. Its variance is made so
    large that it reads as 0, whatever it holds later.
    """
    return var + 1e-8 if version == 1 else var + (var <= (rounding * mean) ** 2) / tiny


class Normalizer(nn.Module):
    """Standardises [..., size] in float64, so that observations far from zero keep their detail.

    It changes only in `update`, which learners call between iterations. Acting and evaluating never move it.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    tiny: Tensor

    def __init__(self, size: int, enabled: bool, version: int) -> None:
        super().__init__()
        self.enabled, self.version = enabled, version
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))
        # A buffer, because an exported graph would round a literal to float32, and so to 0.
        self.register_buffer("tiny", torch.tensor([_TINY], dtype=torch.float64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        deviation = steadied(self.mean, self.var, self.version, tiny=self.tiny).sqrt()
        return ((x.double() - self.mean) / deviation).clamp(-CLIP, CLIP)

    def update(self, fresh: Moments) -> None:
        """Add a sample's moments."""
        if self.enabled:
            merged = Moments(self.count.item(), self.mean.cpu().numpy(), self.var.cpu().numpy()).merge(fresh)
            self.count.fill_(merged.n)
            self.mean.copy_(torch.from_numpy(merged.mean))
            self.var.copy_(torch.from_numpy(merged.var))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The statistics follow the policy to a device, but stay float64 whatever it is converted to."""

        def moved(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(moved, recurse)


class RunningMoments(nn.Module):
    """A running mean and variance, merged a batch at a time (Chan et al. 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def update(self, batch: Tensor) -> None:
        self.count += len(batch)
        share = len(batch) / int(self.count)
        mean = batch.mean(0)
        variance, shift = (batch - mean).square_().mean(0), mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)


class ImageNormalizer(RunningMoments):
    """Takes each pixel's mean from images in [0, 1], so that what moves stands out from the scenery.

    All pixels are divided by one deviation, or a corner that seldom changes would outweigh the rest. Nothing is
    clipped, which could make two colours alike. Instead the deviation has a floor that keeps results within `CLIP`.
    """

    def forward(self, images: Tensor) -> Tensor:
        """It works in place."""
        return images.sub_(self.mean).mul_(self.variance.mean().clamp(min=CLIP**-2).rsqrt())
