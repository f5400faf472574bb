"""The `process` backend: each worker steps a share of the environments, and arrays pass through shared memory."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from tropism.actions import Actions
from tropism.envs.backends.share import (
    STRETCH,
    Outcome,
    RolloutRequest,
    RolloutWorkers,
    Share,
    describe_share,
    first_row,
)
from tropism.envs.backends.sync import blank_obs
from tropism.envs.batch import Step, Watch
from tropism.envs.recipe import Recipe
from tropism.rollout import Rollout
from tropism.spaces import Obs, Observations
from tropism.threads import cores
from tropism.workers.process import START_SECONDS, Worker

_RESULTS = ("reward", "terminated", "truncated")
_CACHE_LINE = 64


class _Place(NamedTuple):
    """Where an array lies in a shared file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # in bytes

    def view(self, memory: mmap.mmap) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset)


class _Layout:
    """Finds room for one array after another."""

    def __init__(self) -> None:
        self.length = 0

    def place(self, like: np.ndarray) -> _Place:
        start, self.length = self.length, self.length + like.nbytes + -like.nbytes % _CACHE_LINE
        return _Place(like.shape, like.dtype, start)


def _map(descriptor: int, places: dict[str, _Place]) -> dict[str, np.ndarray]:
    memory = mmap.mmap(descriptor, 0)
    return {name: place.view(memory) for name, place in places.items()}


def _map_rollout(descriptor: int, places: Rollout) -> Rollout:
    memory = mmap.mmap(descriptor, 0)
    return places.map(lambda place: place.view(memory))


