"""Heads: from a network's last layer to the parameters of an action distribution, and from those to raw actions."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.errors import UsageError
from tropism.maths import distributions

LOG_STD_RANGE = (-10.0, 2.0)


def log_of(probabilities: Tensor) -> Tensor:
    """Logits from probabilities. One that has rounded to 0 stays possible, and its gradient finite."""
    return (probabilities + 1e-20).log()


class CategoricalHead(nn.Module):
    """Its parameters are the logits of every group, end to end, with illegal actions masked out."""

    def __init__(self, actions: Actions, outputs: int) -> None:
        super().__init__()
        self.groups = actions.groups
        self.takes_probabilities = False  # from a user's softmax, or a sigmoid for each bit
        self.takes_infinities = False  # with which a user's network may rule actions out
        self.one_logit_per_bit = isinstance(actions.space, MultiBinary) and outputs == actions.size
        if outputs != actions.logits and not self.one_logit_per_bit:
            raise UsageError(f"network= gives {outputs} outputs, but {actions.space} needs {actions.logits} logits.")

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if self.one_logit_per_bit:
            off = 1 - outputs if self.takes_probabilities else torch.zeros_like(outputs)
            outputs = torch.stack([off, outputs], -1).flatten(-2)
        if self.takes_probabilities:
            outputs = log_of(outputs)
        elif self.takes_infinities:
            outputs = outputs.clamp(min=distributions.ILLEGAL)
        return outputs if mask is None else outputs.masked_fill(~mask, distributions.ILLEGAL)

    def mode(self, params: Tensor) -> Tensor:
        return torch.stack([group.argmax(-1) for group in params.split(list(self.groups), -1)], -1).float()

    def sample(self, params: Tensor, generator: torch.Generator | None = None) -> Tensor:
        uniform = torch.rand(params.shape, generator=generator).clamp_min(1e-30).to(params.device)
        return self.mode(params - (-uniform.log()).log())  # the Gumbel-max trick

    def log_prob_and_entropy(self, params: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return distributions.categorical(params, self.groups, actions)


class JointHead(CategoricalHead):
    """For a network that scores every combination of the groups' choices, in row-major order.

    A choice's logit is the score of the best legal combination that has it. So the groups' greedy choices are together
    the best combination.
    """

    members: Tensor

    def __init__(self, actions: Actions) -> None:
        super().__init__(actions, actions.logits)
        choices = np.indices(self.groups).reshape(len(self.groups), -1)
        self.register_buffer("members", torch.as_tensor(choices + actions.edges[:-1, None]), persistent=False)

    def legal(self, mask: Any) -> Any:
        """Which combinations a mask [..., logits] allows. It may be an array or a tensor."""
        members = self.members if isinstance(mask, Tensor) else self.members.numpy(force=True)
        return mask[..., members].all(-2)

    def numbered(self, actions: np.ndarray) -> np.ndarray:
        """Raw actions [N, groups] as the numbers of their combinations, [N, 1]."""
        return np.ravel_multi_index(tuple(actions.T.astype(np.int64)), self.groups).astype(np.float32)[:, None]

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if mask is not None:
            outputs = outputs.masked_fill(~self.legal(mask), distributions.ILLEGAL)
        logits = []
        for group, n in enumerate(self.groups):
            table = outputs.reshape(
                *outputs.shape[:-1], math.prod(self.groups[:group]), n, math.prod(self.groups[group + 1 :])
            )
            logits.append(table.amax(-1).amax(-2))
        return torch.cat(logits, -1)


class GaussianHead(nn.Module):
    """Its parameters are the means, then the log standard deviations.

    The network gives both, or only the means, and then the deviations are free parameters.
    With `squash`, a tanh keeps actions inside the bounds; without, they are clipped on their way to the environment.
    """

    def __init__(self, actions: Actions, outputs: int, squash: bool, std: float) -> None:
        super().__init__()
        if outputs not in (actions.dimensions, 2 * actions.dimensions):
            raise UsageError(
                f"network= gives {outputs} outputs, but {actions.space} needs {actions.dimensions} means, "
                "or those and as many log standard deviations."
            )
        if squash and not actions.bounded.all():
            raise UsageError(
                f"A squashed policy needs finite action bounds, but {actions.space} is unbounded (infinite) in "
                f"dimension {int(actions.bounded.argmin())}. Give the space bounds, or use ppo, a2c, es, ars or cem."
            )
        self.squash = squash
        self.log_std = nn.Parameter(torch.full((outputs,), math.log(std))) if outputs == actions.dimensions else None

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        if self.log_std is not None:
            return torch.cat([outputs, self.log_std.expand_as(outputs)], -1)
        mean, log_std = outputs.chunk(2, -1)
        return torch.cat([mean, log_std.clamp(*LOG_STD_RANGE)], -1)

    def mode(self, params: Tensor) -> Tensor:
        mean = params.chunk(2, -1)[0]
        return mean.tanh() if self.squash else mean

    def sample(self, params: Tensor, generator: torch.Generator | None = None) -> Tensor:
        mean, log_std = params.chunk(2, -1)
        action = mean + log_std.exp() * torch.randn(mean.shape, generator=generator).to(mean.device)
        return action.tanh() if self.squash else action

    def log_prob_and_entropy(self, params: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """For an unsquashed head. A squashed one is only ever scored on its own samples: see `squashed_gaussian`."""
        mean, log_std = params.chunk(2, -1)
        return distributions.gaussian(mean, log_std, actions)


class MixedHead(nn.Module):
    """For a space with both kinds of part. Its parameters are the categorical head's, and then the Gaussian's."""

    def __init__(self, actions: Actions, outputs: int, std: float) -> None:
        super().__init__()
        if outputs not in (actions.width, actions.width + actions.dimensions):
            raise UsageError(
                f"network= gives {outputs} outputs, but {actions.space} needs {actions.logits} logits and then "
                f"{actions.dimensions} means, with or without as many log standard deviations."
            )
        self.logits, self.choices = actions.logits, actions.choices
        self.categorical = CategoricalHead(actions, actions.logits)
        self.gaussian = GaussianHead(actions, outputs - actions.logits, squash=False, std=std)

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits, rest = outputs[..., : self.logits], outputs[..., self.logits :]
        return torch.cat([self.categorical(logits, mask), self.gaussian(rest, None)], -1)

    def mode(self, params: Tensor) -> Tensor:
        logits, rest = params[..., : self.logits], params[..., self.logits :]
        return torch.cat([self.categorical.mode(logits).to(rest.dtype), self.gaussian.mode(rest)], -1)

    def sample(self, params: Tensor, generator: torch.Generator | None = None) -> Tensor:
        logits, rest = params[..., : self.logits], params[..., self.logits :]
        chosen = self.categorical.sample(logits, generator).to(rest.dtype)
        return torch.cat([chosen, self.gaussian.sample(rest, generator)], -1)

    def log_prob_and_entropy(self, params: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The parts are drawn independently, so both add up."""
        first = self.categorical.log_prob_and_entropy(params[..., : self.logits], actions[..., : self.choices])
        second = self.gaussian.log_prob_and_entropy(params[..., self.logits :], actions[..., self.choices :])
        return first[0] + second[0], first[1] + second[1]
