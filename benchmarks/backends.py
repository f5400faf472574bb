"""Environment steps a second on each backend, resets included and with no policy. It needs an idle machine."""

import argparse
import time
from contextlib import ExitStack, closing
from statistics import median

import numpy as np

from tropism.envs.task import Task
from tropism.settings import Settings

CASES = [  # environment, number of them, backends
    ("CartPole-v1", 64, ("sync", "process", "native")),
    ("Acrobot-v1", 64, ("sync", "process", "native")),
    ("HalfCheetah-v5", 8, ("sync", "process")),
    ("HalfCheetah-v5", 16, ("sync", "process")),
    ("HalfCheetah-v5", 64, ("sync", "process")),
]


def speed(batch, actions, seconds):
    slots = np.arange(batch.size)
    batch.reset(slots, slots)
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        step = batch.step(actions[steps % len(actions)])
        steps += 1
        if len(ended := np.flatnonzero(step.terminated | step.truncated)):
            batch.reset(ended, ended + steps * batch.size)
    return steps * batch.size / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="times that the backends take turns")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    args = parser.parse_args()
    print("| environment | how many | backend | steps a second | against sync (range) |\n" + "| --- " * 5 + "|")
    for env_id, size, backends in CASES:
        tasks = [Task(env_id, Settings(backend=backend)) for backend in backends]
        space = tasks[0].action_space
        space.seed(0)
        actions = np.array([[space.sample() for _ in range(size)] for _ in range(100)])
        with ExitStack() as stack:
            batches = [stack.enter_context(closing(task.open(size))) for task in tasks]
            turns = [[speed(batch, actions, args.seconds) for batch in batches] for _ in range(args.rounds + 1)]
        speeds = np.array(turns[1:])  # the first round loads the kernels
        for backend, column in zip(backends, speeds.T):
            ratios = column / speeds[:, 0]
            against = f"{median(ratios):.3g} ({ratios.min():.3g} to {ratios.max():.3g})"
            print(f"| {env_id} | {size} | {backend} | {median(column):,.0f} | {against} |", flush=True)


if __name__ == "__main__":
    main()
