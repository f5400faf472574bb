"""Running standardisation of observations."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tropism.maths.moments import FLOAT64_NOISE, NO_MOMENTS, Moments, RobustMoments, sample_size, scattered

CLIP = 10.0
KNEE = 4.0
"""Beyond this many deviations, a feature with outliers is compressed by its `tail`."""
NO_CLIP = 1e38  # finite, even as a float32, so that an export can spell it
_TINY = 1e-300


def safe_variance(mean: Any, var: Any, version: int, noise: float = FLOAT64_NOISE, tiny: Any = _TINY) -> Any:
    """The running variance, with no epsilon, for arrays or tensors.

    A constant feature gets a huge one, so that it normalises to 0 whatever it holds later: nothing has been learnt of
    it, and it has no unit to go by.
    """
    return var + 1e-8 if version == 1 else var + (var <= (noise * mean) ** 2) / tiny


def rounding_of(dtype: Any, size: int) -> np.ndarray:
    """For `size` features of a dtype, the deviation that rounding alone gives them, as a share of their mean."""
    if np.dtype(dtype).kind != "f":
        return np.zeros(size)
    return np.full(size, 2 * max(float(np.finfo(dtype).eps), float(np.finfo(np.float32).eps)))


def moments_of(rows: Any) -> Moments:
    """`Moments.of`, for an array or for a tensor on a GPU."""
    if not isinstance(rows, Tensor):
        return Moments.of(rows)
    n, size = len(rows), sample_size(rows.shape[1])
    var, mean = torch.var_mean(rows.double(), 0, correction=0)
    sample = rows if n <= size else rows[torch.as_tensor(scattered(size, n, n), device=rows.device)]
    found = torch.vstack([mean, var, sample.double()]).numpy(force=True)
    return Moments(n, found[0], found[1], found[2:])


class Normalizer(nn.Module):
    """Standardises [..., size] in float64, so that observations far from zero keep their detail.

    It changes only in `update`, which learners call between iterations. Acting and evaluating never move it.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    tail: Tensor
    tiny: Tensor

    def __init__(
        self, rounding: np.ndarray, enabled: bool, version: int, fixed_clip: float | None = None, balance: bool = False
    ) -> None:
        """`rounding` has an entry for each feature, from `rounding_of`.

        With `fixed_clip` nothing moves the statistics. A feature whose `tail` is 0 is clipped there, and one whose
        `tail` is 1 is not clipped at all.
        """
        super().__init__()
        self.enabled, self.version, self._rounding = enabled, version, rounding
        self.fixed, self._balance = fixed_clip is not None, balance
        self.knee, self.clip = (KNEE, CLIP) if fixed_clip is None else (fixed_clip, NO_CLIP)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(len(rounding), dtype=torch.float64))
        self.register_buffer("var", torch.ones(len(rounding), dtype=torch.float64))
        self.register_buffer("tail", torch.ones(len(rounding), dtype=torch.float64), persistent=version > 2)
        # A buffer, because an exported graph would round a literal to float32, and so to 0.
        self.register_buffer("tiny", torch.tensor([_TINY], dtype=torch.float64), persistent=False)
        self._moments: RobustMoments | None = None  # behind the buffers, in training
        self._written = b""  # the buffers as `update` left them

    def deviation(self) -> Tensor:
        return safe_variance(self.mean, self.var, self.version, tiny=self.tiny).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        if not self.enabled:
            return x
        scores = (x.double() - self.mean) / self.deviation()
        near = scores.clamp(-self.knee, self.knee)
        return (near + self.tail * (scores - near)).clamp(-self.clip, self.clip)

    def mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """A copy of the mean, and 1 over the deviation."""
        mean, var = self.mean.numpy(force=True).copy(), self.var.numpy(force=True)
        return mean, 1 / np.sqrt(safe_variance(mean, var, self.version))

    def update(self, fresh: Moments) -> None:
        """Add some observations' moments."""
        if not self.enabled or self.fixed or not fresh.n:
            return
        mean, var = self.mean.numpy(force=True), self.var.numpy(force=True)
        if self._moments is None or self._written != mean.tobytes() + var.tobytes():  # they were loaded, or set
            self._moments = RobustMoments.from_summary(self.count.item(), mean, var, self._rounding)
        mean, var, tail = self._moments.update(fresh, self._balance)
        if self.version > 2:
            self.tail.copy_(torch.from_numpy(tail))
        else:
            mean, var = self._moments.seen.mean, self._moments.seen.var
        self._written = mean.tobytes() + var.tobytes()
        self.count.fill_(self._moments.seen.n)
        self.mean.copy_(torch.from_numpy(mean))
        self.var.copy_(torch.from_numpy(var))

    def training_state(self) -> dict[str, Any] | None:
        """What `update` needs beyond the buffers. A checkpoint holds it, and a policy's file does not."""
        if self._moments is None:
            return None
        return self._moments.state() | {"written": np.frombuffer(self._written, np.uint8)}

    def restore_training_state(self, state: dict[str, Any] | None) -> None:
        if state:
            self._moments, self._written = RobustMoments(NO_MOMENTS, self._rounding), state["written"].tobytes()
            self._moments.restore(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The statistics follow the policy to a device, but stay float64 whatever it is converted to."""

        def moved(buffer: Tensor) -> Tensor:
            result = fn(buffer)
            return result if result.dtype == buffer.dtype else buffer.to(result.device)

        return super()._apply(moved, recurse)


def normalizers_in(module: nn.Module) -> dict[str, Normalizer]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Normalizer)}


def training_states(module: nn.Module) -> dict[str, Any]:
    return {name: part.training_state() for name, part in normalizers_in(module).items()}


def restore_training_states(module: nn.Module, states: dict[str, Any]) -> None:
    for name, state in states.items():
        normalizers_in(module)[name].restore_training_state(state)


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
