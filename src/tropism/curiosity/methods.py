"""RND, ICM and E3B, and the inverse model that the last two share. Each method has a `novelty` and a `loss`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tropism.actions import Actions
from tropism.curiosity.bonus import Sample
from tropism.curiosity.embedding import WIDTH, Embedding, Shapes, mlp
from tropism.nets.memory import as_felt
from tropism.settings import Settings

_FORWARD_WEIGHT = 0.2  # in ICM's loss
_RIDGE = 0.1  # of E3B's covariance


class RND(nn.Module):
    """Random network distillation (Burda et al. 2018): the bonus is the error in imitating a fixed random network."""

    reads_obs = False  # only `next_obs`

    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        self.target = Embedding(shapes, settings).requires_grad_(False)
        self.predictor = Embedding(shapes, settings)

    def novelty(self, sample: Sample) -> Tensor:
        obs = sample.next_obs
        return (self.predictor(obs) - self.target(obs)).square().mean(1)

    def loss(self, sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
        error = self.novelty(sample).mean()
        return error, {"distillation_loss": error}


class InverseModel(nn.Module):
    """Embeds the observations before and after an action, and predicts the action from the two.

    So the embedding keeps only what the agent's actions change. It is batch-normalised (Burda et al. 2018). Otherwise,
    while actions are still hard to predict, the quickest way to lower the loss is to embed everything alike.
    """

    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        features = settings.curiosity_features
        self.actions = actions
        self.embedding = nn.Sequential(
            Embedding(shapes, settings), nn.BatchNorm1d(features, momentum=0.3, affine=False)
        )
        self._has_images = any(len(shape) == 3 for shape in shapes)
        self.network = mlp(2 * features, WIDTH, actions.width, last_gain=0.01)

    def embed(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """The embeddings before and after, each [N, D]."""
        if self._has_images and not self.training:  # in training, the batch's statistics count every row
            distinct, rows = sample.distinct()
            embedded = self.embedding(distinct)
            return embedded[rows], embedded[: len(rows)]
        before, after = self.embedding([torch.cat(pair) for pair in zip(sample.obs, sample.next_obs)]).chunk(2)
        return before, after

    def loss(self, before: Tensor, after: Tensor, raw: Tensor) -> dict[str, Tensor]:
        """Cross-entropy from logits, averaged over the action's groups, plus the squared error of its numbers."""
        predicted, logits = self.network(torch.cat([before, after - before], dim=1)), self.actions.logits
        error = predicted.new_zeros(())
        if self.actions.dimensions:
            error = functional.mse_loss(predicted[:, logits:], as_felt(self.actions, raw)[:, logits:])
        if not logits:
            return {"inverse_loss": error}
        groups = list(zip(predicted[:, :logits].split(self.actions.groups, dim=1), raw.long().unbind(1)))
        losses = [functional.cross_entropy(scores, taken) for scores, taken in groups]
        hits = [scores.argmax(1) == taken for scores, taken in groups]
        return {
            "inverse_loss": torch.stack(losses).mean() + error,
            "inverse_accuracy": torch.stack(hits).float().mean(),
        }


class ICM(nn.Module):
    """The intrinsic curiosity module (Pathak et al. 2017): the bonus is surprise at what an action did."""

    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        features = settings.curiosity_features
        self.inverse = InverseModel(shapes, actions, settings)
        self.dynamics = mlp(features + actions.width, WIDTH, features, last_gain=0.01)

    def _error(self, before: Tensor, after: Tensor, raw: Tensor) -> Tensor:
        action = as_felt(self.inverse.actions, raw) * before.shape[1] ** 0.5  # as long as the embedding, or ignored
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


class E3B(nn.Module):
    """Elliptical episodic bonuses (Henaff et al. 2022): the bonus is how far a state lies from the episode so far."""

    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        self.inverse = InverseModel(shapes, actions, settings)

    def novelty(self, sample: Sample) -> Tensor:
        """The embeddings before and after each step, [N, 2, D], of length 1, for `recall` to turn into bonuses."""
        return functional.normalize(torch.stack(self.inverse.embed(sample), dim=1), dim=2)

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
