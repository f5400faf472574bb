"""Proximal policy optimisation (Schulman et al. 2017). Its loss is in `on_policy/autograd.py`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from tropism.experience.rollout import Rollout
from tropism.kernels.surrogate import KL
from tropism.learners.on_policy.parts import ActorCritic
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.learners.protocol import Context, Iteration
from tropism.maths.schedules import scheduled
from tropism.seeding import stream
from tropism.settings.fields import Count, Positive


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


class PPO:
    Settings = PPOSettings

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        self.settings = settings
        self.parts = ActorCritic(settings, context, settings.minibatch_size)
        self.policy, self.fused = self.parts.policy, self.parts.fused
        self._rng = stream(settings.seed, "minibatches")

    def step(self, remaining: float) -> Iteration:
        settings, parts = self.settings, self.parts
        rate = scheduled(settings.lr_schedule, remaining)
        clip = settings.clip * scheduled(settings.clip_schedule, remaining)
        rollout = parts.collect()
        reports, norm = [], 0.0
        for minibatch in self._minibatches(rollout):
            reports.append(parts.loss.backward(minibatch, clip))
            # The first step is always taken: any KL before it comes from dropout or batch statistics.
            if len(reports) > 1 and settings.target_kl is not None and reports[-1][KL] > 1.5 * settings.target_kl:
                parts.optimizer.discard()
                break
            norm = parts.optimizer.step(rate)
        return parts.finish(rollout, reports, lr=parts.optimizer.lr * rate, grad_norm=norm)

    def _minibatches(self, rollout: Rollout) -> Iterator[np.ndarray]:
        """Shuffled minibatches, epoch after epoch. They are nearly equal, so no small remainder gets a full step."""
        settings, units = self.settings, self.parts.units(rollout)
        count = min(len(units), max(1, round(rollout.live.size / settings.minibatch_size)))
        for epoch in range(settings.epochs):
            if epoch == 0 or settings.recompute_advantages:
                self.parts.estimate(rollout)
            order = self._rng.permutation(units)
            for start, stop in pairwise(k * len(units) // max(count, 1) for k in range(count + 1)):
                yield order[start:stop]

    def state(self) -> dict[str, Any]:
        return self.parts.state() | {"rng": self._rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> None:
        self.parts.restore(state)
        self._rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        self.parts.close()
