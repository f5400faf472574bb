"""The actor-critic loss as PyTorch computes it: the definition, for any module on any device."""

from typing import NamedTuple

import numpy as np
import torch

from tropism.experience.rollout import Rollout
from tropism.learners.on_policy.critic import Critic
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.maths.losses import approximate_kl, clipped_surrogate, value_loss
from tropism.nets.encoder import evaluating
from tropism.policy import Inputs, Policy


class Targets(NamedTuple):
    """What an update learns from."""

    rollout: Rollout
    critic_state: np.ndarray  # [B, S], before the rollout
    advantages: np.ndarray  # float32 [T, B]
    returns: np.ndarray  # float32 [T, B, streams]


class AutogradLoss:
    def __init__(self, policy: Policy, critic: Critic, settings: OnPolicySettings) -> None:
        self.policy, self.critic, self.settings = policy, critic, settings

    def values(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The critic's values [T, B, streams], and its state after them."""
        policy, inputs = self.policy, inputs.tensors(self.policy.device)
        with evaluating(policy), evaluating(self.critic):
            features = policy.encode(inputs) if self.critic.encoder is None else None
            values, after = self.critic(policy.observer, inputs, features, torch.as_tensor(state, device=policy.device))
        return values.cpu().numpy(), after.cpu().numpy()

    def load(self, targets: Targets) -> None:
        self.targets = targets

    def backward(self, chosen: np.ndarray, clip: float) -> np.ndarray:
        """Add the loss's gradient on a minibatch: whole columns for a recurrent policy, and otherwise single steps,
        numbered t * B + b. Returns the means of the policy loss, entropy, KL, clipped fraction and value loss.
        """
        policy, settings, (rollout, critic_state, advantages, returns) = self.policy, self.settings, self.targets
        steps, size = rollout.live.shape
        index = np.s_[:steps, chosen] if policy.recurrent else (chosen[None] // size, chosen[None] % size)
        inputs = rollout.inputs.select(index).tensors(policy.device)
        fields = rollout.actions, rollout.log_probs, advantages, returns, rollout.live
        actions, old_log_probs, advantage, target, live = (
            torch.as_tensor(x[index], device=policy.device) for x in fields
        )
        states = (torch.as_tensor(x[chosen % size], device=policy.device) for x in (rollout.states[0], critic_state))

        params, features, _ = policy(inputs, next(states))
        values, _ = self.critic(policy.observer, inputs, features, next(states))
        log_probs, entropy = policy.head.log_prob_and_entropy(params, actions)
        log_ratio, share = log_probs - old_log_probs, live / live.sum().clamp_min(1)
        surrogate = clipped_surrogate(log_ratio, advantage, clip)
        error = value_loss(values - target, settings.value_loss == "huber").sum(-1)
        loss = surrogate - settings.entropy_weight * entropy + settings.value_weight * error
        (loss * share).sum().backward()

        with torch.no_grad():
            terms = surrogate, entropy, approximate_kl(log_ratio), log_ratio.expm1().abs() > clip, error
            return (torch.stack(terms) * share).sum((1, 2)).cpu().numpy()

    def close(self) -> None:
        """There is nothing to release."""
