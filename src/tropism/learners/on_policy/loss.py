"""The loss that PPO and A2C share. They differ in its `Objective`."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.critic import Critic, ValueHead
from tropism.maths.distributions import log_barrier
from tropism.policy import Inputs, Policy


class Steps(NamedTuple):
    """A minibatch, [T, N]. Without a core, T is 1."""

    inputs: Inputs
    actions: Tensor
    log_probs: Tensor  # when the actions were taken
    advantages: Tensor
    returns: Tensor
    share: Tensor  # each step's share of the mean: 0 where it only reset its environment
    state: Tensor  # [N, S], before the first step
    critic_state: Tensor


class Objective(Protocol):
    """A policy's loss for each step. As a named tuple, its numbers may change from call to call."""

    @property
    def clip(self) -> float: ...

    def __call__(self, log_ratio: Tensor, advantages: Tensor) -> Tensor: ...


class Losses(NamedTuple):
    """Means over a minibatch, before their weights."""

    policy_loss: float
    entropy: float
    kl: float
    clip_fraction: float
    value_loss: float
    grad_norm: float  # before clipping


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r: an unbiased estimate of KL(old, new) that is never negative."""
    return log_ratio.expm1() - log_ratio


def value_loss(error: Tensor, huber: bool) -> Tensor:
    """Half the squared error. Huber's version goes on in a straight line beyond an error of 1."""
    if not huber:
        return 0.5 * error**2
    slope = error.clamp(-1, 1)
    return slope * (error - 0.5 * slope)


class ActorCriticLoss:
    def __init__(self, policy: Policy, critic: Critic | ValueHead, settings: OnPolicySettings) -> None:
        self.policy, self.critic, self._is_huber = policy, critic, settings.value_loss == "huber"
        self._weights = torch.zeros(2, device=policy.device)  # a tensor, so that a change needs no new tape
        self.retune(settings)

    def retune(self, settings: OnPolicySettings) -> None:
        self._weights.copy_(torch.tensor([settings.entropy_weight, settings.value_weight]))
        self._has_entropy_bonus = settings.entropy_weight > 0
        self._barrier_weight = settings.barrier_weight if self.policy.actions.choices else 0.0

    def backward(self, steps: Steps, objective: Objective) -> Tensor:
        """Add the gradient of both losses, and give the values of `Losses` but for the last."""
        params, features, _ = self.policy(steps.inputs, steps.state)
        actor_loss, actor_report = self.of_actor(steps, params, objective)
        critic_loss, critic_report = self.of_critic(steps, features)
        (actor_loss + critic_loss).backward()
        return torch.cat([actor_report, critic_report])

    def of_actor(self, steps: Steps, params: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
        """The objective less the entropy bonus, from the parameters of the policy's action distribution."""
        log_probs, entropy = self.policy.head.log_prob_and_entropy(params, steps.actions)
        log_ratio = log_probs - steps.log_probs
        policy_loss, entropy_weight = objective(log_ratio, steps.advantages), self._weights[0]
        total = policy_loss - entropy_weight * entropy if self._has_entropy_bonus else policy_loss
        if self._barrier_weight:
            total = total + self._barrier_weight * log_barrier(params, self.policy.actions.groups)
        loss = (total * steps.share).sum()
        with torch.no_grad():
            clipped = log_ratio.expm1().abs() > objective.clip
            reported = torch.stack([policy_loss, entropy, approximate_kl(log_ratio), clipped])
            return loss, (reported * steps.share).sum((1, 2))

    def of_critic(self, steps: Steps, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """`features` are the policy's, which the critic may share."""
        values = self.critic(self.policy, steps.inputs, features, steps.critic_state)[0]
        errors = value_loss(values - steps.returns, huber=self._is_huber)
        loss = (errors.sum(-1) * steps.share).sum()
        return self._weights[1] * loss, loss.detach()[None]
