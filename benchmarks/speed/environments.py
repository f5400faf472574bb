"""The virtual environments of the peers and of other people's tasks, under `.venv-bench/`.

Each sees this environment's packages behind its own, so every library runs on the same PyTorch, NumPy and Gymnasium.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".venv-bench"
PINS = {
    "sb3": ["stable-baselines3==2.9.2", "sb3-contrib==2.9.2"],
    "tianshou": ["tianshou==2.1.0"],
    "evotorch": ["evotorch==0.6.1"],
    "jax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2", "flax==0.12.8", "optax==0.2.9", "distrax==0.1.9"],
    "rltools": ["rltools==2.2.1"],
}
TASK_PINS = {
    # Gymnasium-Robotics' Fetch tasks fail on MuJoCo 4.
    "field": [
        PINS["sb3"][0],
        "gymnasium-robotics==1.4.2",
        "mujoco==3.3.7",
        "minatar==1.0.15",
        "minigrid==3.3.0",
        "popgym==1.0.7",
    ],
    "jax-cuda": [*PINS["jax"], "jax[cuda13]"],
    "myosuite": ["myosuite==3.0.0"],
}
_MODULES = {
    "sb3": "sb3_contrib",
    "tianshou": "tianshou.algorithm",
    "jax": "rejax",
    "jax-cuda": "rejax",
    "field": "gymnasium_robotics",
}
"""What to import, if not the name."""
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class NotInstalled(Exception):
    """A peer would not install, or would not import."""


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def variables(threads: int | None = None, tree: Path = ROOT) -> dict[str, str]:
    """A timed process's environment variables: bytecode is cached, no GPU shows, and only `threads` limits threads.

    It imports Tropism from the source in `tree`.
    """
    dropped = {"PYTHONDONTWRITEBYTECODE", *_THREAD_VARIABLES}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    limits = dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}
    return kept | limits | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tree / "src")}


@cache
def python(name: str | None) -> Path:
    """The interpreter of a peer's environment, which is made if need be. None: this one."""
    if name is None:
        return Path(sys.executable)
    wanted = (PINS | TASK_PINS)[name]
    folder, pins = HOME / name, " ".join(wanted)
    interpreter, receipt = folder / "bin" / "python", folder / "installed.txt"
    if receipt.is_file() and receipt.read_text() == pins:
        return interpreter
    print(f"Installing {pins}", flush=True)
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib") + "\n")
    install = ["-m", "pip", "install", "-q", "--no-compile", *wanted]
    for arguments in install, ["-c", f"import {_MODULES.get(name, name)}"]:
        done = subprocess.run([interpreter, *arguments], env=variables(), capture_output=True, text=True)
        if done.returncode:
            raise NotInstalled(f"{pins} would not install:\n{done.stderr}")
    receipt.write_text(pins)
    return interpreter
