"""Tropism on a GPU beside its peers, doing the same work, each in a process of its own. It writes `benchmarks/gpu.md`.

python -m benchmarks.gpu [NAME ...] [--device cuda] [--seconds 3] [--table FILE] [--no-install]

The processes start and compile side by side, and are then timed in turn.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from statistics import median

from benchmarks.speed import environments, workloads

_ALLOWED = 420  # seconds for all the rows, once the peers are installed
_PONG_SECONDS, _HOVER_SECONDS, _HOVERING = 300, 30, 0.1  # the last in metres from the goal
_READY = "ready"
WIDE = workloads.PPO(num_envs=4096, minibatch_size=65_536)


class Cheetah(workloads.SAC):
    env = "HalfCheetah-v5"


def library(name: str):
    return import_module(f"benchmarks.speed.libraries.{name}")


def wait_for_turn() -> None:
    print(_READY, flush=True)
    sys.stdin.readline()


def rate(iterations: Iterator[int], seconds: float) -> str:
    """The median of three rounds, after two iterations in which everything compiles."""
    next(iterations), next(iterations)
    wait_for_turn()
    rounds = []
    for _ in range(3):
        began, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - began < seconds / 3:
            steps += next(iterations)
        rounds.append(steps / (time.perf_counter() - began))
    return f"{median(rounds):,.0f} steps a second"


def quadrotor(device: str, own_class: bool = False, **settings):
    import tropism as tp
    from benchmarks.speed.networks import Plain
    from examples.quadrotor import EPISODE_STEPS, SETTINGS, Quadrotor

    settings |= {name: SETTINGS[name] for name in ("gamma", "initial_std", "eval_every")}
    settings |= {"network": Plain(16, 4, 64), "normalize_obs": True} if own_class else {}
    return tp.Run("ppo", Quadrotor, max_episode_steps=EPISODE_STEPS, device=device, **settings)


def flying(device: str, seconds: float, own_class: bool) -> str:
    return rate(library("tropism")._train(quadrotor(device, own_class, steps=10**10)), seconds)


def hovering(device: str, _: float) -> str:
    import copy

    from examples.quadrotor import final_distance

    wait_for_turn()
    began = time.monotonic()
    with quadrotor(device) as run:
        for report in run:
            policy = copy.deepcopy(run.policy).cpu()
            if all(final_distance(policy, seed) < _HOVERING for seed in range(20)):
                return f"{report.train_seconds:.1f} s of training, and {time.monotonic() - began:.0f} s with compiling"
            if report.train_seconds > _HOVER_SECONDS:
                break
    return f"not within {report.train_seconds:.0f} s of training"


def pong(device: str, _: float) -> str:
    import tropism as tp

    wait_for_turn()
    began = time.monotonic()
    with tp.Run("ppo", "ALE/Pong-v5", device=device, eval_every=0) as run:
        for report in run:
            if report.metrics["return"] >= 15 or time.monotonic() - began > _PONG_SECONDS:
                break
    score, seconds = report.metrics["return"], time.monotonic() - began
    return f"a training return of {score:.1f} after {seconds:.0f} s and {run.steps:,} steps"


def ours(kind: str, work, **options):
    return lambda device, seconds: rate(getattr(library("tropism"), kind)(work, device=device, **options), seconds)


ROWS = {  # name: (the work, who does it, its virtual environment, the measurement)
    "ppo": ("PPO, CartPole, 4,096 copies", "Tropism", None, ours("ppo", WIDE)),
    "rejax": ("", "Rejax", "jax-cuda", lambda _, seconds: rate(library("rejax").ppo(WIDE), seconds)),
    "es": ("ES, Acrobot, 1,000 members", "Tropism", None, ours("es", workloads.ES())),
    "jax": ("", "JAX, vmap", "jax-cuda", lambda _, seconds: rate(library("jax").es(workloads.ES()), seconds)),
    "quadrotor": ("PPO, the quadrotor", "Tropism", None, lambda *given: flying(*given, own_class=False)),
    "class": ("", "Tropism, a user's class", None, lambda *given: flying(*given, own_class=True)),
    "hover": ("The quadrotor hovers within 10 cm", "Tropism", None, hovering),
    "sac": ("SAC, HalfCheetah", "Tropism", None, ours("sac", Cheetah())),
    "sb3": (
        "",
        "Stable-Baselines3",
        None,
        lambda device, seconds: rate(library("sb3").sac(Cheetah(), device), seconds),
    ),
    "pong": ("PPO, Pong, until a return of 15", "Tropism", None, pong),
}


def interpreter(name: str) -> Path | None:
    try:
        return environments.python(ROWS[name][2])
    except environments.NotInstalled as error:
        print(error, file=sys.stderr)
        return None


def start(name: str, python: Path | None, args: argparse.Namespace) -> subprocess.Popen | None:
    if python is None:
        return None
    options = ["--device", args.device, "--seconds", str(args.seconds), "--here"]
    # JAX must neither turn to the CPU nor take the others' memory.
    variables = {"JAX_PLATFORMS": args.device.partition(":")[0], "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command, pipe = [python, "-m", "benchmarks.gpu", name, *options], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True)


def measure(process: subprocess.Popen | None, deadline: float) -> str:
    if process is None:
        return "would not install"
    try:
        output = process.communicate("\n", timeout=max(deadline - time.monotonic(), 1))[0]
    except subprocess.TimeoutExpired:
        process.kill()
        return "ran out of time"
    return "failed" if process.returncode else output.splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"rows to measure, of {', '.join(ROWS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=3.0, help="to time each rate for")
    parser.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".md"))
    parser.add_argument("--no-install", action="store_true", help="take the peers from this environment")
    parser.add_argument("--here", action="store_true", help="measure one row in this process")
    args = parser.parse_args()
    if unknown := set(args.names) - ROWS.keys():
        parser.error(f"there is no row called {', '.join(unknown)}")
    if args.here:
        print(ROWS[args.names[0]][3](args.device, args.seconds))
        return 0

    import torch

    machine = "The CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    lines = [f"{machine}, {len(environments.cores())} cores, PyTorch {torch.__version__}.", ""]
    lines += ["| work | library | result |", "| --- | --- | --- |"]
    pythons = {name: Path(sys.executable) if args.no_install else interpreter(name) for name in args.names or ROWS}
    deadline = time.monotonic() + _ALLOWED
    processes = {name: start(name, python, args) for name, python in pythons.items()}
    for process in filter(None, processes.values()):
        next((line for line in process.stdout if line.strip() == _READY), None)
    for name, process in processes.items():
        lines.append(f"| {ROWS[name][0]} | {ROWS[name][1]} | {measure(process, deadline)} |")
        print(lines[-1], flush=True)
    args.table.write_text("\n".join(lines) + "\n")
    return any(line.endswith("failed |") for line in lines)


if __name__ == "__main__":
    sys.exit(main())
