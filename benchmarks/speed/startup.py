"""Whole-process seconds of a first training command, with Numba's cache empty and then filled."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.environments import variables
from benchmarks.speed.options import Options
from benchmarks.speed.results import Results

IMPORT = [sys.executable, "-c", "import torch"]
TRAIN = [Path(sys.executable).with_name("tropism"), "train", "ppo", "CartPole-v1", "--stop-at", "475"]


def measure(results: Results, options: Options) -> None:
    with TemporaryDirectory() as folder:

        def seconds(command: list) -> float:
            env, began = variables() | {"NUMBA_CACHE_DIR": f"{folder}/kernels"}, time.perf_counter()
            subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - began

        seconds(IMPORT)  # reads PyTorch from the disk
        times = {"cold": [seconds(TRAIN)], "import": [], "warm": []}
        for _ in range(options.rounds):
            times["import"].append(seconds(IMPORT))
            times["warm"].append(seconds(TRAIN))
    results.save("startup", times)
