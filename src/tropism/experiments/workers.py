"""Where an experiment's runs happen: in processes that each import PyTorch once and do many, or on Ray.

On Windows, which has no such processes, they happen one at a time in this one.
"""

import operator
import select
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from types import SimpleNamespace
from typing import Any, TypeVar

from tropism.errors import RunError, TropismError, UsageError, require
from tropism.runs.interrupts import Interrupts
from tropism.runs.validation import validate_common
from tropism.threads import cores
from tropism.workers import cluster
from tropism.workers.process import START_SECONDS, Worker

Item = TypeVar("Item")

_TICK_SECONDS = 0.2
_SAVE_SECONDS = 60.0  # how long interrupted runs are given to finish their iterations and save


@dataclass(frozen=True)
class Placement:
    workers: int | None  # runs at once
    threads: int  # in each
    ray: bool
    address: str | None

    @classmethod
    def split(cls, given: Mapping[str, Any]) -> tuple["Placement", dict[str, Any]]:
        """Take out the settings that spread the runs. What is left is for each run, which keeps to one core."""
        outer = validate_common(
            {n: v for n, v in given.items() if n in ("backend", "workers", "ray_address", "threads")}
        )
        ray, threads = outer.backend == "ray", outer.threads or 1
        if ray:
            require("ray", "ray")
        elif outer.ray_address:
            raise UsageError("--ray-address says where to spread the runs, so it needs --backend ray.")
        inner = {**given, "workers": 1, "threads": threads, "ray_address": None} | ({"backend": "auto"} if ray else {})
        return cls(outer.workers, threads, ray, outer.ray_address), inner

    @contextmanager
    def open(self, most: int) -> Iterator["Workers"]:
        """Workers for at most `most` runs at once. None starts before it has work, and none outlives the block."""
        if self.ray:
            with closing(_Actors(self, most)) as actors:
                yield actors
            return
        interrupts = Interrupts()
        with interrupts, closing(_Processes(self.workers or max(cores() // self.threads, 1), interrupts)) as processes:
            yield processes
        interrupts.deliver()


class _Processes:
    remote = False

    def __init__(self, size: int, interrupts: Interrupts) -> None:
        self._size, self._interrupts, self._numbers = size, interrupts, count()
        self._warned = False
        self._idle: list[Worker] = []
        self._busy: dict[Worker, Any] = {}  # each with its item
        self._starting: set[Worker] = set()  # those of the busy that have yet to be sent theirs

    def results(self, function: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its result or its `TropismError`, as it ends. An item is drawn only when a worker is free."""
        waiting = iter(items)
        while not self._interrupts.pending:
            if len(self._busy) < self._size and (item := next(waiting, None)) is not None:
                try:
                    self._assign(function, item)
                except UsageError:  # this system has no worker processes
                    yield from self._do_here(function, chain([item], waiting))
            elif self._busy:
                yield from self._collect(function)
            else:
                return
        for worker in self._starting:
            worker.process.kill()
        deadline = time.monotonic() + _SAVE_SECONDS
        while self._busy and time.monotonic() < deadline:
            for worker in self._busy:  # again and again, since a worker heeds it only while it is training
                worker.process.terminate()
            yield from (pair for pair in self._collect(function) if not isinstance(pair[1], TropismError))
        raise KeyboardInterrupt

    def _do_here(self, function: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        if self._size > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                "The runs go one at a time, since worker processes need Linux or macOS. For several at once, use WSL "
                "or --backend ray. --workers 1 silences this.",
                stacklevel=1,
            )
        for item in items:
            try:
                result = function(item)
            except TropismError as error:
                result = error
            except Exception as error:  # as in a worker, it costs only its own run
                result = RunError(f"{type(error).__name__}: {error}")
            yield item, result
            if self._interrupts.pending:
                return

    def _assign(self, function: Callable[[Item], Any], item: Item) -> None:
        while self._idle:
            worker = self._idle.pop()
            try:
                worker.send("call", function, item)
                break
            except RunError:  # it has died since its last item
                worker.close()
        else:
            name = f"Worker {next(self._numbers)}"
            worker = Worker(partial(SimpleNamespace, call=operator.call), name, START_SECONDS)
            self._starting.add(worker)
        self._busy[worker] = item

    def _collect(self, function: Callable[[Item], Any]) -> Iterator[tuple[Item, Any]]:
        ready = select.select(self._busy, [], [], _TICK_SECONDS)[0]
        for worker in [worker for worker in self._busy if worker in ready or worker.process.poll() is not None]:
            try:
                if worker in self._starting:
                    self._starting.remove(worker)
                    worker.started()
                    worker.send("call", function, self._busy[worker])
                    continue
                result = worker.receive()
            except TropismError as error:
                result = error
            if worker.process.poll() is None:
                self._idle.append(worker)
            else:
                worker.close()
            yield self._busy.pop(worker), result

    def close(self) -> None:
        with ThreadPoolExecutor(self._size) as threads:  # all at once, since PyTorch is slow to leave
            list(threads.map(Worker.close, [*self._busy, *self._idle]))


class _Actors:
    remote = True  # so they may not see this machine's files

    def __init__(self, placement: Placement, most: int) -> None:
        self._placement, self._most = placement, most
        self._pool: cluster.Pool | None = None

    def results(self, function: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
        if self._pool is None:
            wanted, address = self._placement, self._placement.address
            size = wanted.workers or max(cluster.cluster_cores(address)[0] // wanted.threads, 1)
            self._pool = cluster.Pool(min(size, self._most), address)
        running: dict[int, Item] = {}
        drawn = (running.setdefault(index, item) for index, item in enumerate(items))
        for index, result in self._pool.as_completed(lambda _, item: function(item), drawn, keep_going=True):
            yield running.pop(index), result

    def close(self) -> None:
        if self._pool:
            self._pool.close()


Workers = _Processes | _Actors
