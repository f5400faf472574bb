"""Action values made of an ordinary policy, so that what DQN learns is the one policy type and exports as any does.

The policy's outputs are advantages, and a small network beside its last layer gives the state's value (Wang et al.
2016). With bins, the value is a distribution p(z), and an action tilts it: Q(s, a) is p(z) exp(A(s, a) z), normalised.
The mean of that rises with A, so the policy's greedy action is exactly the one of the highest mean. With several groups
of actions their advantages add up, and the same holds for the joint action.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.learners.gradient_settings import OffPolicySettings
from tropism.learners.off_policy.critics import features_at
from tropism.maths.bins import Bins
from tropism.maths.distributions import ILLEGAL
from tropism.nets.encoder import Encoder
from tropism.nets.heads import JointHead
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.policy import Policy
from tropism.rollout import Inputs
from tropism.spaces import MASK

_TILT = 4.0
"""What an advantage of 1 adds to the highest bin's logit, and takes from the lowest's."""
_SHAPE_SHARE = 0.1
"""How much of the gradient for the value's distribution reaches the layers that it shares with the advantages. At its
full size it drowns theirs, and learning takes several times the steps."""


class Dueling(NamedTuple):
    state_value: Tensor  # [M, bins]
    advantages: Tensor  # [M, logits]
    best: Tensor  # [M, groups]: the greedy action, among the legal ones


class StateValue(nn.Module):
    """It reads the policy's last hidden layer. A user's `network=` shows none, and then it reads the observations.

    So it does if `separate`: fitting it would otherwise reshape a trained policy's layers, and its choices with them.
    """

    def __init__(self, policy: Policy, settings: OffPolicySettings, outputs: int, separate: bool) -> None:
        super().__init__()
        self.encoder: Encoder | None = None
        if isinstance(policy.mlp, MLP) and "network" not in policy.user_modules and not separate:
            sizes = [policy.mlp.sizes[-2], *settings.for_critic().hidden]
        else:
            self.encoder = Encoder(policy.observer, settings)
            sizes = [self.encoder.features, *(settings.critic_hidden or settings.hidden)]
        ids = self.encoder.ids if self.encoder else ()
        self.memory: Memory | None = None  # beside a network's own
        if self.encoder and policy.recurrent:
            layers = settings.for_critic(recurrent=True).model_copy(update={"hidden": sizes[1:]})
            self.memory = Memory(sizes[0], policy.actions, layers, ids)
            sizes, ids = [self.memory.features, *self.memory.later_layers], ()
        layers = settings.model_copy(update={"layer_norm": True}) if separate else settings
        self.mlp = MLP([*sizes, outputs], layers, gain=0.1, orthogonal=False, ids=ids)


class ActionValues(nn.Module):
    """It holds the policy's own layers, and not copies. Its copy is the target network."""

    slopes: Tensor

    def __init__(self, policy: Policy, settings: OffPolicySettings, bins: Bins, separate: bool = False) -> None:
        super().__init__()
        self.encoder, self.memory, self.mlp = policy.encoder, policy.memory, policy.mlp
        self.state_value, self.bins = StateValue(policy, settings, bins.size, separate), bins
        self.joint = policy.head if isinstance(policy.head, JointHead) else None  # then combinations are one group
        self.groups = [math.prod(policy.actions.groups)] if self.joint else list(policy.actions.groups)
        self.shared = _SHAPE_SHARE if bins.size > 1 else 1.0
        slopes = torch.linspace(-_TILT, _TILT, bins.size) if bins.size > 1 else torch.ones(1)
        self.register_buffer("slopes", slopes, persistent=False)

    def reading(self, policy: Policy, inputs: Inputs, state: Any) -> Callable[[Any], Dueling]:
        """A function from row numbers of `inputs` to what the network makes of them, unrolled from `state`."""
        remembered, own = features_at(policy, self.encoder, self.memory, inputs, state), self.state_value.encoder
        observed: Any = own and features_at(policy, own, self.state_value.memory, inputs)
        mask = inputs.obs[MASK].reshape(math.prod(inputs.starts.shape), -1) if MASK in inputs.obs else None

        def dueling_at(rows: Any) -> Dueling:
            x = remembered(rows)
            if own is None:
                *hidden_layers, last = self.mlp.children()
                for layer in hidden_layers:
                    x = layer(x)
                features, outputs = x, last(x)
            else:
                features, outputs = observed(rows), self.mlp(x)
            features = features.detach().lerp(features, self.shared)
            outputs = policy.without_values(outputs.reshape(len(features), -1))
            legal = None if mask is None else torch.as_tensor(mask[rows], device=policy.device)
            if self.joint:
                allowed = outputs if legal is None else outputs.masked_fill(~self.joint.legal(legal), ILLEGAL)
                return Dueling(self.state_value.mlp(features), outputs, allowed.argmax(1, keepdim=True))
            best = policy.head.mode(policy.head(outputs, legal))
            return Dueling(self.state_value.mlp(features), policy.head(outputs, None), best)

        return dueling_at

    def numbered(self, actions: np.ndarray) -> np.ndarray:
        """Raw actions [K, M, D], as a choice in each of this network's `groups`."""
        return np.stack([self.joint.numbered(each) for each in actions]) if self.joint else actions

    def of(self, dueling: Dueling, actions: Tensor) -> Tensor:
        """The critic's outputs [M, bins] for choices [M, groups]. Advantages count from their group's mean."""
        groups = zip(dueling.advantages.split(self.groups, 1), actions.long().split(1, 1))
        advantage = sum(group.gather(1, chosen) - group.mean(1, keepdim=True) for group, chosen in groups)
        return dueling.state_value + advantage * self.slopes
