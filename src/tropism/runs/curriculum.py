"""What `run.set_env` has set, for training and for evaluation, and how a checkpoint keeps it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tropism.envs.changes import Values, storable
from tropism.envs.stale import own_changes
from tropism.envs.task import Task


class Curriculum:
    def __init__(self, training: Task, evaluation: Task | None) -> None:
        self._tasks = [training] if evaluation is None or evaluation is training else [training, evaluation]
        self._waiting: dict[str, Any] = {}  # set after the last step, and so of use only if the run is extended

    def set(self, given: Values, later: bool = False) -> None:
        """Everything is checked before anything is changed."""
        values = {name: storable(name, value) for name, value in given.items()}
        with own_changes():
            for task in self._tasks:
                task.check_changes(values)
            if later:
                self._waiting |= values
                return self.close()
            for task in self._tasks:
                task.changes.add(values)
        return None

    def state(self) -> dict[str, Any]:
        return {"values": self._tasks[0].changes.values, "waiting": self._waiting}

    @contextmanager
    def restoring(self, state: dict[str, Any] | None) -> Iterator[None]:
        """Surrounds the restoring of the learner, whose environments repeat each change at the step that it came."""
        for task in self._tasks if state else ():
            task.changes.values = dict(state["values"])  # type: ignore[index]
        yield
        if state and state["waiting"]:
            self.set(state["waiting"])

    def close(self) -> None:
        for task in self._tasks:
            task.close()
