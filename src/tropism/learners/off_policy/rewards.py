"""Brings the environment's rewards, and any bonus, to a size that the critic can learn."""

from typing import Any

import numpy as np

from tropism.experience.bonus import Bonus
from tropism.experience.windows import Windows
from tropism.learners.gradient_settings import OffPolicySettings
from tropism.maths.bins import Bins
from tropism.maths.returns import LargestReturn, RewardScale
from tropism.maths.rewards import Conditioner
from tropism.rollout import Rollout

_TYPICAL = 10.0
"""What a plain critic's returns, and a bonus's, typically measure. Much larger, and the critics spend long just
growing; much smaller, and the differences between actions drown in the optimiser's noise."""
_LARGEST, _REACH = 25.0, 32.0
"""For a critic with bins: what the largest return so far measures, and how far the bins go."""


class Rewards:
    def __init__(self, settings: OffPolicySettings, columns: int, bonus: Bonus | None, plain: bool) -> None:
        """Bins need returns of a known size, so the critic is also `plain` where rewards are left as they are."""
        self.settings, self.bonus = settings, bonus
        weight = settings.extrinsic_weight + (settings.intrinsic_weight if bonus else 0)
        self.bins = Bins(settings.value_bins if settings.normalize_reward and not plain else 1, _REACH * weight)
        self._typical, self._bonus_scale = RewardScale(columns, settings.gamma), RewardScale(columns, settings.gamma)
        self._largest, self.conditioner = LargestReturn(columns, settings.gamma), Conditioner(settings.gamma)
        self._demonstrations: list[Rollout] = []
        self.at_goal = 0.0  # the size of the return that hindsight's goals can have

    def observe(self, rollout: Rollout, progress: float) -> dict[str, float]:
        """Move the scales by fresh experience, and give any bonus's metrics."""
        if self.settings.normalize_reward and self.conditioner.observe(rollout, progress):
            columns, gamma = rollout.live.shape[1], self.settings.gamma
            self._typical, self._largest = RewardScale(columns, gamma), LargestReturn(columns, gamma)
            self._measure_demonstrations()
        rewards = self.conditioner(rollout.rewards) * rollout.live
        self._typical.update(rewards, rollout.starts)
        self._largest.update(rewards, rollout.starts, rollout.ends.truncated & rollout.live)
        if self.bonus is None or not rollout.steps:
            return {}
        bonuses = self.bonus.observe(rollout.transitions())
        self._bonus_scale.update(bonuses, np.zeros_like(rollout.starts))
        return rollout.reward_metrics(bonuses)

    def observe_demonstrations(self, episodes: list[Rollout]) -> None:
        self._demonstrations = episodes
        if self.settings.normalize_reward:
            for episode in episodes:
                self.conditioner.observe(episode, progress=0.0)
        self._measure_demonstrations()

    def _measure_demonstrations(self) -> None:
        for episode in self._demonstrations:
            rewards, alone = self.conditioner(episode.rewards), LargestReturn(1, self.settings.gamma)
            self._typical.add_episode(rewards)
            alone.update(rewards, episode.starts, episode.ends.truncated)
            self._largest.allow_for(alone.size)

    def of(self, windows: Windows) -> np.ndarray:
        """Each step's reward, [T, N], in the critic's units."""
        rewards = self._weighted(self.conditioner(windows.inputs.last_reward[1:]))
        if self.bonus is not None:  # scored now, since what was new when it was stored may be familiar by now
            bonuses = self.bonus.score(windows.transitions())
            bonuses = bonuses if self.bins.size == 1 else self._bonus_scale(bonuses)
            rewards += self.settings.intrinsic_weight * _TYPICAL * bonuses
        return rewards

    @property
    def has_catastrophes(self) -> bool:
        return self.conditioner.catastrophes.factor < 1

    def in_own_units(self, value: float) -> float:
        """A critic's value in the environment's units, without what the conditioner's offset is worth."""
        return value / float(self._weighted(np.ones(())))

    def _weighted(self, rewards: np.ndarray) -> np.ndarray:
        if self.bins.size > 1:
            rewards = rewards * (_LARGEST / (max(self._largest.size, self.at_goal) or _LARGEST))
        elif self.settings.normalize_reward:
            rewards = _TYPICAL * self._typical(rewards)
        return self.settings.extrinsic_weight * rewards

    def _scales(self) -> dict[str, Any]:
        scales = {"reward_scale": self._typical, "bonus_scale": self._bonus_scale, "largest_return": self._largest}
        return scales | {"conditioner": self.conditioner}

    def state(self) -> dict[str, Any]:
        return {name: scale.state() for name, scale in self._scales().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, scale in self._scales().items():
            if state[name] is not None:
                scale.restore(state[name])
