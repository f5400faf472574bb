"""`run.get_env`: an attribute of every copy of a run's environment."""

from contextlib import closing, suppress
from typing import Any

from tropism.envs.changes import Attributes, attributes_of, same
from tropism.envs.task import Task
from tropism.errors import TropismError, UsageError


class EnvReader:
    def __init__(self, task: Task) -> None:
        """Make it before the learner opens its environments."""
        self._task, self._asked = task, set[str]()
        self._last: list[Attributes] | None = None  # as the run ended
        task.changes.forget_training()

    def __call__(self, name: str, is_open: bool, has_stepped: bool) -> list[Any]:
        task = self._task
        if task.roster:
            raise UsageError("get_env does not reach games.")
        if task.backend in ("envpool", "ale"):
            raise UsageError(f"get_env cannot reach environments that backend={task.backend!r} keeps outside Python.")
        batch = task.changes.training
        if task.backend == "native" or (batch is None and not has_stepped):
            return [self._of_a_spare(name, may_vary=task.backend != "native")] * (
                batch.size if batch else task.settings.num_envs
            )
        if is_open and batch is None:
            raise UsageError("get_env cannot reach the environments of evolution's workers on Ray.")
        self._asked.add(name)
        copies = batch.get_env([name]) if is_open else self._last
        if copies is None or not all(name in each for each in copies):
            raise _lacking(name, task, is_open)
        return [each[name] for each in copies]

    def keep_last(self) -> None:
        """Before the environments close, so that the loop's last turn can read what the others could."""
        batch = self._task.changes.training
        if self._task.backend not in ("native", "envpool", "ale") and batch is not None:
            with suppress(TropismError):
                self._last = batch.get_env(self._asked, with_plain=True)

    def _of_a_spare(self, name: str, may_vary: bool) -> Any:
        """Compiled code has no Python objects, so a copy stands in for it, in what playing does not change."""
        with closing(self._task.make()) as env:
            before = attributes_of(env, [name])
            if not may_vary:
                env.reset(seed=0)
                env.action_space.seed(0)
                env.step(env.action_space.sample())
            after = attributes_of(env, [name])
        if name not in after:
            raise _lacking(name, self._task, is_open=True)
        if not may_vary and (before.get(name) is None or not same(before[name], after[name])):
            raise UsageError(
                f"{self._task.name} runs as compiled code, which has no {name!r}. To read it, start the run with "
                "backend='sync'."
            )
        return after[name]


def _lacking(name: str, task: Task, is_open: bool) -> UsageError:
    if not is_open:
        return UsageError(f"The run's environments are closed, and {name!r} was not kept. Read it inside the loop.")
    return UsageError(f"{task.name} has no attribute {name!r} that can be copied, nor has any of its wrappers.")
