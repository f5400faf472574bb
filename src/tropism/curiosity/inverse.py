"""The inverse model, which teaches an embedding to keep only what the agent's actions change."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tropism.actions import Actions
from tropism.curiosity.bonus import Sample
from tropism.curiosity.embedding import WIDTH, Embedding, Shapes, mlp
from tropism.nets.memory import as_felt
from tropism.settings import Settings


class InverseModel(nn.Module):
    """Embeds the observations before and after an action, and predicts the action from the two.

    The embedding is batch-normalised (Burda et al. 2018). Otherwise, while actions are still hard to predict, the
    quickest way to lower the loss is to embed everything alike.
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

    def encode(self, raw: Tensor) -> Tensor:
        """Raw actions [N, size] as the environment felt them, [N, width]: one-hot, or clipped to the bounds."""
        return as_felt(self.actions, raw)

    def loss(self, before: Tensor, after: Tensor, raw: Tensor) -> dict[str, Tensor]:
        """Cross-entropy from logits, averaged over the action's groups, plus the squared error of its numbers."""
        predicted, logits = self.network(torch.cat([before, after - before], dim=1)), self.actions.logits
        error = (
            functional.mse_loss(predicted[:, logits:], self.encode(raw)[:, logits:]) if self.actions.dimensions else 0
        )
        if not logits:
            return {"inverse_loss": torch.as_tensor(error)}
        groups = list(zip(predicted[:, :logits].split(self.actions.groups, dim=1), raw.long().unbind(1)))
        losses = [functional.cross_entropy(scores, taken) for scores, taken in groups]
        hits = [scores.argmax(1) == taken for scores, taken in groups]
        return {
            "inverse_loss": torch.stack(losses).mean() + error,
            "inverse_accuracy": torch.stack(hits).float().mean(),
        }
