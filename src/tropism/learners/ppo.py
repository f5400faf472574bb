"""Proximal policy optimisation (Schulman et al. 2017).

This file has the objective and the loop. `on_policy/actor_critic.py` has the steps that the loop takes, and
`maths/returns.py` the advantages.
"""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tropism.devices import shuffled
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.actor_critic import ActorCritic
from tropism.learners.on_policy.update import Report, Targets, read
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.rollout import Rollout
from tropism.seeding import stream
from tropism.settings.fields import Count, NonNegative, Positive


class PPOSettings(OnPolicySettings):
    epochs: Count = 8
    """Passes over each rollout."""
    minibatch_size: Count = 128
    """Steps in a minibatch. A recurrent policy takes whole sequences of `rollout_steps`, at least one."""
    clip: Positive = 0.2
    """How far an action's probability ratio may move before it stops paying."""
    clip_schedule: Literal["linear", "constant"] = "constant"
    """`linear` takes `clip` to 0 at the horizon."""
    target_kl: Positive | None = None
    """End an update once a minibatch's KL from the collecting policy passes 1.5 times this. None: off."""
    recompute_advantages: bool = False
    """Estimate the advantages again before each epoch (Andrychowicz et al. 2021)."""
    entropy_weight: NonNegative = 0.0
    """The weight of the entropy bonus. Unless given, it is 0.03 where observations and actions are all discrete."""


class ClippedSurrogate(NamedTuple):
    """PPO's policy loss for each step, -min(r A, clip(r, 1 - c, 1 + c) A) (equation 7).

    r is the probability of the action now, over its probability when it was taken.
    """

    clip: float

    def __call__(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        ratio = log_ratio.exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages)


class PPO(ActorCritic):
    Settings = PPOSettings
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        super().__init__(settings, context, settings.minibatch_size)
        # Until a reward is found, a random critic's noise would be the only advantages. Epochs of following it leave
        # a policy that no longer explores.
        self.critic.start_at_zero()
        self._rng = stream(settings.seed, "minibatches")

    def step(self, remaining: float) -> Iteration:
        settings = self.settings
        rate = scheduled(settings.lr_schedule, remaining)
        objective = ClippedSurrogate(settings.clip * scheduled(settings.clip_schedule, remaining))

        rollout = self.collect()
        rewards = self.rewards(rollout, remaining)
        self.warm_up(rollout, rewards, objective)
        targets = first_targets = self.estimate(rollout, rewards)
        reports, units = list[Report](), self.units(rollout)
        with self.learning(rate):
            for epoch in range(settings.epochs):
                if epoch > 0 and settings.recompute_advantages:
                    targets = self.estimate(rollout, rewards)
                if not self._epoch(targets, self._minibatches(rollout, units), objective, reports):
                    break

        self.finish(targets)
        metrics = {"lr": self.optimizer.lr * rate}
        return Iteration(rollout.steps, rollout.episodes, metrics | self.metrics(rewards, first_targets, reports))

    def _minibatches(self, rollout: Rollout, units: Any) -> list[Any]:
        """One epoch's, shuffled. They are nearly equal, so that no small remainder gets a full step."""
        order = shuffled(units, self.collector.size, self._rng)
        steps = math.prod(rollout.live.shape) if rollout.lengths is None or self.policy.recurrent else len(order)
        total = len(order)
        count = min(total, max(1, round(steps / self.settings.minibatch_size)))
        edges = (k * total // max(count, 1) for k in range(count + 1))
        return [order[start:stop] for start, stop in pairwise(edges)]

    def _whole_size(self, steps: int) -> int:
        size = self.settings.minibatch_size
        return steps + -steps % size if steps > size else min(super()._whole_size(steps), size)

    def _epoch(
        self, targets: Targets, minibatches: list[Any], objective: ClippedSurrogate, reports: list[Report]
    ) -> bool:
        """False if it stopped at `target_kl`. The first step is always taken: any KL before it comes from dropout."""
        update, limit = self.update, self.settings.target_kl
        if limit is None:
            reports += update(targets, minibatches, objective)
            return True
        for chosen in minibatches:
            reports += update(targets, [chosen], objective, steps=False)
            if len(reports) > 1 and read(reports[-1:])[0].kl > 1.5 * limit:
                self.optimizer.discard()
                return False
            reports[-1][-1] = update.step()
        return True

    def state(self) -> dict[str, Any]:
        return super().state() | {"rng": self._rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._rng.bit_generator.state = state["rng"]
