"""The inverse model, which teaches an embedding to keep only what the agent's actions change."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tropism.curiosity.bonus import Sample
from tropism.curiosity.embedding import WIDTH, Embedding, Shapes, mlp
from tropism.settings import Settings
from tropism.spaces import Actions


class InverseModel(nn.Module):
    """Embeds the observations before and after an action, and predicts the action from the two.

    The embedding is batch-normalised (Burda et al. 2018). Otherwise, while actions are still hard to predict, the
    quickest way to lower the loss is to embed everything alike.
    """

    bounded: Tensor
    offsets: Tensor

    def __init__(self, shapes: Shapes, actions: Actions, settings: Settings) -> None:
        super().__init__()
        features = settings.curiosity_features
        self.actions = actions
        self.embedding = nn.Sequential(
            Embedding(shapes, settings), nn.BatchNorm1d(features, momentum=0.3, affine=False)
        )
        self.network = mlp(2 * features, WIDTH, actions.width, last_gain=0.01)
        if actions.continuous:
            self.register_buffer("bounded", torch.tensor(actions.bounded), persistent=False)
        else:
            self.register_buffer("offsets", torch.tensor(actions.edges[:-1]), persistent=False)

    def embed(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """The embeddings before and after, each [N, D]."""
        before, after = self.embedding([torch.cat(pair) for pair in zip(sample.obs, sample.next_obs)]).chunk(2)
        return before, after

    def encode(self, raw: Tensor) -> Tensor:
        """Raw actions [N, size] as the environment felt them, [N, width]: one-hot, or clipped to the bounds."""
        if self.actions.continuous:
            return torch.where(self.bounded, raw.clamp(-1, 1), raw)
        return raw.new_zeros(len(raw), self.actions.width).scatter_(1, raw.long() + self.offsets, 1.0)

    def loss(self, before: Tensor, after: Tensor, raw: Tensor) -> dict[str, Tensor]:
        """Cross-entropy from logits, averaged over the action's groups, or the squared error of a continuous action."""
        predicted = self.network(torch.cat([before, after - before], dim=1))
        if self.actions.continuous:
            return {"inverse_loss": functional.mse_loss(predicted, self.encode(raw))}
        groups = list(zip(predicted.split(self.actions.groups, dim=1), raw.long().unbind(1)))
        losses = [functional.cross_entropy(logits, taken) for logits, taken in groups]
        hits = [logits.argmax(1) == taken for logits, taken in groups]
        return {"inverse_loss": torch.stack(losses).mean(), "inverse_accuracy": torch.stack(hits).float().mean()}
