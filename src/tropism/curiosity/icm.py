"""The intrinsic curiosity module (Pathak et al. 2017): the bonus is surprise at what an action did."""

import torch
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.curiosity.bonus import Sample
from tropism.curiosity.embedding import WIDTH, Shapes, mlp
from tropism.curiosity.inverse import InverseModel
from tropism.settings import Settings

_FORWARD_WEIGHT = 0.2


class ICM(nn.Module):
    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        features = settings.curiosity_features
        self.inverse = InverseModel(shapes, actions, settings)
        self.dynamics = mlp(features + actions.width, WIDTH, features, last_gain=0.01)

    def _error(self, before: Tensor, after: Tensor, actions: Tensor) -> Tensor:
        action = self.inverse.encode(actions) * before.shape[1] ** 0.5  # as long as the embedding, or it is ignored
        predicted = before + self.dynamics(torch.cat([before, action], dim=1))  # so that standing still is no surprise
        return (predicted - after).square().mean(1)

    def novelty(self, sample: Sample) -> Tensor:
        return self._error(*self.inverse.embed(sample), sample.actions)

    def loss(self, sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
        before, after = self.inverse.embed(sample)
        terms = self.inverse.loss(before, after, sample.actions)
        # Detached, because the easiest embedding to predict is one that tells no two states apart.
        terms["forward_loss"] = self._error(before.detach(), after.detach(), sample.actions).mean()
        return (1 - _FORWARD_WEIGHT) * terms["inverse_loss"] + _FORWARD_WEIGHT * terms["forward_loss"], terms