def _nameless_file() -> Any:
    """Memory that has no name in any folder, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("tropism"), "rb+")
    return tempfile.TemporaryFile()


class _Mapped(Share):
    """A share whose arrays lie in two shared files: one for a single step, and one for a rollout."""

    def __init__(self, recipe: Recipe, run: range, size: int, files: list[int], places: dict[str, _Place]) -> None:
        super().__init__(recipe, run, size)
        self._columns = slice(run.start, run.stop)
        step_file, self._rollout_file = files
        self._shared = {name: array[self._columns] for name, array in _map(step_file, places).items()}

    def map_rollout(self, places: Rollout) -> None:
        self._rollout = _map_rollout(self._rollout_file, places).columns(self._columns)

    def begin_shared(self, request: RolloutRequest) -> Outcome | None:
        return self.begin(request, self._rollout)

    def reset_shared(self, env_indices: list[int], seeds: list[int]) -> None:
        for name, value in self.reset(np.array(env_indices), np.array(seeds)).items():
            self._shared[name][env_indices] = value

    def step_shared(self, env_indices: list[int] | None = None) -> dict[int, dict[str, float]]:
        shared, rows = self._shared, slice(None) if env_indices is None else env_indices
        step = self.step(shared["actions"][rows], None if env_indices is None else np.array(env_indices))
        for name, value in step.obs.items():
            shared[name][rows] = value
        shared["reward"][rows], shared["terminated"][rows], shared["truncated"][rows] = step[1:4]
        return step.metrics


class ProcessBatch(RolloutWorkers):
    """The parent steps no share itself: only another process can be timed out, or crash without ending the run."""

    def __init__(self, recipe: Recipe, size: int, observation_space: Space, action_space: Any, watch: Watch) -> None:
        super().__init__(size, recipe.settings.workers or cores(), watch)
        self._everyone, self.side_by_side = self._deal(None), len(self.runs)
        space = Actions(action_space)
        obs = blank_obs(Observations(observation_space, recipe.max_items), space, size)
        self._keys = list(obs)
        actions, flags = np.empty((size, *space.shape), space.dtype), np.empty(size, bool)
        arrays, layout = obs | {"actions": actions} | dict(zip(_RESULTS, (np.empty(size), flags, flags))), _Layout()
        places = {name: layout.place(array) for name, array in arrays.items()}
        self.workers: list[Worker] = []
        self._timeout = recipe.settings.worker_timeout
        self._rollout_file, self._policy = _nameless_file(), b""
        self._close_rollout_file = weakref.finalize(self, self._rollout_file.close)
        self._rollout: Rollout | None = None
        try:
            with _nameless_file() as file:
                file.truncate(layout.length)
                self._shared, files = _map(file.fileno(), places), [file.fileno(), self._rollout_file.fileno()]
                for number, run in enumerate(self.runs):
                    build = partial(_Mapped, recipe, run, size, files, places)
                    self.workers.append(Worker(build, describe_share(number, run), self._timeout, files))
            for worker in self.workers:
                worker.started()
        except BaseException:
            self.close()
            raise

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        self._ask("reset_shared", {i: (own.tolist(), seeds[rows].tolist()) for i, rows, own in self._deal(env_indices)})
        return {key: self._shared[key][env_indices] for key in self._keys}

    def step(
        self, actions: np.ndarray, env_indices: np.ndarray | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Step:
        self._before_step()
        shared = self._shared
        if env_indices is None:
            shared["actions"][:], parts = actions, self._everyone
            replies = self._ask("step_shared", {i: () for i, _, _ in parts}, meanwhile=meanwhile)
            arrays = [shared[name].copy() for name in (*_RESULTS, *self._keys)]
        else:
            shared["actions"][env_indices], parts = actions, self._deal(env_indices)
            replies = self._ask("step_shared", {i: (own.tolist(),) for i, _, own in parts}, meanwhile=meanwhile)
            arrays = [shared[name][env_indices] for name in (*_RESULTS, *self._keys)]
        metrics = {rows.start + row: m for (_, rows, _), reply in zip(parts, replies) for row, m in reply.items()}
        return Step(dict(zip(self._keys, arrays[3:])), arrays[0], arrays[1], arrays[2], metrics)

    def _roll_out(self, policy: bytes, request: RolloutRequest, rollout: Rollout) -> list[Outcome]:
        shared = self._shared_like(rollout)
        shared.copy_from(rollout, slice(1))
        if policy != self._policy:
            calls = {i: (policy, request.part(run), first_row(rollout, run)) for i, run in enumerate(self.runs)}
            self._ask("prepare", calls, max(self._timeout, START_SECONDS))
            self._policy = policy
        patience = self._timeout * (1 + STRETCH)
        outcomes = self._ask("begin_shared", {i: (request.part(run),) for i, run in enumerate(self.runs)}, patience)
        while unfinished := [number for number, outcome in enumerate(outcomes) if outcome is None]:
            for number, outcome in zip(unfinished, self._ask("go_on", dict.fromkeys(unfinished, ()), patience)):
                outcomes[number] = outcome
        rollout.copy_from(shared)
        return outcomes

    def _shared_like(self, rollout: Rollout) -> Rollout:
        if self._rollout is None or len(self._rollout.live) != len(rollout.live):
            layout = _Layout()
            places = rollout.map(layout.place)
            self._rollout_file.truncate(layout.length)
            self._rollout = _map_rollout(self._rollout_file.fileno(), places)
            self._ask("map_rollout", dict.fromkeys(range(len(self.runs)), (places,)))
        return self._rollout

    def close(self) -> None:
        self._close_rollout_file()
        for worker in self.workers:
            worker.dismiss()
        for worker in self.workers:
            worker.close()

    def _ask(
        self,
        method: str,
        calls: dict[int, tuple],
        patience: float | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Any]:
        """`patience` is the time-out of work that is longer than a step."""
        try:
            asked = [self.workers[number] for number in calls]
            for worker, args in zip(asked, calls.values()):
                worker.send(method, *args)
            if meanwhile:
                meanwhile()
            return [worker.receive() if patience is None else worker.wait(patience) for worker in asked]
        except BaseException:
            self.close()
            raise
