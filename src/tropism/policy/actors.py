"""Acting for a batch of environments, one step at a time, on arrays."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.observer import FusedObserver
from tropism.kernels.acting import Head, choose
from tropism.nets.encoder import evaluating
from tropism.nets.heads import LOG_STD_RANGE
from tropism.nets.memory import Inputs
from tropism.nets.mlp import MLP
from tropism.policy.policy import Policy
from tropism.spaces import MASK

NO_MASK = np.zeros((0, 0), bool)
GREEDY = np.zeros((0, 0), np.float32)
"""In place of noise."""


class Choice(NamedTuple):
    actions: np.ndarray  # raw, [B, size]
    log_probs: np.ndarray  # [B]
    state: np.ndarray  # [B, S]


def fusable(policy: Policy) -> bool:
    """Whether the kernels can run this policy: built-in layers on vectors, in float32 on the CPU."""
    plain = all(p.dtype == torch.float32 and p.is_cpu for p in policy.parameters())
    return plain and not policy.user_modules and not policy.observer.images


class FusedPolicy:
    """A fusable policy's parts as kernels. Make it after the optimiser, which decides where the weights live."""

    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy.mlp, MLP)
        self.observer = FusedObserver(policy.observer)
        self.memory = FusedMemory(policy.memory)
        self.mlp = FusedMLP(policy.mlp)
        self.head = action_head(policy, getattr(policy.head, "log_std", None))

    def forward(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last layer's outputs, [T * B, P], and the state after them."""
        remembered, state = self.memory.forward(self.observer.vector(inputs.obs, inputs.starts.size), inputs, state)
        return self.mlp.forward(remembered), state

    def backward(self, d: np.ndarray) -> None:
        self.memory.backward(self.mlp.backward(d, to_input=self.memory.core is not None))


def action_head(policy: Policy, log_std: torch.Tensor | None) -> Head:
    free = np.zeros(0, np.float32) if log_std is None else log_std.detach().numpy()
    clamped = getattr(policy.head, "log_std", None) is None  # as `GaussianHead` does, leave free deviations alone
    return Head(policy.actions.edges, free, LOG_STD_RANGE if clamped else (-np.inf, np.inf), policy.squash)


class Actor:
    """Chooses actions with a policy's current weights, by kernels where it can and `fused` allows."""

    def __init__(self, policy: Policy, fused: bool = True) -> None:
        self.policy = policy
        self.fused = FusedPolicy(policy) if fused and fusable(policy) else None
        self._head = self.fused.head if self.fused else action_head(policy, None)

    def noise(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        """The random numbers behind a batch of sampled actions, [*batch, size]."""
        draw = rng.standard_normal if self.policy.actions.continuous else rng.random
        return draw((*batch, self.policy.actions.size), dtype=np.float32)

    def acting(self) -> AbstractContextManager:
        """Surrounds calls, so that the policy is put in eval mode once for many steps."""
        return nullcontext() if self.fused else evaluating(self.policy)

    def __call__(self, inputs: Inputs, state: np.ndarray, noise: np.ndarray) -> Choice:
        """Act on one step of inputs, [1, B]."""
        mask = NO_MASK
        if self.fused:
            outputs, state = self.fused.forward(inputs, state)
            mask = inputs.obs[MASK][0] if MASK in inputs.obs else NO_MASK
        else:
            device = self.policy.device
            params, _, hidden = self.policy(inputs.tensors(device), torch.as_tensor(state, device=device))
            outputs, state = np.ascontiguousarray(params[0].cpu().numpy(), np.float32), hidden.cpu().numpy()
        actions = np.empty((len(outputs), self.policy.actions.size), np.float32)
        log_probs = np.empty(len(outputs), np.float32)
        choose(self._head, outputs, mask, noise, actions, log_probs)
        return Choice(actions, log_probs, state)
