"""The tables on evolution in docs/benchmarks.md.

python -m benchmarks.learning.evolution marks [WORD ...]    # only the cases whose names hold one of the words
python -m benchmarks.learning.evolution speed
python -m benchmarks.learning.evolution memory
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil

import tropism as tp
from benchmarks.learning.marks import Case, row

LARGE = {"population": 1000, "hidden": (125, 125), "layer_norm": True}
CASES = [
    Case("es", "Acrobot-v1", -100),
    Case("es", "Acrobot-v1", -100, settings=LARGE),
    Case("es", "Acrobot-v1", -100, settings={"noise_rank": 1}),
    Case("es", "CartPole-v1", 475),
    Case("es", "Pendulum-v1", -200),
    Case("es", "Pendulum-v1", -200, settings={"noise_rank": 1}),
    *(Case("es", "tropism/DelayedCue-v0", 1, settings={"core": c, "steps": 100_000}) for c in ("rnn", "gru", "lstm")),
    Case("cem", "CartPole-v1", 475),
    Case("cem", "CartPole-v0", 195),
    Case("ars", "Acrobot-v1", -100),
    Case("ars", "Swimmer-v5", 340, 3, {"steps": 500_000}),
]

BATCHED = {"population": 256, "num_envs": 256, "fused": False}
PATHS = {
    "whole episodes": {},
    "kernels, in lockstep, with a GRU": {"core": "gru", "population": 64},
    "kernels, in lockstep, on Gymnasium's own Acrobot": {"backend": "sync", "population": 64},
    "vmap": BATCHED,
    "vmap, rank 1": BATCHED | {"noise_rank": 1},
}
HUGE = {"population": 10_000, "hidden": (312, 312), "steps": 1, "eval_every": 0}


def marks(*words):
    for case in CASES:
        if not words or any(word in case.name for word in words):
            print(row(case), flush=True)


def speed():
    """Live steps for each second of CPU time, on one thread: the best of three generations that barely learn."""
    for name, path in PATHS.items():
        settings, rates = LARGE | {"greedy": False, "lr": 1e-9, "threads": 1, "eval_every": 0} | path, []
        with tp.Run("es", "Acrobot-v1", steps=10**9, **settings) as run:
            for _ in range(3):
                steps, began = run.steps, time.process_time()
                rates.append((next(run).steps - steps) / (time.process_time() - began))
        print(f"| {name} | {max(rates):,.0f} |", flush=True)


def memory():
    """The peak of a fresh process over one huge generation, and the growth over many small ones."""
    short = {"max_episode_steps": 3}
    for path in ({}, short | {"backend": "sync"}, short | {"fused": False}):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(f"| {path} | {process.submit(_peak, path).result()} |", flush=True)
    with tp.Run("es", "CartPole-v1", steps=10**9, max_episode_steps=20, eval_every=0) as run:
        for generation in range(1, 5001):
            next(run)
            if generation in (500, 5000):
                print(f"after {generation} generations: {psutil.Process().memory_info().rss / 1e6:.1f} MB")


def _peak(path):
    weights = sum(p.numel() for p in tp.train("es", "Acrobot-v1", **HUGE, **path).policy.parameters())
    return f"{weights:,} weights | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB"  # Linux


if __name__ == "__main__":
    commands = {"marks": marks, "speed": speed, "memory": memory}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
