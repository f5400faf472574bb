"""A run's own evaluations, and how much of it they may take.

By default that is a fifth. It is counted in steps and not by the clock, so that a run's reports repeat. A run
of `minutes` counts by the clock.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from tropism.envs.task import Task
from tropism.experience.episodes import STEP_LIMIT
from tropism.experience.evaluation import Evaluation, Evaluator
from tropism.policy import Policy
from tropism.runs.compiling import working_time
from tropism.runs.counters import RunCounters
from tropism.runs.horizon import Horizon
from tropism.runs.survey import seconds_per_step
from tropism.seeding import derive
from tropism.settings import Settings

EPISODES = 20
_SHARE = 1 / 4  # of training's work, which is a fifth of the whole
_TIME_SHARE = 0.04  # of a run's `minutes`
_GUESSED_SHARE = 0.25  # the most of them that is kept for it, while nothing shows how long an episode is
_GRACE = 3.0  # seconds by which the last evaluation may outlast them
_UPDATE = 4  # an off-policy update costs at least this many steps of evaluation
_NATIVE_GAIN, _NATIVE_FLOOR = 4, 200_000  # steps of a compiled task are so cheap that these take half a second
_USUAL_LIMIT, _LEAST_LIMIT = 1000, 500  # steps, at which to cut an episode that has no time limit
_OUT_OF_TIME = "The run's minutes were over before its evaluation was, so it has no score. `tropism eval` gives one."


class _OutOfTimeError(Exception):
    pass


class Evaluations:
    def __init__(self, task: Task, settings: Settings, horizon: Horizon) -> None:
        self.task, self._settings, self.seed = task, settings, derive(settings.seed, "evaluation")
        self._evaluator: Evaluator | None = None
        self._episodes = max(settings.eval_episodes or self._usual_episodes, task.conditions)
        self._horizon, self._is_limited = horizon, settings.eval_every is None and settings.stop_at is None
        self._step_seconds = seconds_per_step(task) if horizon.allowed and settings.eval_every != 0 else 0.0

    @property
    def _usual_episodes(self) -> int:
        return EPISODES

    @property
    def _budget(self) -> float:
        """Steps for the last evaluation, and as many again for all the others together."""
        if not self._is_limited:
            return math.inf
        if self._horizon.allowed:
            return _TIME_SHARE * self._horizon.allowed / self._step_seconds
        budget = _SHARE / 2 * self._horizon.steps * (1 + _UPDATE * getattr(self._settings, "updates_per_step", 0))
        is_native = self.task.evaluation_backend == "native" and self.task.max_episode_steps
        return max(_NATIVE_GAIN * budget, _NATIVE_FLOOR / 2) if is_native else budget

    def reserve(self, counters: RunCounters) -> float:
        """The seconds that a run of `minutes` should keep for its last evaluation."""
        length = fmean([each.length for each in counters.recent] or [self.task.max_episode_steps or _USUAL_LIMIT])
        steps = self._episodes * length
        steps = steps if self._settings.eval_episodes else max(min(steps, self._budget), length)
        seconds = self._step_seconds * steps
        is_guess = not (counters.recent or self.task.max_episode_steps)
        return min(seconds, _GUESSED_SHARE * (self._horizon.allowed or 0)) if is_guess else seconds

    def is_due(self, counters: RunCounters) -> bool:
        """One before the last waits until training has earned what those before it took."""
        horizon = self._horizon
        progress = counters.steps / horizon.steps
        earned = progress >= 1 or counters.evaluation_steps <= progress * self._budget
        if horizon.allowed and progress < 1:  # and it must leave time for the last
            earned &= horizon.seconds + 3 * self.reserve(counters) < horizon.allowed
            earned &= not self._is_limited or counters.steps - counters.evaluated_at >= horizon.steps // 10
        return earned and counters.evaluation_is_due(self._settings, horizon.steps)

    def play(
        self, policies: Sequence[Policy], counters: RunCounters, after_step: Callable[[int], None]
    ) -> Evaluation | None:
        """None if the run's `minutes` were over first."""
        settings, budget, progress = self._settings, self._budget, counters.steps / self._horizon.steps
        limit = self.task.max_episode_steps or STEP_LIMIT
        if self.task.max_episode_steps is None and budget < math.inf:
            longest = max((episode.length for episode in counters.recent), default=0)
            least = _USUAL_LIMIT if settings.eval_episodes else _LEAST_LIMIT
            limit = int(min(max(budget / 2 / (settings.eval_episodes or 1), least, 2 * longest), STEP_LIMIT))
        if progress < 1:
            budget = progress * budget - counters.evaluation_steps
        budget, began = budget if settings.eval_episodes is None else math.inf, working_time()
        try:
            result = self._score(policies, budget, limit, self._on_time(after_step))
        except _OutOfTimeError:  # the episodes that ended were the short ones, so their mean would mislead
            warnings.warn(_OUT_OF_TIME, stacklevel=1)
            return None
        if self._horizon.allowed:
            self._step_seconds = max(working_time() - began, 1e-6) / sum(result.lengths)
        return result

    def _on_time(self, after_step: Callable[[int], None]) -> Callable[[int], None]:
        """A greedy episode may last far longer than training's did."""
        horizon = self._horizon
        if not (horizon.allowed and self._is_limited):
            return after_step
        deadline = working_time() + max(horizon.seconds_left + _GRACE, _TIME_SHARE * horizon.allowed)

        def watching(ended: int) -> None:
            if working_time() > deadline:
                raise _OutOfTimeError
            after_step(ended)

        return watching

    def _score(
        self, policies: Sequence[Policy], budget: float, limit: int, after_step: Callable[[int], None]
    ) -> Evaluation:
        self._evaluator = self._evaluator or Evaluator(self.task, self._episodes)
        self._evaluator.max_steps = limit
        return self._evaluator(policies[0], self.seed, fused=self._settings.fused, budget=budget, after_step=after_step)

    def is_best(self, result: Evaluation, counters: RunCounters) -> bool:
        """Asked once after each evaluation."""
        return counters.best_return is None or result.mean_return >= counters.best_return

    def state(self) -> dict[str, Any]:
        """What a checkpoint must also hold."""
        return {}

    def restore(self, checkpoint: dict[str, Any], policies: Sequence[Policy]) -> None: ...

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.close()
