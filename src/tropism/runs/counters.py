"""A run's counters, and what follows from them: its recent returns, and when it evaluates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from tropism.envs.batch import SUCCESS_KEYS
from tropism.errors import UsageError
from tropism.experience.evaluation import Evaluation, mean_metrics
from tropism.learners.protocol import Iteration
from tropism.rollout import REWARD_RATE, Episode, Episodes
from tropism.settings import Settings

WINDOW = 20
"""Reported returns are means over this many of the latest episodes, or over an iteration's if it ended more."""

_RESERVED = {"return", "length", "episodes", "steps", "train_seconds", REWARD_RATE}
# SAC and DQN report these only once they update, and a task's metric must keep one name from the start.
_RESERVED |= {"value", "entropy", "critic_loss", "actor_loss", "temperature", "epsilon", "lr", "at_edge", "value_gap"}


@dataclass
class RunCounters:
    steps: int = 0
    episodes: int = 0
    train_seconds: float = 0.0
    evaluated_at: int = 0
    eval_return: float | None = None
    best_return: float | None = None
    eval_episodes: int = 0  # in the latest evaluation
    evaluation_steps: int = 0
    unreported: dict[str, float] | None = None  # the metrics of an iteration whose evaluation was interrupted
    recent: list[Episode] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # of success, that the task has ever reported
    learners_own: list[str] = field(default_factory=list)  # the names of metrics that the learner has ever reported

    def add(self, iteration: Iteration, seconds: float) -> dict[str, float]:
        """Count an iteration, and give the metrics of the latest episodes: NaN until the first has ended."""
        self.steps += int(iteration.steps)
        self.episodes += len(iteration.episodes)
        self.train_seconds += seconds
        self.recent = [*self.recent, *iteration.episodes[-WINDOW:]][-WINDOW:]
        window = iteration.episodes if len(iteration.episodes) > WINDOW else self.recent
        totals = Episodes.of(window)
        metrics = {
            "return": fmean(totals.returns or [math.nan]),
            "length": fmean(totals.lengths or [math.nan]),
            "episodes": self.episodes,
        }
        self.learners_own += [name for name in iteration.metrics if name not in self.learners_own]
        means = self._with_flags(mean_metrics(window)) if window and not isinstance(window, Episodes) else {}
        own = {name: value for name, value in iteration.metrics.items() if not (name == REWARD_RATE and window)}
        return metrics | _renamed(means, self._is_reserved) | own

    def _is_reserved(self, name: str) -> bool:
        return name in _RESERVED or name in self.learners_own or name.startswith("eval_")

    def add_evaluation(self, result: Evaluation) -> None:
        self.evaluated_at, self.eval_return, self.eval_episodes = self.steps, result.mean_return, len(result.returns)
        self.evaluation_steps += sum(result.lengths)

    def evaluation_metrics(self, result: Evaluation) -> dict[str, float]:
        """An evaluation's return, length and task metrics, each under a name that starts with `eval_`."""
        scores = {"return": result.mean_return, "length": fmean(result.lengths)}
        tasks = _renamed(self._with_flags(result.metrics), lambda name: name in scores)
        return {f"eval_{name}": float(value) for name, value in (tasks | scores).items()}

    def _with_flags(self, means: dict[str, float]) -> dict[str, float]:
        """A task that flags only its successes has a rate of 0 when it has had none of late."""
        self.flags += [name for name in SUCCESS_KEYS if name in means and name not in self.flags]
        return means | {name: 0.0 for name in self.flags if name not in means}

    def users_metric(self, name: str, value: Any) -> float:
        if self._is_reserved(name) or name in mean_metrics(self.recent):
            raise UsageError(f"The run reports {name!r} itself. Log yours under another name.")
        try:
            number = value.item() if hasattr(value, "item") else value
            return float(np.asarray(number).astype(float, casting="safe").item())
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"run.log takes one number for each name, and {name} is {value!r}.") from error

    def reached(self, mark: float | None) -> bool:
        return mark is not None and self.eval_return is not None and self.eval_return >= mark

    def evaluation_is_due(self, settings: Settings, horizon: int) -> bool:
        """Steps alone decide this, so that a run of `steps` stops at the same place on any machine."""
        every = settings.eval_every
        if every is None and settings.stop_at is None:
            every = max(horizon // 10, 2000)
        elif every is None:  # at each tenth more experience, so that little of it is spent after the mark
            least = min(horizon // 100, 10_000)
            every = max(min(self.evaluated_at, horizon) // 10, least, 500)
        return every > 0 and (self.steps >= horizon or self.steps // every > self.evaluated_at // every)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"recent": [(e.total_reward, e.length, e.metrics) for e in self.recent]}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "RunCounters":
        return replace(cls(**state), recent=[Episode(*episode) for episode in state["recent"]])


def _renamed(metrics: dict[str, float], taken: Callable[[str], bool]) -> dict[str, float]:
    """A task's metrics, with `task_` before each name that is taken."""
    kept: dict[str, float] = {}
    for name, value in metrics.items():
        free = name
        while taken(free) or free in kept or (free != name and free in metrics):
            free = f"task_{free}"
        kept[free] = value
    return kept
