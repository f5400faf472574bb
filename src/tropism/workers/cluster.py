"""Ray: starting or joining it, and a pool of actors that redoes a lost worker's share."""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from tropism.errors import RunError, UsageError, require
from tropism.threads import cores
from tropism.workers.failures import Failure
from tropism.workers.process import ONE_THREAD, START_SECONDS, pack

ATTEMPTS = 3
"""How many workers one piece of work may lose before it counts as the cause."""

_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, this keeps any platform on 127.0.0.1
_STORE_BYTES = 512 << 20  # Ray's default is 30% of the machine's memory
_started_here: set[str] = set()  # the addresses of local instances


def connect(address: str | None = None) -> Any:
    """Join the cluster at `address`, or start a local instance, and return the `ray` module.

    A process keeps its first connection, or one that the user has made, until it ends.
    """
    ray = require("ray", "ray")
    if ray.is_initialized():
        if address and ray.get_runtime_context().gcs_address in _started_here - {address}:
            raise UsageError(f"To join {address}, call ray.shutdown() first: this process has a local Ray instance.")
        return ray
    options = {"address": address or "local", "logging_level": logging.ERROR}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        stack.enter_context(_keeping_sigterm())
        if address is None:
            stack.enter_context(_on_loopback())
            options |= {"num_cpus": cores(), "include_dashboard": False, "object_store_memory": _STORE_BYTES}
        try:
            if address is not None:
                _knock(address)
            ray.init(**options)
        except (OSError, OverflowError, ValueError) as error:
            if address is None:
                raise RunError(f"Could not start a local Ray instance: {error}") from error
            raise UsageError(
                f"Could not join a Ray cluster at ray_address={address!r}: {error}. Give the host:port that "
                "`ray start --head` printed, or leave it out to start a local instance."
            ) from error
    if address is None:
        _started_here.add(ray.get_runtime_context().gcs_address)
    return ray


