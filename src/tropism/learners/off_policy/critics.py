"""The twin action-value networks."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tropism.errors import UsageError
from tropism.maths.bins import Bins
from tropism.nets.batch_norm import BatchNorm
from tropism.nets.encoder import Encoder
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.user_memory import UserMemory
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.settings.policy import PolicySettings

M = TypeVar("M", bound=nn.Module)


class TwinCritics(nn.Module):
    """Two Q-functions. `reading` gives their features, and a call with those and actions their outputs [2, N, bins]."""

    def __init__(self, bins: Bins) -> None:
        super().__init__()
        self.bins = bins
        self.pessimistic = True  # see `shares`. The learner may change it between updates

    def reading(self, policy: Policy, inputs: Inputs) -> Callable[[Any], Any]:
        """A function from row numbers of `inputs` to the features there."""
        raise NotImplementedError

    def joint_forward(
        self, features: Any, actions: Tensor, other_features: Callable[[], Any], other_actions: Tensor
    ) -> Tensor:
        """A call, in which any `BatchNorm` goes by the statistics of these steps and of some others together."""
        return self(features, actions)

    def shares(self, outputs: Tensor) -> Tensor:
        """How much each twin counts, [2, N]: a half each, or if `pessimistic` only the one that expects less."""
        first, second = self.bins.mean(outputs.detach())
        share = (first <= second).to(first) if self.pessimistic else torch.full_like(first, 0.5)
        return torch.stack([share, 1 - share])

    def value(self, outputs: Tensor) -> Tensor:
        """The return that the twins together expect, [N]."""
        return (self.shares(outputs) * self.bins.mean(outputs)).sum(0)


class Critics(TwinCritics):
    """The built-in ones, on one encoder and one memory, which are not the actor's (Ni et al. 2022)."""

    def __init__(self, policy: Policy, settings: PolicySettings, bins: Bins, batch_norm: bool) -> None:
        super().__init__(bins)
        self.batch_norm, observer = batch_norm, policy.observer
        self.encoder = deepcopy(policy.encoder) if "encoder" in policy.user_modules else Encoder(observer, settings)
        self.memory = Memory(
            self.encoder.features, policy.actions, settings, self.encoder.ids, observer.reward_normalizer
        )
        sizes = [self.memory.features + policy.actions.size, *self.memory.later_layers, bins.size]
        self.twins = nn.ModuleList(
            MLP(sizes, settings, gain=1.0, orthogonal=False, ids=self.memory.ids, batch_norm=batch_norm)
            for _ in range(2)
        )

    def reading(self, policy: Policy, inputs: Inputs) -> Callable[[Any], Any]:
        return features_at(policy, self.encoder, self.memory, inputs)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Any `BatchNorm` goes by its running statistics."""
        x = torch.cat([features, actions], 1)
        return torch.stack([_through(twin, x) for twin in self.twins])

    def joint_forward(
        self, features: Any, actions: Tensor, other_features: Callable[[], Any], other_actions: Tensor
    ) -> Tensor:
        """The replay's actions and the policy's own are distributed differently (Bhatt et al. 2024).

        With both in one batch, a value and its target are measured alike, and the noise in the batch's statistics
        cancels between them.
        """
        if not self.batch_norm:
            return self(features, actions)
        with torch.no_grad():
            others = torch.cat([other_features(), other_actions], 1)
        x = torch.cat([features, actions], 1)
        return torch.stack([_through(twin, x, others) for twin in self.twins])


def target_network(network: M, policy: Policy) -> M:
    """A copy that does not learn, and that goes by the policy's own statistics."""
    shared = policy.observer.reward_normalizer
    return deepcopy(network, {id(shared): shared}).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Polyak averaging of the weights. Buffers, such as the statistics in a user's module, are copied."""
    for (name, mine), (its_name, theirs) in zip(target.named_parameters(), online.named_parameters()):
        if name != its_name:
            raise UsageError(
                f"The network has {its_name} where its target network has {name}, as after pruning. Change its "
                "layers before the run, or start another with init_from."
            )
        mine.lerp_(theirs, tau)
    for buffer, source in zip(target.buffers(), online.buffers()):
        buffer.copy_(source)


def features_at(
    policy: Policy, encode: Callable[..., Any], memory: Memory | UserMemory | None, inputs: Inputs, state: Any = None
) -> Callable[[Any], Any]:
    """A function from row numbers of `inputs` to a network's features there, with its memory unrolled from `state`.

    With no memory, only the rows that are asked for are encoded.
    """
    device, (steps, count) = policy.device, inputs.starts.shape
    obs = {path: leaf.reshape(steps * count, *leaf.shape[2:]) for path, leaf in inputs.obs.items()}

    def encoded(rows: Any) -> Any:
        return encode(policy.observer, {path: torch.as_tensor(leaf[rows], device=device) for path, leaf in obs.items()})

    if memory is None or not memory.state_size:
        return encoded
    first = torch.zeros(count, memory.state_size, device=device) if state is None else torch.as_tensor(state)
    features = encoded(slice(None)).reshape(steps, count, -1)
    remembered = memory(features, inputs.tensors(device), first.to(device))[0].flatten(0, 1)
    return lambda rows: remembered.index_select(0, torch.as_tensor(rows, device=device))


def _through(layers: Any, x: Tensor, others: Tensor | None = None) -> Tensor:
    for layer in layers:
        if isinstance(layer, BatchNorm):
            x, others = layer(x, others)
            continue
        x = layer(x)
        with torch.no_grad():
            others = others if others is None else layer(others)
    return x
