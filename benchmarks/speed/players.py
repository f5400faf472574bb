"""Who takes part, and the processes that they run in."""

import json
import math
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from benchmarks.speed import environments

_GRADIENT = ("wide", "narrow", "sac")
_SMALL = ("small-ppo", "small-sac")


@dataclass(frozen=True)
class Entrant:
    title: str
    script: str  # in libraries/
    workloads: tuple[str, ...]
    environment: str | None = None  # None: Tropism's own
    options: dict[str, Any] = field(default_factory=dict)  # keywords for the script
    threads: int | None = None  # None: Tropism chooses, and a peer tries each count
    tree: Path = environments.ROOT  # whose src/ holds Tropism

    @property
    def ours(self) -> bool:
        return self.script == "tropism"


ENTRANTS = {
    "tropism": Entrant("Tropism", "tropism", (*_GRADIENT, "es", *_SMALL, "quadrotor")),
    "tropism-one": Entrant("Tropism, one thread", "tropism", _SMALL, options={"threads": 1}, threads=1),
    "tropism-compiled": Entrant(
        "Tropism, a user's compiled task", "tropism", ("wide", "es"), options={"own_env": True}
    ),
    "tropism-python": Entrant("Tropism, Python environments", "tropism", ("wide",), options={"backend": "sync"}),
    "tropism-module": Entrant("Tropism, a user's modules", "tropism", ("wide",), options={"own_modules": True}),
    "rltools": Entrant("RLtools", "rltools", _SMALL, "rltools", threads=1),  # it warns that more threads slow it
    "rejax": Entrant("Rejax", "rejax", _GRADIENT, "jax"),
    "sb3": Entrant("Stable-Baselines3", "sb3", (*_GRADIENT, "quadrotor"), "sb3"),
    "tianshou": Entrant("Tianshou", "tianshou", _GRADIENT, "tianshou"),
    "jax": Entrant("JAX, vmap", "jax", ("es",), "jax"),
    "jax-chunks": Entrant("JAX, vmap 8 members at a time", "jax", ("es",), "jax", {"chunk": 8}),
    "evotorch": Entrant("EvoTorch", "evotorch", ("es",), "evotorch"),
    "loop": Entrant("a loop over members", "loop", ("es",)),
}


class Failed(Exception):
    """A timed process ended in an error, which it has printed."""


class Player:
    """An entrant's process, which sleeps between calls so that others can take their turns.

    With `pin` it sees only `threads` cores, which is the one way to limit JAX.
    """

    def __init__(self, entrant: Entrant, threads: int | None = None, pin: bool = False) -> None:
        self.entrant, self.threads = entrant, threads
        self._process = subprocess.Popen(
            [environments.python(entrant.environment), "-m", "benchmarks.speed.session", entrant.script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=environments.ROOT,
            env=environments.variables(threads, entrant.tree),
            preexec_fn=partial(os.sched_setaffinity, 0, environments.cores()[:threads]) if pin else None,
        )

    def begin(self, workload: str, **changes: Any) -> None:
        self._call("begin", workload, changes, self.entrant.options)

    def advance(self, seconds: float = 0.0, iterations: int = 1) -> dict[str, float]:
        return self._call("advance", seconds, iterations)

    def race(self, name: str, seed: int, limit: float = math.inf) -> dict[str, Any]:
        return self._call("race", name, seed, limit)

    def close(self) -> None:
        """It ends by itself once its input does, unless it is in the middle of a call."""
        if self._process.returncode is not None:
            return
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, *message: Any) -> Any:
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        raise Failed(f"{self.entrant.title} ended with status {self._process.wait()} during {message[:2]}.")
