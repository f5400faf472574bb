"""RLtools, through the C++ driver beside this file, which is compiled for each workload because its sizes are types.

Its products go to the OpenBLAS in SciPy's wheel, so the only thing to install by hand is a compiler.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

from benchmarks.speed.results import machine
from benchmarks.speed.workloads import PPO, SAC

_DRIVER = Path(__file__).with_suffix(".cpp")
_SGEMM = "scipy_cblas_sgemm"  # the wheel puts a prefix on every name
_FLAGS = ["-std=c++20", "-Ofast", "-march=native", "-DNDEBUG", "-DRL_TOOLS_BACKEND_ENABLE_OPENBLAS"]


def ppo(work: PPO) -> Iterator[int]:
    return _train(build(work))


def sac(work: SAC) -> Iterator[int]:
    return _train(build(work), work.warmup_steps)


def _train(program: Path, warmup_steps: int = 0) -> Iterator[int]:
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        total = 0
        while True:
            print(file=driver.stdin, flush=True)
            steps = int(driver.stdout.readline().split()[0])
            total += steps
            if total > warmup_steps:
                yield steps


def build(work: PPO | SAC) -> Path:
    """The driver's program, which is kept in the peer's environment until the source, work or processor changes."""
    macros = {name: value for name, value in vars(work).items() if isinstance(value, int | float)}
    macros |= {work.kind: 1, "width": work.hidden[0]}
    headers = Path(find_spec("rltools").origin).parent / "external" / "rl_tools" / "include"
    blas = _openblas()
    command = [os.environ.get("CXX", "c++"), *_FLAGS, f"-Dcblas_sgemm={_SGEMM}", f"-I{headers}"]
    command += [f"-DWORK_{name.upper()}={value}" for name, value in macros.items()]
    recipe = f"{command[1:]} {blas} {machine()['processor']} {_DRIVER.read_text()}"
    program = Path(sys.prefix) / f"{work.kind}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if program.is_file():
        return program
    if not shutil.which(command[0]):
        sys.exit("RLtools needs a C++20 compiler. Install g++, or name another in the variable CXX.")
    draft = program.with_suffix(".draft")
    subprocess.run([*command, _DRIVER, blas, f"-Wl,-rpath,{blas.parent}", "-o", draft], check=True)
    if _SGEMM.encode() not in draft.read_bytes():
        sys.exit(f"{draft} never calls BLAS, which makes RLtools five times slower. Check the order of its includes.")
    return draft.replace(program)


def _openblas() -> Path:
    for file in files("scipy"):
        if file.name.startswith("libscipy_openblas"):
            return Path(file.locate()).resolve()
    sys.exit("RLtools needs the OpenBLAS that comes in SciPy's wheel. Install SciPy with pip, from PyPI.")
