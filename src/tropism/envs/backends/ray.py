"""The `ray` backend: each actor steps a share of the slots. A lost share is rebuilt by replaying its episodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tropism.envs.backends.process import deal, describe_share, shares
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.batch import Step, Watch
from tropism.envs.journal import Journal
from tropism.envs.recipe import Recipe
from tropism.errors import RunError
from tropism.spaces import Obs
from tropism.workers.cluster import ATTEMPTS, RayWorker, WorkerLostError, cluster_cores


def open_ray(recipe: Recipe, size: int, watch: Watch) -> Journal:
    """The journal stays in this process, where it serves both for checkpoints and for lost actors."""
    return _Shares(recipe, size, watch).journal


def _replay(batch: SyncBatch, record: dict[str, Any]) -> bool:
    return Journal(batch).restore(record)


def _join(parts: list[Obs]) -> Obs:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


class _Shares:
    independent = True

    def __init__(self, recipe: Recipe, size: int, watch: Watch) -> None:
        settings = recipe.settings
        total, free = cluster_cores(settings.ray_address)
        self.size, self._runs = size, shares(size, settings.workers or total)
        self.actors = [
            RayWorker(
                partial(SyncBatch, recipe, len(run), recipe.name, run.start),
                describe_share(number, run),
                settings.worker_timeout,
                reserve=number < free,
            )
            for number, run in enumerate(self._runs)
        ]
        self.journal = Journal(self)
        self._before_step = watch(lambda: self._ask(SyncBatch.outside_state, {len(self._runs) - 1: ()})[0])

    def reset(self, slots: np.ndarray, seeds: np.ndarray) -> Obs:
        calls = {i: (slots[rows] - self._runs[i].start, seeds[rows]) for i, rows in deal(slots, self._runs)}
        return _join(self._ask(SyncBatch.reset, calls))

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Step:
        self._before_step()
        slots = np.arange(self.size) if slots is None else slots
        parts = list(deal(slots, self._runs))
        steps = self._ask(SyncBatch.step, {i: (actions[rows], slots[rows] - self._runs[i].start) for i, rows in parts})
        reward, terminated, truncated = (np.concatenate([step[field] for step in steps]) for field in (1, 2, 3))
        metrics = {rows.start + row: m for (_, rows), step in zip(parts, steps) for row, m in step.metrics.items()}
        return Step(_join([step.obs for step in steps]), reward, terminated, truncated, metrics)

    def close(self) -> None:
        while self.actors:
            self.actors.pop().close()

    def _ask(self, method: Callable[..., Any], calls: dict[int, tuple]) -> list[Any]:
        try:
            pending = {number: self.actors[number].submit(method, *args) for number, args in calls.items()}
            return [self._result(number, pending[number], method, args) for number, args in calls.items()]
        except BaseException:
            self.close()
            raise

    def _result(self, number: int, reference: Any, method: Callable[..., Any], args: tuple) -> Any:
        actor = self.actors[number]
        for attempt in range(ATTEMPTS):
            try:
                if attempt:
                    self._rebuild(actor, self._runs[number])
                    reference = actor.submit(method, *args)
                return actor.result(reference)
            except WorkerLostError as error:
                loss = error
        raise RunError(f"The same step has ended {ATTEMPTS} workers. {loss}")

    def _rebuild(self, actor: RayWorker, run: range) -> None:
        """Bring a new actor to where the old one was. The journal has not yet recorded the call in progress."""
        actor.replace()
        if not actor.result(actor.submit(_replay, self.journal.state(np.array(run)))):
            raise RunError(
                f"{actor.name} was lost, and its episodes did not repeat from their seeds and actions. "
                "Resume the run to go on from fresh episodes; `tropism check` shows whether the seeding repeats."
            )
