"""The arithmetic limit: the float32 GFLOP/s of large matrix products on all cores, by NumPy's BLAS or PyTorch's."""

import subprocess
import sys
import time
import timeit

from benchmarks.speed.environments import ROOT, cores, variables
from benchmarks.speed.options import Options
from benchmarks.speed.results import Results

_SIZE = 1536


def measure(results: Results, options: Options) -> None:
    """In a process of its own, because a child's peak memory starts from its parent's."""
    output = subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, env=variables(len(cores())))
    results.save("gflops", float(output))


def _gflops() -> float:
    import torch

    tensor, best = torch.randn(_SIZE, _SIZE), []
    for matrix in tensor, tensor.numpy():
        time.sleep(0.3)  # for the other library's threads to stop spinning
        best.append(min(timeit.repeat("matrix @ matrix", globals={"matrix": matrix}, number=1, repeat=20)))
    return 2 * _SIZE**3 / min(best) / 1e9


if __name__ == "__main__":
    print(_gflops())
