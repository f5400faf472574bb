"""Brings the environment's rewards, and any bonus, to a size that the critic can learn."""

from typing import Any

import numpy as np

from tropism.experience.bonus import Bonus
from tropism.experience.replay import Windows
from tropism.experience.rollout import Rollout
from tropism.learners.off_policy.settings import OffPolicySettings
from tropism.maths.bins import Bins
from tropism.maths.returns import LargestReturn, RewardScale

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
        self.largest = LargestReturn(columns, settings.gamma)

    def observe(self, rollout: Rollout) -> dict[str, float]:
        """Move the scales by fresh experience, and give any bonus's metrics."""
        self._typical.update(rollout.rewards, rollout.starts)
        self.largest.update(rollout.rewards, rollout.starts, rollout.ends.truncated & rollout.live)
        if self.bonus is None or not rollout.steps:
            return {}
        bonuses = self.bonus.observe(rollout.transitions())
        self._bonus_scale.update(bonuses, np.zeros_like(rollout.starts))
        return rollout.reward_metrics(bonuses)

    def observe_episode(self, episode: Rollout) -> None:
        """Count one that belongs to none of the columns, such as a demonstration."""
        self._typical.add_episode(episode.rewards)
        alone = LargestReturn(1, self.settings.gamma)
        alone.update(episode.rewards, episode.starts, episode.ends.truncated)
        self.largest.allow_for(alone.size)

    def of(self, windows: Windows) -> np.ndarray:
        """Each step's reward, [T, N], in the critic's units."""
        rewards = self._weighted(windows.inputs.last_reward[1:])
        if self.bonus is not None:  # scored now, since what was new when it was stored may be familiar by now
            bonuses = self.bonus.score(windows.transitions())
            bonuses = bonuses if self.bins.size == 1 else self._bonus_scale(bonuses)
            rewards += self.settings.intrinsic_weight * _TYPICAL * bonuses
        return rewards

    @property
    def unit(self) -> float:
        """What one unit of the environment's reward counts for in a target."""
        return float(self._weighted(np.ones(())))

    def _weighted(self, rewards: np.ndarray) -> np.ndarray:
        if self.bins.size > 1:
            rewards = rewards * (_LARGEST / (self.largest.size or _LARGEST))
        elif self.settings.normalize_reward:
            rewards = _TYPICAL * self._typical(rewards)
        return self.settings.extrinsic_weight * rewards

    def _scales(self) -> dict[str, Any]:
        return {"reward_scale": self._typical, "bonus_scale": self._bonus_scale, "largest_return": self.largest}

    def state(self) -> dict[str, Any]:
        return {name: scale.state() for name, scale in self._scales().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, scale in self._scales().items():
            if name in state:  # format 1 has only what a plain critic needs
                scale.restore(state[name])
