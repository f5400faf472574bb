"""Advantage actor-critic (Mnih et al. 2016), synchronous: one gradient step on each short rollout.

That is PPO's loss before the policy has moved, when every ratio is 1 and there is nothing to clip (Huang et al. 2022).
"""

import math
from typing import Any

from tropism.learners.on_policy.parts import ActorCritic
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.settings.fields import Count, Positive


class A2CSettings(OnPolicySettings):
    num_envs: Count = 16
    rollout_steps: Count = 16
    lr: Positive = 2e-3


class A2C:
    Settings = A2CSettings

    def __init__(self, settings: A2CSettings, context: Context) -> None:
        self.settings = settings
        self.parts = ActorCritic(settings, context, settings.num_envs * settings.rollout_steps)
        self.policy, self.fused = self.parts.policy, self.parts.fused

    def step(self, remaining: float) -> Iteration:
        parts, rate = self.parts, scheduled(self.settings.lr_schedule, remaining)
        rollout = parts.collect()
        parts.estimate(rollout)
        if not rollout.steps:  # every environment spent the rollout resetting
            return parts.finish(rollout, [])
        report = parts.loss.backward(parts.units(rollout), clip=math.inf)
        norm = parts.optimizer.step(rate)
        return parts.finish(rollout, [report], lr=parts.optimizer.lr * rate, grad_norm=norm)

    def state(self) -> dict[str, Any]:
        return self.parts.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.parts.restore(state)

    def close(self) -> None:
        self.parts.close()
