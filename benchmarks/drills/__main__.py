"""Fault drills: `python -m benchmarks.drills`. It needs Linux, and exits with status 1 if a drill fails."""

import argparse
import io
import sys
from contextlib import redirect_stdout
from itertools import cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.drills import faults, kills, processes
from tropism.cli.main import main as tropism


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="runs to kill, spread over the learners and tasks")
    parser.add_argument("--algos", nargs="*", default=["ppo", "sac", "es"], help="learners that meet the other faults")
    parser.add_argument("--tasks", nargs="+", default=list(kills.TASKS), choices=kills.TASKS, help="those to kill on")
    args = parser.parse_args()
    setups = list(islice(cycle([(algo, task) for task, algo in product(args.tasks, kills.LEARNERS)]), args.kills))
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    processes.adopt_orphans()

    failures = 0
    with TemporaryDirectory() as name:
        root = Path(name)
        with redirect_stdout(io.StringIO()):  # load each library and kernel once, here, and not in every fork
            for algo, task in {setup for setup in setups if setup[1] != "workers"}:
                tropism(kills.training(algo, task, root / f"warm-{algo}-{task}"))
        counts = kills.kill_and_resume(root, setups)
        print(f"{counts['killed runs']} killed runs ended with identical policies and metrics, and left no process.")
        print(f"{counts['killed resumes']} were killed again in resuming. {counts['in mid-write']} kills cut a write.")
        for number, (drill, algo) in enumerate(product(faults.DRILLS, args.algos)):
            try:
                print(f"{drill:28}{algo:5}ended in {faults.run(drill, algo, root / str(number)):.1f} s")
            except AssertionError as error:
                failures += 1
                print(f"{drill:28}{algo:5}FAILED: {error}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
