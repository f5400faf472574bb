"""Log-probabilities and entropies of action distributions, summed over the action's dimensions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
ILLEGAL = -1e30
"""The logit of a masked action. Its probability is exactly 0, and unlike with -inf, 0 * log(0) stays 0."""


def categorical(logits: Tensor, groups: Sequence[int], actions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of `actions` [..., G] under G independent categoricals, and their entropy. Both are [...]."""
    log_prob, entropy = logits.new_zeros(()), logits.new_zeros(())
    # Actions lead, because PyTorch's softmax is several times slower over a short last dimension.
    for group, chosen in zip(logits.movedim(-1, 0).split(list(groups)), actions.long().unbind(-1)):
        log_p = group.log_softmax(0)
        log_prob = log_prob + log_p.gather(0, chosen[None])[0]
        entropy = entropy - (log_p.exp() * log_p).sum(0)
    return log_prob, entropy


def gaussian(mean: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-density of `actions` [..., D] under a diagonal Gaussian, and its entropy. Both are [...]."""
    z = (actions - mean) * torch.exp(-log_std)
    return -(0.5 * z**2 + log_std + LOG_SQRT_2PI).sum(-1), (log_std + 0.5 + LOG_SQRT_2PI).sum(-1)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std * noise) [..., D] and its log-density [...] (Haarnoja et al. 2018, appendix C).

    log(1 - tanh(u)^2) is computed as 2 (log 2 - u - softplus(-2u)), which stays finite where tanh saturates.
    """
    u = mean + log_std.exp() * noise
    log_determinant = 2 * (math.log(2) - u - softplus(-2 * u))
    return u.tanh(), -(0.5 * noise**2 + log_std + LOG_SQRT_2PI + log_determinant).sum(-1)


def log_barrier(logits: Tensor, groups: Sequence[int]) -> Tensor:
    """-log p(a), as a mean over each group's legal actions and a sum over groups. It is least where they are even."""
    total = torch.zeros_like(logits[..., 0])
    for group in logits[..., : sum(groups)].split(list(groups), -1):
        legal = (group > ILLEGAL / 2).to(group.dtype)
        total = total - (group.log_softmax(-1) * legal).sum(-1) / legal.sum(-1)
    return total
