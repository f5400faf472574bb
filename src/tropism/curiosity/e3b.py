"""Elliptical episodic bonuses (Henaff et al. 2022): the bonus is how far a state lies from the episode so far."""

import torch
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.curiosity.bonus import Sample
from tropism.curiosity.embedding import Shapes
from tropism.curiosity.inverse import InverseModel
from tropism.settings import Settings

_RIDGE = 0.1


class E3B(nn.Module):
    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        self.inverse = InverseModel(shapes, actions, settings)

    def novelty(self, sample: Sample) -> Tensor:
        """The embeddings before and after each step, [N, 2, D], of length 1, for `recall` to turn into bonuses."""
        return nn.functional.normalize(torch.stack(self.inverse.embed(sample), dim=1), dim=2)

    def recall(self, embeddings: Tensor, starts: Tensor, live: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """The bonuses [T, B] of embeddings [T, B, 2, D], and the memory [B, D, D] that the next step carries on from.

        The bonus is x' C^-1 x, where C is the ridge plus the sum of x x' over the episode. The memory is C^-1.
        """
        _, columns, _, features = embeddings.shape
        empty = torch.eye(features) / _RIDGE
        memory = empty.repeat(columns, 1, 1) if memory is None else memory.clone()
        bonuses = []
        for step, fresh in zip(embeddings, starts & live):  # steps that are not live embed as zero, and change nothing
            if fresh.any():
                begun = empty.repeat(int(fresh.sum()), 1, 1)
                _absorb(begun, step[fresh, 0])
                memory[fresh] = begun
            bonuses.append(_absorb(memory, step[:, 1]))
        return torch.stack(bonuses), memory

    def loss(self, sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
        terms = self.inverse.loss(*self.inverse.embed(sample), sample.actions)
        return terms["inverse_loss"], terms


def _absorb(inverse: Tensor, x: Tensor) -> Tensor:
    """Add x x' to each C, in place on C^-1 (Sherman-Morrison), and return x' C^-1 x as it was. x is [B, D]."""
    u = torch.bmm(x[:, None], inverse)
    bonus = (u[:, 0] * x).sum(1).clamp_(min=0)
    u *= (1 + bonus).rsqrt()[:, None, None]
    inverse.addcmul_(u.mT, u, value=-1)
    return bonus
