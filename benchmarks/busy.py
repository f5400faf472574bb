"""How much slower Tropism's defaults are than `threads=1, backend="sync"`, while other work keeps every core busy.

Threads and workers that wait for one another can lose badly on a shared machine. It fails above a ratio of 1.5.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from benchmarks.speed.environments import cores
from benchmarks.speed.pairs import Pairs, Side, alternate, tropism
from benchmarks.speed.tables import spread

MOST = 1.5


def _case(algo: str, env: str, **settings: Any) -> tuple[str, dict[str, Any]]:
    return "defaults", {"algo": algo, "env": env, "settings": settings}


CASES = Pairs(
    "steps a second",
    (Side("one thread", tropism(threads=1, backend="sync")), Side("defaults", tropism())),
    {
        "fused PPO": _case("ppo", "CartPole-v1", hidden=(256, 256), minibatch_size=256),
        "fused SAC": _case("sac", "Pendulum-v1", hidden=(256, 256), rollout_steps=20),
        "autograd": _case("ppo", "CartPole-v1", hidden=(512, 512), fused=False, rollout_steps=32),
        "images": _case("ppo", "ALE/Pong-v5", rollout_steps=8, minibatch_size=64),
        "slow environments": _case("ppo", "HalfCheetah-v5"),
        "worker processes": _case("ppo", "HalfCheetah-v5", backend="process"),
    },
    share=1,
)


def _spin(parent: int) -> None:
    while os.getppid() == parent:  # so that it never outlives a script that was killed
        sum(range(100_000))


@contextmanager
def every_core_busy() -> Iterator[None]:
    spinners = [multiprocessing.get_context("fork").Process(target=_spin, args=(os.getpid(),)) for _ in cores()]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.join()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.busy", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least that a turn lasts (default: %(default)s)")
    arguments, ratios = parser.parse_args(), []
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    print(f"{'steps a second':20}{'one thread':28}{'defaults':28}ratio")
    with every_core_busy():
        for title, (plain, default) in alternate(CASES, arguments.rounds, arguments.seconds):
            ratios.append(median(plain) / median(default))
            print(f"{title:20}{spread(plain):28}{spread(default):28}{ratios[-1]:.2f}", flush=True)
    return max(ratios) > MOST


if __name__ == "__main__":
    sys.exit(main())
