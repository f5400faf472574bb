"""What runs in a library's own process. It answers a `Player`'s calls, a line of JSON each."""

import dataclasses
import importlib
import json
import math
import os
import resource
import sys
import time
from collections.abc import Generator
from typing import Any

import psutil

from benchmarks.speed.workloads import RACES, WORKLOADS


class Session:
    def __init__(self, script: str) -> None:
        self._script = importlib.import_module(f"benchmarks.speed.libraries.{script}")
        self._iterations: Generator[int, None, None] | None = None

    def begin(self, workload: str, changes: dict[str, Any], options: dict[str, Any]) -> None:
        """Set a workload up afresh, with some fields changed, and take it through its start-up."""
        self.close()
        work = dataclasses.replace(WORKLOADS[workload], **changes)
        self._iterations = getattr(self._script, work.kind)(work, **options)
        next(self._iterations)

    def advance(self, seconds: float, iterations: int) -> dict[str, float]:
        """Time whole iterations: at least `iterations`, and for at least `seconds`."""
        cpu_began, began, steps, done = _cpu_seconds(), time.perf_counter(), 0, 0
        while done < iterations or time.perf_counter() - began < seconds:
            steps, done = steps + next(self._iterations), done + 1
        elapsed = time.perf_counter() - began
        in_children = sum(child.memory_info().rss for child in psutil.Process().children())
        return {
            "steps": steps,
            "seconds": elapsed,
            "cpu_seconds": _cpu_seconds() - cpu_began,
            "megabytes": psutil.Process().memory_info().rss / 1e6,
            "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 + in_children / 1e6,
        }

    def race(self, name: str, seed: int, limit: float = math.inf) -> dict[str, Any]:
        from benchmarks.speed.referee import Referee  # it brings Gymnasium, which not every library would load

        referee = Referee(RACES[name], limit)
        self._script.race(name, seed, referee)
        return {"seconds": referee.seconds, "steps": referee.steps, "reached": referee.reached}

    def close(self) -> None:
        if self._iterations is not None:
            self._iterations.close()


def _cpu_seconds() -> float:
    """With its children's, because RLtools works in one."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main(script: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    session = Session(script)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(session, method)(*arguments)), file=replies, flush=True)
    session.close()


if __name__ == "__main__":
    main(sys.argv[1])