def _knock(address: str) -> None:
    """Fail at once if nothing listens at host:port, where Ray would keep trying."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if host and port.isdecimal():
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep a local instance on loopback and away from cloud metadata. In Ray 2.61, no setting is enough for either.

    Ray finds its address by aiming a socket at a public DNS server, and then listens there; given 127.0.0.1 as the
    node's address, it does the same. The variable in `_LOOPBACK` stops that in the processes that Ray starts. But it
    is read once, on import, which a user's program may have done already, so here the constant is set too.

    With the dashboard and usage statistics both off, Ray still starts the dashboard's process for its usage module,
    which asks three clouds' metadata services where it is before it looks at whether it is enabled.
    """
    with (
        patch.dict(os.environ, _LOOPBACK | ONE_THREAD),
        patch.object(import_module("ray._private.ray_constants"), "ENABLE_RAY_CLUSTER", False),
        patch.object(import_module("ray._private.node").Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray installs a handler that exits at once, in place of the one that saves the run."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class _Host:
    """The actor. It builds its object on the first call, so that a failure to build is reported like any other."""

    def __init__(self, packed: bytes, path: list[str]) -> None:
        sys.path += [folder for folder in path if folder not in sys.path]
        self._packed, self._held = packed, None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            if self._packed:
                self._held, self._packed = pickle.loads(self._packed)(), b""
            return function(self._held, *args)
        except Exception as error:
            return Failure.of(error)


class WorkerLostError(RunError):
    """An actor's process or machine has gone."""


class RayWorker:
    """A Ray worker that holds what `setup()` returns. `connect` first."""

    def __init__(self, setup: Callable[[], Any], name: str, timeout: float | None, reserve: bool) -> None:
        """`reserve` takes a core from the cluster's account. Without it, the actor is placed even on a full one."""
        self.name, self._ray, self._packed, self._timeout = name, import_module("ray"), pack(setup), timeout
        self._start(reserve)

    def submit(self, function: Callable[..., Any], *args: Any, grace: float = 0.0) -> Any:
        """Start `function(held, *args)`, and return its Ray reference. It has `grace` seconds beyond the time-out."""
        self._since, self._grace = time.monotonic(), grace
        return self._handle.call.remote(function, *args)

    def result(self, reference: Any) -> Any:
        try:
            reply = self._ray.get(reference, timeout=self.patience())
        except self._ray.exceptions.GetTimeoutError:
            raise RunError(
                f"{self.name} has hung: it was silent for {time.monotonic() - self._since:.0f} s. "
                "If it is only slow, raise worker_timeout."
            ) from None
        except self._ray.exceptions.RayTaskError as error:
            raise Failure.of(error.cause).error(self.name) from None
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(f"{self.name} was lost. {error}") from None
        self._answered = True
        if isinstance(reply, Failure):
            raise reply.error(self.name)
        return reply

    def patience(self) -> float | None:
        """Seconds until the call in progress counts as hung."""
        if self._timeout is None:
            return None
        allowed = self._timeout + self._grace + (0 if self._answered else START_SECONDS)
        return max(self._since + allowed - time.monotonic(), 0.01)

    def replace(self) -> None:
        """Carry on with a new worker, wherever there is one to be had: the old one's machine may have gone."""
        self.close()
        self._start(reserve=False)

    def close(self) -> None:
        if self._ray.is_initialized():
            self._ray.kill(self._handle)

    def _start(self, reserve: bool) -> None:
        remote = self._ray.remote(num_cpus=int(reserve), scheduling_strategy="SPREAD")(_Host)
        self._handle, self._answered = remote.remote(self._packed, sys.path), False


def cluster_cores(address: str | None) -> tuple[int, int]:
    """Connect, and count the cluster's cores: all of them, and those that are free."""
    ray = connect(address)
    return max(int(ray.cluster_resources().get("CPU", 0)), 1), int(ray.available_resources().get("CPU", 0))


class Pool:
    """Actors that each hold what `setup()` returns, and share out work whose result does not depend on who does it."""

    def __init__(
        self,
        workers: int | None = None,
        address: str | None = None,
        setup: Callable[[], Any] = lambda: None,
        timeout: float | None = None,
    ) -> None:
        """By default there is a worker for each of the cluster's cores, and an item may take any time."""
        total, free = cluster_cores(address)
        self.size = workers or total
        self.actors = [RayWorker(setup, f"Worker {i}", timeout, reserve=i < free) for i in range(self.size)]

    def map(self, function: Callable[..., Any], items: Iterable[Any], *shared: Any) -> list[Any]:
        """`function(held, item, *shared)` for each item, in order. `shared` crosses the network once per machine."""
        results = dict(self.as_completed(function, items, *shared))
        return [results[index] for index in range(len(results))]

    def as_completed(
        self, function: Callable[..., Any], items: Iterable[Any], *shared: Any, keep_going: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """As `map`, but yields (index, result) as each arrives. With `keep_going`, a failed item's is its error."""
        ray = import_module("ray")
        references = [ray.put(value) for value in shared]
        fresh, again, idle = enumerate(items), deque[tuple[int, Any]](), deque(self.actors)
        running: dict[Any, tuple[RayWorker, int, Any]] = {}
        ready: list[Any] = []
        losses: Counter[int] = Counter()
        while True:  # an item is drawn only when a worker is free, so it may depend on the results so far
            while idle and (work := again.pop() if again else next(fresh, None)):
                actor, (index, item) = idle.popleft(), work
                running[actor.submit(function, item, *references)] = actor, index, item
            if not running:
                return
            oldest = next(iter(running))
            # Each wait looks at every worker, so one takes all the results that have arrived.
            ready = ready or ray.wait(list(running), num_returns=len(running), timeout=0)[0]
            ready = ready or ray.wait(list(running), timeout=running[oldest][0].patience())[0]
            silent, reference = not ready, ready.pop() if ready else oldest
            actor, index, item = running.pop(reference)
            idle.append(actor)
            try:
                result = actor.result(reference)
            except (RunError, UsageError) as error:
                lost = isinstance(error, WorkerLostError)
                if lost or silent:
                    actor.replace()
                losses[index] += 1
                if lost and losses[index] < ATTEMPTS:
                    again.append((index, item))
                    continue
                result = RunError(f"The same work has ended {ATTEMPTS} workers. {error}") if lost else error
                if not keep_going:
                    raise result from None
            yield index, result

    def close(self) -> None:
        while self.actors:
            self.actors.pop().close()
