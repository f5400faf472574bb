"""What makes self-play converge: a pull towards a copy of the policy that follows it slowly.

Among rivals, plain policy gradients circle an equilibrium for ever. A KL penalty towards a fixed policy makes them
spiral in to a point between the two, and moving that policy there in turn leads to the equilibrium itself (Perolat et
al. 2021; Sokota et al. 2023).
"""

import copy
import math
from typing import Any

import numpy as np
import torch

from tropism.nets.encoder import evaluating
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Policy
from tropism.rollout import Rollout

_LAG = 0.05  # as a share of the run


class Anchor:
    def __init__(self, policy: Policy, averaged: float) -> None:
        """Slow circles outlast the copy's lag. The mean over the run's last `averaged` share is near their centre."""
        self._policy, self._copy, self._remaining = policy, copy.deepcopy(policy), 1.0
        self._averaged, self._mean = averaged, copy.deepcopy(policy) if averaged else self._copy

    @torch.no_grad()
    def follow(self, remaining: float) -> None:
        """Move the copy's weights towards the policy's. It reads observations just as the policy does."""
        self._stride, self._remaining = abs(self._remaining - remaining), remaining
        share = 1 - math.exp(-self._stride / _LAG)
        for ours, theirs in zip(self._copy.parameters(), self._policy.parameters()):
            ours.lerp_(theirs, share)
        if self._averaged:
            share = self._stride / max(self._averaged - remaining, self._stride, 1e-12)
            for ours, theirs in zip(self._mean.parameters(), self._policy.parameters()):
                ours.lerp_(theirs, share)
        for statistic, present in zip(self._copy.buffers(), self._policy.buffers()):
            statistic.copy_(present)

    @torch.no_grad()
    def settle(self) -> None:
        """After an update. The mean evens out the policy's noise, so at the end of the run the policy joins it."""
        if self._remaining < _LAG and self._stride < _LAG:
            for ours, theirs in zip(self._mean.parameters(), self._policy.parameters()):
                theirs.lerp_(ours, self._stride / max(self._remaining, self._stride, 1e-12))

    def log_ratios(self, rollout: Rollout) -> np.ndarray:
        """log p(a) - log q(a), [T, B], for the policy p that acted and the copy q. Its mean is their KL."""
        with evaluating(self._copy):
            params = self._copy.outputs(rollout.inputs.select(np.s_[:-1]), rollout.states[0])
            actions = torch.as_tensor(rollout.actions, device=params.device)
            log_probs = self._copy.head.log_prob_and_entropy(params, actions)[0].cpu().numpy()
        return np.where(rollout.live, rollout.log_probs - log_probs, 0)

    def state(self) -> dict[str, Any]:
        mean = weights_of(self._mean) if self._averaged else None
        return {"weights": weights_of(self._copy), "mean": mean, "remaining": self._remaining}

    def restore(self, state: dict[str, Any] | None) -> None:
        """A run that had no anchor gets one where its policy is."""
        load_weights(self._copy, state["weights"] if state else weights_of(self._policy))
        if self._averaged:
            load_weights(self._mean, (state and state.get("mean")) or weights_of(self._policy))
        self._remaining = state["remaining"] if state else 1.0
