"""Whole-process seconds of a first training command, with Numba's cache empty and then filled."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.environments import ROOT, variables
from benchmarks.speed.options import Options
from benchmarks.speed.results import Results

IMPORT = [sys.executable, "-c", "import torch"]
TRAIN = [Path(sys.executable).with_name("tropism"), "train", "ppo", "CartPole-v1"]


def measure(results: Results, options: Options) -> None:
    """Beside a baseline there is a cold start of each in every round. Otherwise there is one in all."""
    with TemporaryDirectory() as folder:

        def seconds(command: list, cache: str = "none", tree: Path = ROOT) -> float:
            env, began = variables(tree=tree) | {"NUMBA_CACHE_DIR": f"{folder}/{cache}"}, time.perf_counter()
            subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - began

        for tree in filter(None, [ROOT, options.baseline]):
            seconds([*TRAIN, "--help"], tree=tree)  # reads PyTorch from the disk, and writes the tree's bytecode
        times, before = {"cold": [], "import": [], "warm": []}, []
        for number in range(options.rounds if options.baseline else 1):
            times["cold"].append(seconds(TRAIN, f"kernels-{number}"))
            if options.baseline:
                before.append(seconds(TRAIN, f"baseline-{number}", options.baseline))
        for _ in range(options.rounds):
            times["import"].append(seconds(IMPORT))
            times["warm"].append(seconds(TRAIN, "kernels-0"))
    results.save("startup", times | {"arguments": " ".join(TRAIN[1:])})
    if before:
        results.save("baseline/seconds of a cold start", [times["cold"], before])
