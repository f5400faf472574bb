"""Acting for a batch of environments, one step at a time, on arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from tropism.fused import Chooser, FusedPolicy, applies
from tropism.nets.encoder import eval_mode
from tropism.nets.memory import Inputs
from tropism.policy.policy import Policy


class Choice(NamedTuple):
    actions: np.ndarray  # raw, [B, size]
    log_probs: np.ndarray  # [B]
    state: np.ndarray  # [B, S]


class Actor:
    """Chooses actions with a policy's current weights, by kernels where they apply and `fused` allows."""

    def __init__(self, policy: Policy, fused: bool = True) -> None:
        self.policy = policy
        self.fused = FusedPolicy(policy) if applies(policy, wanted=fused) else None
        self._choose = self.fused.choose if self.fused else Chooser(policy)
        self.noise = self._choose.noise

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Surrounds any number of calls, during which the weights do not change."""
        if self.fused:
            self.fused.refresh()
            yield
        else:
            with eval_mode(self.policy):
                yield

    def __call__(self, inputs: Inputs, state: np.ndarray, noise: np.ndarray) -> Choice:
        """Act on one step of inputs, [1, B]."""
        outputs, state = self.fused.forward(inputs, state) if self.fused else self.parameters(inputs, state)
        return Choice(*self._choose(outputs, inputs.obs, noise), state)

    @torch.no_grad()
    def parameters(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The action distribution's parameters [B, P] and the next state, from the policy itself."""
        device = self.policy.device
        params, _, hidden = self.policy(inputs.tensors(device), torch.as_tensor(state, device=device))
        return np.ascontiguousarray(params[0].float().cpu().numpy()), hidden.float().cpu().numpy()
