"""The `ray` backend: each actor steps a share of the environments. A lost share is rebuilt by replaying it."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tropism.envs.backends.share import (
    STRETCH,
    Outcome,
    RolloutRequest,
    RolloutWorkers,
    Share,
    describe_share,
    first_row,
)
from tropism.envs.batch import Step, Watch
from tropism.envs.journal import Journal
from tropism.envs.recipe import Recipe
from tropism.errors import RunError
from tropism.rollout import Rollout
from tropism.spaces import Obs
from tropism.workers.cluster import ATTEMPTS, RayWorker, WorkerLostError, cluster_cores
from tropism.workers.process import START_SECONDS


def _join(parts: list[Obs]) -> Obs:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


class _Remote(Share):
    """A share that keeps its own rollout, and sends it back with the outcome."""

    def start(self, request: RolloutRequest, first: Rollout) -> tuple[Outcome, Rollout] | None:
        self._rollout = Rollout.blank(first.inputs.select(0), first.states[0], len(request.noise))
        return self._with_rollout(self.begin(request, self._rollout))

    def resume(self) -> tuple[Outcome, Rollout] | None:
        return self._with_rollout(self.go_on())

    def replay(self, record: dict[str, Any]) -> bool:
        return Journal(self).restore(record)

    def _with_rollout(self, outcome: Outcome | None) -> tuple[Outcome, Rollout] | None:
        return None if outcome is None else (outcome, self._rollout)


class RayBatch(RolloutWorkers):
    """Use it through its `journal`, which stays in this process and serves both for checkpoints and for lost actors."""

    def __init__(self, recipe: Recipe, size: int, watch: Watch) -> None:
        settings = recipe.settings
        total, free = cluster_cores(settings.ray_address)
        super().__init__(size, settings.workers or total, watch)
        self.actors = [
            RayWorker(partial(_Remote, recipe, run, size), describe_share(i, run), settings.worker_timeout, i < free)
            for i, run in enumerate(self.runs)
        ]
        self.journal = Journal(self)
        self._stretch = STRETCH * settings.worker_timeout
        self._policies: dict[int, bytes] = {}  # what each actor has prepared for

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        return _join(self._ask("reset", {i: (own, seeds[rows]) for i, rows, own in self._deal(env_indices)}))

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        self._before_step()
        parts = self._deal(env_indices)
        steps = self._ask("step", {i: (actions[rows], own) for i, rows, own in parts})
        reward, terminated, truncated = (np.concatenate([step[field] for step in steps]) for field in (1, 2, 3))
        metrics = {rows.start + row: m for (_, rows, _), step in zip(parts, steps) for row, m in step.metrics.items()}
        return Step(_join([step.obs for step in steps]), reward, terminated, truncated, metrics)

    def _roll_out(self, policy: bytes, request: RolloutRequest, rollout: Rollout) -> list[Outcome]:
        """Rounds of calls, usually one. A lost actor's successor begins the rollout again."""
        parts = [rollout.columns(slice(run.start, run.stop)) for run in self.runs]
        outcomes: dict[int, Outcome] = {}
        begun, losses = set[int](), Counter[int]()

        def call(number: int) -> Any:
            actor = self.actors[number]
            if number in begun:
                return actor.submit(_Remote.resume, grace=self._stretch)
            start = request.part(self.runs[number]), first_row(rollout, self.runs[number])
            if self._policies.get(number) != policy:
                return actor.submit(_Remote.prepare, policy, *start, grace=START_SECONDS)
            begun.add(number)
            return actor.submit(_Remote.start, *start, grace=self._stretch)

        while pending := {number: call(number) for number in range(len(parts)) if number not in outcomes}:
            for number, reference in pending.items():
                try:
                    reply = self.actors[number].result(reference)
                except WorkerLostError as error:
                    self._recover(number, error, losses)
                    begun.discard(number)
                    continue
                self._policies[number] = policy
                if reply is not None:
                    outcomes[number], filled = reply
                    parts[number].copy_from(filled)
        return [outcomes[number] for number in range(len(parts))]

    def close(self) -> None:
        while self.actors:
            self.actors.pop().close()

    def _ask(self, method: str, calls: dict[int, tuple]) -> list[Any]:
        function = getattr(_Remote, method)
        try:
            pending = {number: self.actors[number].submit(function, *args) for number, args in calls.items()}
            return [self._result(number, pending[number], function, args) for number, args in calls.items()]
        except BaseException:
            self.close()
            raise

    def _result(self, number: int, reference: Any, function: Callable[..., Any], args: tuple) -> Any:
        actor, losses = self.actors[number], Counter[int]()
        while True:
            try:
                return actor.result(reference)
            except WorkerLostError as error:
                self._recover(number, error, losses)
                reference = actor.submit(function, *args)

    def _recover(self, number: int, loss: WorkerLostError, losses: Counter[int]) -> None:
        """Rebuild a share, unless the work in hand has cost it too many actors, as `losses` counts."""
        self._policies.pop(number, None)
        while losses[number] + 1 < ATTEMPTS:
            losses[number] += 1
            try:
                return self._rebuild(self.actors[number], self.runs[number])
            except WorkerLostError as error:
                loss = error
        raise RunError(f"The same work has ended {ATTEMPTS} workers. {loss}") from None

    def _rebuild(self, actor: RayWorker, run: range) -> None:
        """Bring a new actor to where the old one was. The journal has not yet recorded the call in progress."""
        actor.replace()
        if not actor.result(actor.submit(_Remote.replay, self.journal.state(np.array(run)))):
            raise RunError(
                f"{actor.name} was lost, and its episodes did not repeat from their seeds and actions. "
                "Resume the run to go on from fresh episodes; `tropism check` shows whether the seeding repeats."
            )
