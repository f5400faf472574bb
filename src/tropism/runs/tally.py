"""A run's counters, and what follows from them: its recent returns, and when it evaluates."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from tropism.experience.evaluation import mean_metrics
from tropism.experience.rollout import Episode
from tropism.learners.protocol import Iteration
from tropism.settings import Settings

WINDOW = 20
"""Reported returns are means over this many of the latest episodes, or over an iteration's if it ended more."""


@dataclass
class Tally:
    steps: int = 0
    episodes: int = 0
    train_seconds: float = 0.0
    evaluated_at: int = 0
    eval_return: float | None = None
    best_return: float | None = None
    recent: list[Episode] = field(default_factory=list)

    def add(self, iteration: Iteration, seconds: float) -> dict[str, float]:
        """Count an iteration, and give the metrics of the latest episodes: NaN until the first has ended."""
        self.steps += int(iteration.steps)
        self.episodes += len(iteration.episodes)
        self.train_seconds += seconds
        window = [*self.recent, *iteration.episodes][-max(WINDOW, len(iteration.episodes)) :]
        self.recent = window[-WINDOW:]
        metrics = {
            "return": fmean([episode.total_reward for episode in window] or [math.nan]),
            "length": fmean([episode.length for episode in window] or [math.nan]),
            "episodes": self.episodes,
        }
        return (
            metrics
            | {name: value for name, value in mean_metrics(window).items() if name not in metrics}
            | iteration.metrics
        )

    def reached(self, mark: float | None) -> bool:
        return mark is not None and self.eval_return is not None and self.eval_return >= mark

    def evaluation_is_due(self, settings: Settings) -> bool:
        """Steps alone decide this, and never the clock, so that a run stops at the same place on any machine."""
        every = settings.eval_every
        if every is None and settings.stop_at is None:
            every = max(settings.steps // 10, 2000)
        elif every is None:  # at each tenth more experience, so that little of it is spent after the mark
            least = min(settings.steps // 100, 10_000)
            every = max(min(self.evaluated_at, settings.steps) // 10, least, 500)
        return every > 0 and (self.steps >= settings.steps or self.steps // every > self.evaluated_at // every)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"recent": [(e.total_reward, e.length, e.metrics) for e in self.recent]}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Tally":
        return replace(cls(**state), recent=[Episode(*episode) for episode in state["recent"]])
