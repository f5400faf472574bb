"""The parts of an ES generation and a PPO iteration on Ray, measured on one machine, and what they add up to on many.

Run it where only loopback exists, as the tests run Ray:

    unshare -rn sh -c 'ip link set lo up && python benchmarks/scaling.py'
"""

import pickle
import socket
import time
from contextlib import closing
from itertools import islice
from unittest.mock import patch

import numpy as np

import tropism as tp
from tropism.envs.task import Task
from tropism.experience.collector import Collector
from tropism.learners.evolution.arena import Threaded
from tropism.settings import Settings
from tropism.workers.cluster import Pool

POPULATION, GENERATIONS, CALLS = 1000, 3, 2000
ITERATIONS, PPO_WORKERS = 20, 2
WORKLOAD = {"population": POPULATION, "hidden": (125, 125), "layer_norm": True, "greedy": False, "threads": 1}


def evolve(**settings):
    """The final weights, and this process's CPU seconds in each generation."""
    with closing(tp.Run("es", "Acrobot-v1", steps=10**8, eval_every=0, **WORKLOAD, **settings)) as run:
        marks = [time.process_time(), *(time.process_time() for _ in islice(run, GENERATIONS))]
        return [tensor.tolist() for tensor in run.policy.state_dict().values()], np.diff(marks)


def measure_locally():
    """The weights, and the seconds for each member: those that workers would take over, and those that stay."""
    playing, play = [], Threaded.play

    def timed(*args):
        start = time.process_time()
        scores = list(play(*args))
        playing.append(time.process_time() - start)
        return scores

    with patch.object(Threaded, "play", timed):
        weights, seconds = evolve()
    assert len(playing) == GENERATIONS
    return weights, playing[-1] / POPULATION, (seconds[-1] - playing[-1]) / POPULATION


def measure_traffic():
    """The weights, and the bytes of a generation: out to each machine, and back for each member."""
    sizes, spread = [], Pool.map

    def weighed(pool, function, items, *shared):
        results = spread(pool, function, items, *shared)
        sizes.append((len(pickle.dumps(shared)), sum(len(pickle.dumps(result)) for result in results) / POPULATION))
        return results

    with patch.object(Pool, "map", weighed):
        weights, _ = evolve(backend="ray", workers=2)
    return weights, *sizes[-1]


def measure_call():
    """The driver's CPU seconds for one call to a worker."""
    with closing(Pool(2)) as pool:
        pool.map(lambda held, item, shared: item, range(100), None)
        start = time.process_time()
        pool.map(lambda held, item, shared: item, range(CALLS), None)
        return (time.process_time() - start) / CALLS


def measure_step():
    """The driver's CPU seconds for each actor in one step of the `ray` backend."""
    with closing(Task("Pendulum-v1", Settings(backend="ray", workers=2, max_episode_steps=CALLS)).open(8)) as batch:
        batch.reset(np.arange(8), np.arange(8))
        start = time.process_time()
        for _ in range(CALLS // 2):
            batch.step(np.zeros((8, 1), np.float32))
        return (time.process_time() - start) / CALLS


def iterate(backend):
    """PPO's weights, its steps in an iteration, and an iteration's median seconds: in all, and in collecting.

    The last figure is the CPU time that this process spent on collecting.
    """
    collecting, collect = [], Collector.collect

    def timed(*args):
        start = time.perf_counter(), time.process_time()
        rollout = collect(*args)
        collecting.append((time.perf_counter() - start[0], time.process_time() - start[1], rollout.steps))
        return rollout

    settings = {"backend": backend, "workers": PPO_WORKERS, "threads": 1, "eval_every": 0, "seed": 0}
    with patch.object(Collector, "collect", timed), closing(tp.Run("ppo", "HalfCheetah-v5", **settings)) as run:
        marks = [time.perf_counter() for _ in islice(run, ITERATIONS + 1)]
        weights = [tensor.tolist() for tensor in run.policy.state_dict().values()]
    wall, cpu, steps = np.median(collecting[1:], 0)
    return weights, steps, np.median(np.diff(marks)), wall, cpu


def report_ppo():
    local, steps, whole, playing, _ = iterate("sync")
    learning = whole - playing
    print(f"\nPPO on sync: {steps:.0f} steps take {playing * 1e3:.0f} ms to play and {learning * 1e3:.0f} ms to learn")
    for backend in ("process", "ray"):
        weights, _, seconds, _, cpu = iterate(backend)
        call = cpu / PPO_WORKERS
        print(
            f"{backend}: {whole / seconds:.2f} times as fast; driver time for a worker's rollout: {call * 1e3:.1f} ms; "
            f"weights equal: {weights == local}"
        )
    print("\n| a step | workers | playing | calls | learning | speed-up |\n" + "| --- " * 6 + "|")
    for step in (playing / steps, 1e-3, 1e-2):
        for workers in (4, 16):
            parts = steps * step / workers, workers * call, learning
            gain = (steps * step + learning) / sum(parts)
            print(f"| {step * 1e3:.2g} ms | {workers} | {cells(parts)} | {gain:.1f} |")


def cells(seconds):
    return " | ".join(f"{float(f'{part:.2g}'):,g} s" for part in seconds)


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], __doc__
    local, play, update = measure_locally()
    remote, out, back = measure_traffic()
    call = measure_call()
    print(f"weights on Ray equal the local run's: {remote == local}")
    print(f"out to each machine: {out / 1e3:.1f} kB; back for each member: {back:.0f} bytes")
    print(f"a member: {play * 1e6:.0f} us on a worker, {update * 1e6:.1f} us on the driver")
    print(f"driver time for a call: {call * 1e6:.0f} us; for an actor's share of a step: {measure_step() * 1e6:.0f} us")
    print(
        "\n| a member's episode | population | workers | playing | calls | update | speed-up |"
        + "\n"
        + "| --- " * 7
        + "|"
    )
    for episode, population in ((play, 10_000), (0.1, 10_000), (10.0, 10_000)):
        for workers in (10, 100, 1000):
            parts = population * episode / workers, 2 * workers * call, population * update
            gain = population * (episode + update) / sum(parts)
            print(f"| {episode:.2g} s | {population:,} | {workers:,} | {cells(parts)} | {gain:.0f} |")
    report_ppo()


if __name__ == "__main__":
    main()
