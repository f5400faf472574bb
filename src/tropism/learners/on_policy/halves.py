"""Autograd through the actor and the critic: on a thread each, once they are known not to affect one another."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tropism import randomness
from tropism.learners.on_policy.critic import Critic
from tropism.learners.on_policy.targets import Steps
from tropism.nets.encoder import frozen
from tropism.policy import Policy
from tropism.threads import Pair

Loss = Callable[[Tensor], tuple[Tensor, list[float]]]
"""From a network's output to its loss, and the numbers to report."""


class Halves:
    def __init__(self, policy: Policy, critic: Critic, both: Pair) -> None:
        self.policy, self.critic, self._both = policy, critic, both
        critic_reads = _tensors(critic) | (_tensors(policy.encoder) if critic.encoder is None else set())
        self._separable = both.parallel and policy.device.type == "cpu" and not critic_reads & _tensors(policy)
        self._separable &= not (frozen(policy) or frozen(critic) or randomness.hides_draws(policy, critic))
        self.apart = False

    def backward(self, steps: Steps, actor_loss: Loss, critic_loss: Loss) -> tuple[list[float], list[float]]:
        """Add the gradients of both losses, and give their reports."""
        if self.apart:
            return self._both(lambda: self._actor(steps, actor_loss), lambda: self._critic(steps, critic_loss))
        draws = randomness.calls()
        params, features, _ = self.policy(steps.inputs, steps.state)
        actor, actor_report = actor_loss(params)
        critic, critic_report = critic_loss(self._values(steps, features))
        (actor + critic).backward()
        if self._separable:  # two threads would draw dropout's random numbers in no fixed order
            self.apart = torch.get_num_threads() == 1 and randomness.calls() == draws
        return actor_report, critic_report

    def _values(self, steps: Steps, features: Tensor | None) -> Tensor:
        return self.critic(self.policy.observer, steps.inputs, features, steps.critic_state)[0]

    def _actor(self, steps: Steps, actor_loss: Loss) -> list[float]:
        loss, report = actor_loss(self.policy(steps.inputs, steps.state).params)
        loss.backward()
        return report

    def _critic(self, steps: Steps, critic_loss: Loss) -> list[float]:
        torch.get_num_threads()  # makes a new thread adopt the run's count before its first matrix product
        features = self.policy.encode(steps.inputs) if self.critic.encoder is None else None
        loss, report = critic_loss(self._values(steps, features))
        loss.backward()
        return report


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}
