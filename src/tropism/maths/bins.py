"""How a critic's outputs stand for a return: as one number, or as a distribution over bins (Bellemare et al. 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Bins(NamedTuple):
    """A critic has `size` outputs. One is the return itself. More are the logits of evenly spaced returns.

    Cross-entropy's gradient is bounded however wrong a prediction is, which lets a critic learn fast and stay stable.
    """

    size: int
    reach: float  # the returns go from -reach to reach

    def returns(self, like: Tensor) -> Tensor:
        return torch.linspace(-self.reach, self.reach, self.size, dtype=like.dtype, device=like.device)

    def distribution(self, outputs: Tensor) -> Tensor:
        """Each bin's probability, or the one return. Either can be averaged."""
        return outputs if self.size == 1 else outputs.softmax(-1)

    def mean(self, outputs: Tensor) -> Tensor:
        """The expected return, [...], from outputs [..., size]."""
        return outputs[..., 0] if self.size == 1 else outputs.softmax(-1) @ self.returns(outputs)

    def project(self, following: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        """What `rewards + discounts * (the return that follows)` is, [M, size], from a `distribution` of that.

        Each bin's probability moves to a new return, and is shared between the two bins on either side of it.
        """
        if self.size == 1:
            return rewards[:, None] + discounts[:, None] * following
        moved = rewards[:, None] + discounts[:, None] * self.returns(following)
        place = ((moved / self.reach + 1) * (self.size - 1) / 2).clamp(0, self.size - 1)
        # NaN must reach the loss, and not an index: on a GPU that would spoil the whole process.
        below = torch.where(place > 0, place, 0.0).floor().clamp(max=self.size - 2)
        upper, index = following * (place - below), below.long()
        target = torch.zeros_like(following).scatter_add(1, index, following - upper)
        return target + pad(torch.zeros_like(following).scatter_add(1, index, upper)[:, :-1], (1, 0))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Half the squared error, or the cross-entropy, [...]."""
        if self.size == 1:
            return 0.5 * (outputs - target)[..., 0].square()
        return -(target * outputs.log_softmax(-1)).sum(-1)

    def at_edge(self, target: Tensor) -> Tensor:
        """The mean probability of the two outermost bins, where any return beyond the reach ends up."""
        return (target[:, 0] + target[:, -1]).mean() * (self.size > 1)
