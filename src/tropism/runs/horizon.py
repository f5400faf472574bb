"""How far through its budget a run is, in steps or in minutes."""

import math
import time
from bisect import bisect_right
from typing import Any

from tropism.settings import Settings

STAGES = 32
"""A run of `minutes` moves its schedules in this many stages, so that the steps at which they began repeat it."""


class Horizon:
    def __init__(self, settings: Settings, began: float) -> None:
        """`began` is when its time started to count, by `time.monotonic`."""
        self._first, self._last, self._stages = settings.spent_steps, settings.steps, list(settings.schedule_stages)
        self.allowed = None if settings.minutes is None else 60 * settings.minutes
        self._used, self._since = 0.0, began  # seconds before the present stretch, and when that began
        self._is_paused = False
        self.steps = self._last
        """Where the run will end. With `minutes`, it is an estimate until then."""

    @property
    def seconds(self) -> float:
        return self._used + (0.0 if self._is_paused else time.monotonic() - self._since)

    @property
    def seconds_left(self) -> float:
        return math.inf if self.allowed is None else max(self.allowed - self.seconds, 0.0)

    def pause(self) -> None:
        self._used, self._is_paused = self.seconds, True

    def go_on(self) -> None:
        if self._is_paused:
            self._since, self._is_paused = time.monotonic(), False

    def charge(self, seconds: float) -> None:
        self._used += seconds

    def remaining(self, steps: int) -> float:
        """For schedules: it falls from 1 to 0."""
        if self.allowed is None and not self._stages:
            return 1 - (steps - self._first) / (self._last - self._first)
        return 1 - bisect_right(self._stages, steps) / STAGES

    def after_iteration(self, steps: int, taken: int, seconds: float, reserve: float) -> None:
        """An iteration has `taken` some steps in `seconds`. The last evaluation needs `reserve` seconds."""
        if self.allowed is None:
            return
        left = self.allowed - reserve - self.seconds
        progress = max(1 - left / max(self.allowed - reserve, 1e-9), (steps - self._first) / (self._last - self._first))
        self._stages += [steps] * (min(int(STAGES * progress), STAGES - 1) - len(self._stages))
        iterations = round(left / max(seconds, 1e-6))
        self.steps = min(self._last, steps + max(iterations, 0) * max(taken, 1))

    def as_plain_settings(self, steps: int) -> dict[str, Any]:
        """For a run of `minutes` that has ended: what repeats it, with no clock."""
        return {"minutes": None, "steps": steps, "schedule_stages": (*self._stages, steps)[:STAGES]}

    def state(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "stages": self._stages, "steps": self.steps, "allowed": self.allowed}

    def restore(self, state: dict[str, Any] | None, steps: int) -> None:
        """The run has taken `steps`. If its time has been changed, its schedules take up their place in the new one."""
        self._used = seconds_used(state)
        if state and self.allowed is not None and state["allowed"] == self.allowed:
            self._stages, self.steps = list(state["stages"]), state["steps"]
        elif self.allowed is not None:
            passed = min(int(STAGES * self._used / self.allowed), STAGES - 1)
            self._stages = [self._first + (steps - self._first) * (k + 1) // passed for k in range(passed)]


def seconds_used(state: dict[str, Any] | None) -> float:
    """By a saved horizon. A checkpoint of format 1 or 2 has none."""
    return state["seconds"] if state else 0.0
