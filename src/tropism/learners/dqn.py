"""Deep Q-learning (Mnih et al. 2015): n-step, double (van Hasselt et al. 2016), and with a categorical critic.

This file has the loss and the update. `off_policy/loop.py` collects and samples, and `off_policy/action_values.py`
makes action values of an ordinary policy's outputs.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.actions import Actions
from tropism.errors import UsageError
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OffPolicySettings
from tropism.learners.off_policy.action_values import ActionValues
from tropism.learners.off_policy.critics import polyak_update, target_network
from tropism.learners.off_policy.loop import OffPolicyLoop, read
from tropism.learners.off_policy.minibatches import Experience
from tropism.learners.optimizers import RATES, Optimizer, learning, make_optimizer, set_rates
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.schedules import scheduled
from tropism.nets.encoder import evaluating
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs, Policy
from tropism.settings.fields import Count, Fraction, Positive, Sizes


class DQNSettings(OffPolicySettings):
    updates_per_step: Positive = 0.5
    """Gradient steps for each agent step. Unless given, it is 0.25 for large observations, of over 256 numbers."""
    steps: Count = 100_000
    minibatch_size: Count = 64
    critic_hidden: Sizes | None = ()
    """Layers between the policy's last hidden layer and the state's value. None: the same as `hidden`."""
    separate_value: bool = False
    """Give the state's value a network of its own, with LayerNorms. Unless given, it is on where `init_from` brings
    layers with neither LayerNorm nor tanh, as an imported DQN has, except with images or memory."""
    policy_lr_share: Positive = 1.0
    """The share of `lr` at which the policy's own layers learn. Unless given, it is 0.03 for such layers."""
    epsilon: Fraction = 0.15
    """The chance of a random choice, in each group of actions. Unless given, it is 0.01 for large observations, and 0.2
    with `init_from`."""
    epsilon_decay: Fraction = 0.1
    """The share of the run over which that chance first falls from 1. With `init_from` it starts at `epsilon`."""
    epsilon_schedule: Literal["linear", "constant"] = "linear"
    """`linear` takes `epsilon` to 0 at the horizon. Unless given, it is `constant` with `init_from`."""


class QLosses(NamedTuple):
    """Means over a minibatch."""

    critic_loss: Tensor
    value: Tensor
    at_edge: Tensor


def dqn_gradient(policy: Policy, values: ActionValues, targets: ActionValues, batch: Experience) -> QLosses:
    """Add the gradient of the loss between Q(s, a) and the return plus Q'(s', argmax Q(s', .))."""
    actions, returns, discounts = (x.to(policy.device) for x in batch[-3:])
    bins, online = values.bins, values.reading(policy, batch.inputs, batch.state)
    with evaluating(values):
        next_outputs = targets.reading(policy, batch.inputs, batch.state)(batch.bootstrap_t)
        next_q = targets.of(next_outputs, online(batch.bootstrap_t).best)
        target = bins.project(bins.distribution(next_q), returns, discounts)
    q = values.of(online(batch.t), actions)
    loss = bins.loss(q, target).mean()
    loss.backward()
    return QLosses(loss, bins.mean(q).mean(), bins.at_edge(target))


def dqn_update(
    policy: Policy,
    values: ActionValues,
    targets: ActionValues,
    optimizers: list[Optimizer],
    settings: DQNSettings,
    batch: Experience,
) -> Tensor:
    """Gives the size of the gradients, and then the values of `QLosses`."""
    losses = dqn_gradient(policy, values, targets, batch)
    norm = torch.stack([optimizer.step() for optimizer in optimizers]).sum()
    polyak_update(targets, values, settings.tau)
    return torch.stack([norm.to(losses.value), *losses]).detach()


class DQN:
    Settings = DQNSettings
    uses = ("optimizer", "curiosity", "demonstrations")
    adjustable = (*RATES, "tau", "epsilon", "updates_per_step", "curiosity_lr")

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        task, supplies = task_and_supplies(context)
        if Actions(task.action_space).dimensions:
            raise UsageError(
                f"dqn needs discrete actions, but {task.name} has continuous ones, in {task.action_space}. "
                "Use sac if all of them are continuous, or ppo, a2c, es, ars or cem, which take any."
            )
        if not settings.critic_memory:
            raise UsageError("dqn cannot have critic_memory=False: its critic is its policy, memory and all.")
        if settings.separate_value and settings.core != "none":
            raise UsageError("separate_value would leave the state's value without the core. Turn one of them off.")
        self.settings = settings
        self.policy = policy = context.make_policy()
        self.loop = OffPolicyLoop("dqn", settings, context, policy)
        self.conditioner = self.loop.rewards.conditioner
        self.values = values = ActionValues(policy, settings, self.loop.rewards.bins, settings.separate_value)
        values.to(policy.device).eval()
        self.targets = target_network(values, policy)
        self.optimizers = [
            make_optimizer([part], settings, epsilon=1e-8, factory=supplies.optimizer)
            for part in (policy, values.state_value)
        ]
        update = partial(dqn_update, policy, values, self.targets, self.optimizers, settings)
        self.captured = captured(update, settings, policy)

    def retune(self) -> None:
        for optimizer, part in zip(self.optimizers, (self.policy, self.values.state_value)):
            set_rates(optimizer, [part], self.settings)

    def step(self, remaining: float) -> Iteration:
        rate, epsilon = scheduled(self.settings.lr_schedule, remaining), self._epsilon(1 - remaining)
        collected, results = self.loop.collect(remaining, epsilon), []
        policy_rate = rate * self.loop.policy_share * self.settings.policy_lr_share
        for optimizer, share in zip(self.optimizers, (policy_rate, rate)):
            optimizer.discard()
            optimizer.schedule(share)
        with learning(self.policy, self.values), self.captured.trusting():
            for numbers, batches, _, _ in self.loop.samples(collected.updates):
                batches = batches._replace(actions=self.values.numbered(batches.actions))
                results += self.captured.over((batches,), [()] * len(numbers))
        reports = read(results, QLosses._fields)
        return self.loop.finish(collected, reports, self.value, epsilon=epsilon, lr=self.optimizers[0].lr * rate)

    def _epsilon(self, progress: float) -> float:
        settings = self.settings
        settled = settings.epsilon * scheduled(settings.epsilon_schedule, 1 - progress)
        if settings.init_from is not None or progress >= settings.epsilon_decay:
            return settled
        return 1 + (settled - 1) * progress / settings.epsilon_decay

    def value(self, first: Inputs) -> float:
        """The greedy action's value, in the environment's units."""
        with evaluating(self.values):
            outputs = self.values.reading(self.policy, first, None)(np.zeros(1, np.int64))
            q = self.values.of(outputs, outputs.best)
            return self.loop.rewards.in_own_units(self.values.bins.mean(q).item())

    def state(self) -> dict[str, Any]:
        return {
            **self.loop.state(),
            "optimizers": [optimizer.state() for optimizer in self.optimizers],
            "state_value": weights_of(self.values.state_value),
            "targets": weights_of(self.targets),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.loop.restore(state)
        for optimizer, saved in zip(self.optimizers, state["optimizers"]):
            optimizer.restore(saved)
        load_weights(self.values.state_value, state["state_value"])
        load_weights(self.targets, state["targets"])

    def close(self) -> None:
        self.loop.close()
