"""When a run saves, and which policies its folder keeps. Whatever fails, the last sound policy stays on disk."""

import time
from contextlib import suppress
from typing import Any

from tropism.envs.changes import same
from tropism.errors import DivergenceError, TropismError
from tropism.policy import Policy, save_policy
from tropism.runs.counters import RunCounters
from tropism.runs.folder import RESCUED, Folder
from tropism.runs.layout import BEST, POLICY
from tropism.runs.saved import SET_ENV, UNSCORED

_CHECKPOINT_SECONDS = 60.0
_SAVING_SHARE = 0.05  # of the time, at most: a large replay takes many seconds to write


class Saver:
    def __init__(self, folder: Folder, policies: list[Policy], every: int | None, first_step: int) -> None:
        self._folder, self._every = folder, every
        self._policy, *self._others = policies
        self.steps = first_step  # of the last checkpoint
        self._policy_steps = 0  # of the policy on disk, which a failure may have left ahead
        self._unscored = False
        self._save_by = time.monotonic() + _CHECKPOINT_SECONDS

    def is_due(self, steps: int) -> bool:
        if self._folder.incoming:
            return True
        if self._every is None:
            return time.monotonic() >= self._save_by
        return self._every > 0 and steps // self._every > self.steps // self._every

    def checkpoint(self, state: dict[str, Any], counters: RunCounters, finished: bool) -> None:
        began, steps, self._unscored = time.monotonic(), counters.steps, counters.best_return is None
        self._folder.save_checkpoint(state)
        if steps >= self._policy_steps or finished:
            self._save_latest(steps)
        if steps and self._folder.incoming:
            self._folder.take_over()
        self.steps, self._save_by = steps, began + max(_CHECKPOINT_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)

    def save_best(self, steps: int, score: float) -> None:
        save_policy(self._policy, self._folder.path / BEST, *self._others, steps=steps, eval_return=score)
        self._unscored = False

    def save_snapshot(self, steps: int) -> None:
        save_policy(self._policy, self._folder.snapshot(steps), *self._others, steps=steps)

    def _save_latest(self, steps: int, **notes: Any) -> None:
        notes |= {UNSCORED: self._unscored}
        save_policy(self._policy, self._folder.path / POLICY, *self._others, steps=steps, **notes)
        self._policy_steps = steps

    def rescue(self, steps: int, error: Exception) -> None:
        """Save a policy whose weights are finite, as its run fails. One that was diverging replaces no other."""
        if steps > self._policy_steps and not (isinstance(error, DivergenceError) and self._policy_steps):
            with suppress(TropismError):
                self._save_latest(steps, **{RESCUED: True})

    def resume(self, checkpoint: dict[str, Any] | None, counters: RunCounters) -> None:
        """Undo what was written after the checkpoint, except policies: those stay until the run does better."""
        self.steps, self._policy_steps = counters.steps, self._folder.notes_of(POLICY).get("steps", 0)
        self._unscored = counters.best_return is None
        if checkpoint and self._policy_steps <= counters.steps:
            self._save_latest(counters.steps)
        best = self._folder.notes_of(BEST)
        is_later = "eval_return" in best and best["steps"] > counters.steps
        if keep_best := is_later and same(best[SET_ENV], self._policy.notes[SET_ENV]):
            counters.best_return = best["eval_return"]
        self._folder.rewind(checkpoint, counters.steps, keep_best)
