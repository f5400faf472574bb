"""One of the runs among which `auto` chooses."""

import time
from pathlib import Path
from typing import Any

from tropism.runs.folder import Folder
from tropism.runs.judging import Record
from tropism.runs.layout import CONFIG
from tropism.runs.loop import Loop
from tropism.runs.plan import plan_new
from tropism.runs.request import Request


class Trial(Loop):
    """It begins in `place`, or goes on from what is there. If it wins, it ends up in `home`."""

    def __init__(
        self, request: Request, algo: str, settings: dict[str, Any], place: Path | None, home: Folder | None
    ) -> None:
        env, objects, shown, began = request.env, request.objects, (request.display, request.progress), time.monotonic()
        if place and (place / CONFIG).is_file():
            self._go_on(Folder(place), None, env, None, request.unsaved(), objects, *shown)
        else:
            plan = plan_new(algo, env, settings, None, objects, by_name=False)
            self._begin(plan, env, Folder(place) if place else None, False, *shown, began, home)

    def try_out(self, share: float) -> Record:
        """Train to a share of the horizon, and pause. Only `stop_at` or the horizon brings an evaluation."""
        reached = [self.settings.spent_steps, *(row["steps"] for row in self.history)][-2:]
        self._is_on_trial, last = True, reached[-1] - reached[0]  # the steps of an iteration, even after a resume
        with self._interrupts:
            while not self.finished and 1 - self._horizon.remaining(self.steps + last) < share:
                if self._horizon.steps - self.steps <= 2 * last:
                    break
                before = self.steps
                last = self._next(after_users_code=False).steps - before
            self._pause()
        self._is_on_trial = False
        return self._record()

    def skip(self, steps: int, seconds: float) -> None:
        """Other learners have had this much of the budget during the pause."""
        self._settle(skipped_steps=(self.steps, self.steps + steps))
        self._horizon.charge(seconds)
