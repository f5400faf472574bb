"""Advantage actor-critic (Mnih et al. 2016), synchronous: one gradient step on each short rollout.

That is PPO's loss before the policy has moved, when every ratio is 1 and there is nothing to clip (Huang et al. 2022).
"""

import math
from typing import NamedTuple

from torch import Tensor

from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.actor_critic import ActorCritic
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.settings.fields import Count, Positive


class A2CSettings(OnPolicySettings):
    num_envs: Count = 16
    rollout_steps: Count = 16
    lr: Positive = 2e-3
    """The learning rate. Unless given, it is a quarter of this with `init_from`."""


class PolicyGradient(NamedTuple):
    """A2C's policy loss for each step, -r A. At r = 1 its gradient is that of -A log p(a)."""

    clip: float = math.inf

    def __call__(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        return -log_ratio.exp() * advantages


class A2C(ActorCritic):
    Settings = A2CSettings

    def __init__(self, settings: A2CSettings, context: Context) -> None:
        super().__init__(settings, context, settings.num_envs * settings.rollout_steps)

    def step(self, remaining: float) -> Iteration:
        rate = scheduled(self.settings.lr_schedule, remaining)
        rollout = self.collect()
        rewards = self.rewards(rollout, remaining)
        self.warm_up(rollout, rewards, PolicyGradient())
        targets = self.estimate(rollout, rewards)
        reports, metrics = [], {}
        if rollout.steps:  # there are none if every environment spent the rollout resetting
            with self.learning(rate):
                reports += self.update(targets, [self.units(rollout)], PolicyGradient())
                metrics = {"lr": self.optimizer.lr * rate}
        self.finish(targets)
        return Iteration(rollout.steps, rollout.episodes, metrics | self.metrics(rewards, targets, reports))
