"""The inverse model, which teaches an embedding to keep only what the agent's actions change."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tropism.curiosity.embedding import WIDTH, mlp
from tropism.spaces import Actions


class InverseModel(nn.Module):
    """Predicts the action from the embeddings before and after it."""

    bounded: Tensor
    offsets: Tensor

    def __init__(self, features: int, actions: Actions) -> None:
        super().__init__()
        self.actions = actions
        self.network = mlp(2 * features, WIDTH, actions.width)
        if actions.continuous:
            self.register_buffer("bounded", torch.tensor(actions.bounded), persistent=False)
        else:
            self.register_buffer("offsets", torch.tensor(actions.edges[:-1]), persistent=False)

    def encode(self, raw: Tensor) -> Tensor:
        """Raw actions [N, size] as the environment felt them, [N, width]: one-hot, or clipped to the bounds."""
        if self.actions.continuous:
            return torch.where(self.bounded, raw.clamp(-1, 1), raw)
        return raw.new_zeros(len(raw), self.actions.width).scatter_(1, raw.long() + self.offsets, 1.0)

    def loss(self, before: Tensor, after: Tensor, raw: Tensor) -> dict[str, Tensor]:
        """Cross-entropy from logits, averaged over the action's groups, or the squared error of a continuous action."""
        predicted = self.network(torch.cat([before, after], dim=1))
        if self.actions.continuous:
            return {"inverse_loss": functional.mse_loss(predicted, self.encode(raw))}
        groups = list(zip(predicted.split(self.actions.groups, dim=1), raw.long().unbind(1)))
        losses = [functional.cross_entropy(logits, taken) for logits, taken in groups]
        hits = [logits.argmax(1) == taken for logits, taken in groups]
        return {"inverse_loss": torch.stack(losses).mean(), "inverse_accuracy": torch.stack(hits).float().mean()}
