"""The `process` backend: each worker steps a share of the slots, and arrays pass through shared memory."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Space

from tropism.envs.backends.sync import SyncBatch, blank_obs
from tropism.envs.batch import Step, Watch
from tropism.envs.recipe import Recipe
from tropism.spaces import Actions, Obs, Observations
from tropism.threads import cores
from tropism.workers.process import Worker

_Layout = dict[str, tuple[tuple[int, ...], np.dtype, int]]  # name: (shape, dtype, offset in bytes)
_RESULTS = ("reward", "terminated", "truncated")
_CACHE_LINE = 64


def shares(size: int, workers: int) -> list[range]:
    """Slots dealt out as evenly as they go, in runs, to at most `workers` workers."""
    workers = min(workers, size)
    return [range(*ends) for ends in pairwise(size * i // workers for i in range(workers + 1))]


def deal(slots: np.ndarray, runs: list[range]) -> Iterator[tuple[int, slice]]:
    """For each share that has any of the ascending `slots`, its number and where they lie in `slots`."""
    edges = np.searchsorted(slots, [0, *(run.stop for run in runs)]).tolist()
    return ((number, slice(*ends)) for number, ends in enumerate(pairwise(edges)) if ends[0] < ends[1])


def describe_share(number: int, run: range) -> str:
    held = f"environment {run.start}" if len(run) == 1 else f"environments {run.start} to {run[-1]}"
    return f"Worker {number} ({held})"


def _lay_out(arrays: dict[str, np.ndarray]) -> tuple[_Layout, int]:
    layout, end = {}, 0
    for name, array in arrays.items():
        layout[name] = (array.shape, array.dtype, end)
        end += array.nbytes + -array.nbytes % _CACHE_LINE
    return layout, end


def _map(descriptor: int, layout: _Layout) -> dict[str, np.ndarray]:
    memory = mmap.mmap(descriptor, 0)
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in layout.items()}


def _nameless_file() -> Any:
    """Memory that has no name in any folder, so that nothing is left behind however the run ends."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("tropism"), "rb+")
    return tempfile.TemporaryFile()


class _Share:
    """What a worker holds. Its slots count from 0."""

    def __init__(self, recipe: Recipe, run: range, descriptor: int, layout: _Layout) -> None:
        self._batch = SyncBatch(recipe, len(run), recipe.name, run.start)
        self._shared = {name: array[run.start : run.stop] for name, array in _map(descriptor, layout).items()}

    def reset(self, slots: list[int], seeds: list[int]) -> None:
        for name, value in self._batch.reset(np.array(slots), np.array(seeds)).items():
            self._shared[name][slots] = value

    def step(self, slots: list[int] | None = None) -> dict[int, dict[str, float]]:
        shared, rows = self._shared, slice(None) if slots is None else slots
        step = self._batch.step(shared["actions"][rows], None if slots is None else np.array(slots))
        for name, value in step.obs.items():
            shared[name][rows] = value
        shared["reward"][rows], shared["terminated"][rows], shared["truncated"][rows] = step[1:4]
        return step.metrics

    def outside_state(self) -> dict[str, str]:
        return self._batch.outside_state()

    def close(self) -> None:
        self._batch.close()


class ProcessBatch:
    """The parent steps no share itself: only another process can be timed out, or crash without ending the run."""

    independent = True

    def __init__(self, recipe: Recipe, size: int, observation_space: Space, action_space: Any, watch: Watch) -> None:
        self.size, self._runs = size, shares(size, recipe.settings.workers or cores())
        self._everyone = [(number, slice(run.start, run.stop)) for number, run in enumerate(self._runs)]
        obs = blank_obs(Observations(observation_space), Actions(action_space), size)
        self._keys = list(obs)
        actions, flags = np.empty((size, *action_space.shape), action_space.dtype), np.empty(size, bool)
        layout, length = _lay_out(obs | {"actions": actions} | dict(zip(_RESULTS, (np.empty(size), flags, flags))))
        self.workers: list[Worker] = []
        self._before_step = watch(lambda: self._ask("outside_state", [(len(self._runs) - 1,)])[0])  # the largest share
        try:
            with _nameless_file() as file:
                file.truncate(length)
                self._shared = _map(file.fileno(), layout)
                for number, run in enumerate(self._runs):
                    build = partial(_Share, recipe, run, file.fileno(), layout)
                    name = describe_share(number, run)
                    self.workers.append(Worker(build, name, recipe.settings.worker_timeout, [file.fileno()]))
            for worker in self.workers:
                worker.started()
        except BaseException:
            self.close()
            raise

    def reset(self, slots: np.ndarray, seeds: np.ndarray) -> Obs:
        parts = list(deal(slots, self._runs))
        self._ask("reset", [(i, self._own(i, slots[rows]), seeds[rows].tolist()) for i, rows in parts])
        return {key: self._shared[key][slots] for key in self._keys}

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Step:
        self._before_step()
        shared = self._shared
        if slots is None:
            shared["actions"][:], parts = actions, self._everyone
            replies = self._ask("step", [(i,) for i, _ in parts])
            arrays = [shared[name].copy() for name in (*_RESULTS, *self._keys)]
        else:
            shared["actions"][slots], parts = actions, list(deal(slots, self._runs))
            replies = self._ask("step", [(i, self._own(i, slots[rows])) for i, rows in parts])
            arrays = [shared[name][slots] for name in (*_RESULTS, *self._keys)]
        metrics = {rows.start + row: found for (_, rows), reply in zip(parts, replies) for row, found in reply.items()}
        return Step(dict(zip(self._keys, arrays[3:])), arrays[0], arrays[1], arrays[2], metrics)

    def close(self) -> None:
        for worker in self.workers:
            worker.dismiss()
        for worker in self.workers:
            worker.close()

    def _own(self, number: int, slots: np.ndarray) -> list[int]:
        return (slots - self._runs[number].start).tolist()

    def _ask(self, method: str, requests: list[Any]) -> list[Any]:
        """Each request is a worker's number and its arguments. After any failure no worker is left."""
        try:
            for number, *args in requests:
                self.workers[number].send(method, *args)
            return [self.workers[request[0]].receive() for request in requests]
        except BaseException:
            self.close()
            raise
