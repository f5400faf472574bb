"""The twin action-value networks."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tropism.errors import UsageError
from tropism.maths.bins import Bins
from tropism.nets.batch_norm import BatchNorm
from tropism.nets.encoder import Encoder, UserEncoder, frozen, output_size
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.module_checks import random_rows, refuse_mixed_rows
from tropism.nets.observer import Observer
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.settings.policy import PolicySettings

M = TypeVar("M", bound=nn.Module)


class Critics(nn.Module):
    """Two Q-functions on one encoder and one memory, which are not the actor's (Ni et al. 2022).

    A user's `critic=` is called with what their `network=` would read and the action in [-1, 1], or, if it takes one
    argument, with the two side by side. Its twin is a copy with fresh weights.
    """

    def __init__(
        self, policy: Policy, settings: PolicySettings, bins: Bins, batch_norm: bool, custom: nn.Module | None
    ) -> None:
        super().__init__()
        self.bins, self.batch_norm = bins, batch_norm and custom is None
        self.pessimistic = True  # see `shares`. The learner may change it between updates
        observer, size = policy.observer, policy.actions.size
        self.custom, self._one_argument = custom is not None, custom is None or _takes_one_argument(custom)
        self.encoder: Encoder | UserEncoder | None = None  # None: the twins read the observations themselves
        features = 0
        if "encoder" in policy.user_modules:
            self.encoder, features = deepcopy(policy.encoder), policy.encoder.features
        elif self._one_argument:
            self.encoder = encoder = Encoder(observer, settings, with_ids=not self.custom)
            features = encoder.features
        if self.custom:
            settings = settings.model_copy(update={"core": "none"})
        ids = self.encoder.ids if self.encoder else ()
        self.memory = Memory(features, policy.actions, settings, ids, observer.reward_normalizer)
        if custom is None:
            sizes = [self.memory.features + size, *self.memory.later_layers, self.bins.size]
            self.twins = nn.ModuleList(
                MLP(sizes, settings, gain=1.0, orthogonal=False, ids=self.memory.ids, batch_norm=batch_norm)
                for _ in range(2)
            )
            return
        self.twins = nn.ModuleList([custom])
        self.to(policy.device)
        with torch.no_grad():
            blank = observer.nested(observer.example(2)) if self.encoder is None else torch.zeros(2, features)
        example = self._arguments(blank, torch.zeros(2, size, device=policy.device))
        if (outputs := output_size(custom, "critic", *example)) != 1:
            raise UsageError(f"critic= gives {outputs} values for each observation and action, but must give one.")

        def trial(rows: Tensor) -> Tensor:
            features = self.encode(observer, observer.random_obs(rows))
            return custom(*self._arguments(features, random_rows(rows, size, policy.device)))

        refuse_mixed_rows(self, "critic", trial)
        self.twins.append(_reinitialized(custom))  # only now, when any lazy layers have their shapes

    def encode(self, observer: Observer, obs: dict[str, Tensor]) -> Any:
        return observer.nested(obs) if self.encoder is None else self.encoder(observer, obs)

    def forward(self, features: Any, actions: Tensor) -> Tensor:
        """Both twins' outputs, [2, N, bins]. Any `BatchNorm` goes by its running statistics."""
        arguments = self._arguments(features, actions)
        if self.custom:
            return torch.stack([twin(*arguments).reshape(-1, 1) for twin in self.twins])
        return torch.stack([_through(twin, *arguments) for twin in self.twins])

    def joint_forward(
        self, features: Any, actions: Tensor, other_features: Callable[[], Any], other_actions: Tensor
    ) -> Tensor:
        """The same, normalised by the statistics of these steps and of some others together (Bhatt et al. 2024).

        The replay's actions and the policy's own are distributed differently. With both in one batch, a value and its
        target are measured alike, and the noise in the batch's statistics cancels between them.
        """
        if not self.batch_norm:
            return self(features, actions)
        with torch.no_grad():
            others = torch.cat([other_features(), other_actions], 1)
        x = torch.cat([features, actions], 1)
        return torch.stack([_through(twin, x, others) for twin in self.twins])

    def shares(self, outputs: Tensor) -> Tensor:
        """How much each twin counts, [2, N]: a half each, or if `pessimistic` only the one that expects less."""
        first, second = self.bins.mean(outputs.detach())
        share = (first <= second).to(first) if self.pessimistic else torch.full_like(first, 0.5)
        return torch.stack([share, 1 - share])

    def value(self, outputs: Tensor) -> Tensor:
        """The return that the twins together expect, [N]."""
        return (self.shares(outputs) * self.bins.mean(outputs)).sum(0)

    def _arguments(self, features: Any, actions: Tensor) -> tuple[Any, ...]:
        features = features.to(actions.device) if isinstance(features, Tensor) else features
        return (torch.cat([features, actions], 1),) if self._one_argument else (features, actions)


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
    policy: Policy, encode: Callable[..., Any], memory: Memory, inputs: Inputs, state: Any = None
) -> Callable[[Any], Any]:
    """A function from row numbers of `inputs` to a network's features there, with its memory unrolled from `state`.

    With no core, only the rows that are asked for are encoded.
    """
    device, (steps, count) = policy.device, inputs.starts.shape
    obs = {path: leaf.reshape(steps * count, *leaf.shape[2:]) for path, leaf in inputs.obs.items()}

    def encoded(rows: Any) -> Any:
        return encode(policy.observer, {path: torch.as_tensor(leaf[rows], device=device) for path, leaf in obs.items()})

    if memory.core is None:
        return encoded
    first = torch.zeros(count, memory.state_size) if state is None else torch.as_tensor(state)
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


def _takes_one_argument(module: nn.Module) -> bool:
    """`torch.compile` wraps a module in one that takes anything, so the question is put to the module inside."""
    parameters = list(inspect.signature(getattr(module, "_orig_mod", module).forward).parameters.values())
    return len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL


@torch.no_grad()
def _reinitialized(module: nn.Module) -> nn.Module:
    """A copy whose trainable weights are drawn afresh, or shuffled where their module cannot draw them."""
    twin = deepcopy(module)
    for part in twin.modules():
        if frozen(part):
            continue
        if callable(reset := getattr(part, "reset_parameters", None)):
            reset()
            continue
        for weights in part.parameters(recurse=False):
            if weights.requires_grad:
                weights.copy_(weights.flatten()[torch.randperm(weights.numel())].view(weights.shape))
    return twin
