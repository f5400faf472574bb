"""Under a cap on memory, absurd sizes are refused at once, and a replay of over half the cap survives a kill.

    python -m benchmarks.memory            # under `ulimit -v`; `--limit data` is `ulimit -d`
    systemd-run --user --scope -p MemoryMax=6G -p MemorySwapMax=0 python -m benchmarks.memory --limit none

It needs Linux, and twice the replay's size on disk.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

LIMITS = {"as": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA, "none": None}
SECONDS = 10
ABSURD = [  # the last setting of each is at fault
    "ppo CartPole-v1 --num-envs 1e9",
    "ppo CartPole-v1 --rollout-steps 1e9",
    "ppo CartPole-v1 --hidden 1000000000",
    "ppo CartPole-v1 --critic-hidden 1000000000",
    "ppo CartPole-v1 --core gru --core-size 1e9",
    "ppo CartPole-v1 --eval-episodes 1e9",
    "ppo CartPole-v1 --threads 1e9",
    "ppo CartPole-v1 --backend process --num-envs 5000 --workers 1e9",
    "ppo CartPole-v1 --curiosity e3b --curiosity-features 1e9",
    "sac Pendulum-v1 --minibatch-size 1e9",
    "sac Pendulum-v1 --steps 1e9 --replay-size 1e9",
    "es CartPole-v1 --population 1e9",
    "cem CartPole-v1 --episodes-per-member 1e9",
    "ppo benchmarks.memory:Screen-v0 --frame-stack 1e9",
    "ppo benchmarks.memory:Screen-v0 --image-size 1000000000",
]


class Screen(gym.Env):
    """Large observations that cost little to make."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, shape=(84, 84, 3), dtype="uint8"):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(1))[0], {}

    def step(self, action):
        space = self.observation_space
        return np.full(space.shape, self.np_random.integers(256), space.dtype), float(action[0]), False, False, {}


gym.register("Screen-v0", Screen, max_episode_steps=200)
gym.register("Wide-v0", Screen, max_episode_steps=200, kwargs={"shape": (10_000,), "dtype": "float32"})


def start(arguments, options):
    def cap():
        if LIMITS[options.limit] is not None:
            resource.setrlimit(LIMITS[options.limit], (int(options.cap * 1e9),) * 2)

    command = [sys.executable, "-m", "tropism", *arguments]
    return subprocess.Popen(command, preexec_fn=cap, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def refused(case, folder, options):
    name = case.split()[-2].removeprefix("--").replace("-", "_")
    spent = os.times().children_user + os.times().children_system
    began, process = time.monotonic(), start(["train", *case.split(), "--out", str(folder)], options)
    try:
        message = " ".join(process.communicate(timeout=6 * SECONDS)[1].split())
    except subprocess.TimeoutExpired:
        process.kill()
        message = "no answer"
    good = process.wait() == 2 and f"{name}=" in message and " GB" in message
    wall, cpu = time.monotonic() - began, os.times().children_user + os.times().children_system - spent
    verdict = "FAIL" if not good else "ok  " if wall < SECONDS else "SLOW"
    print(f"{verdict} {wall:4.1f} s ({cpu:.1f} s of CPU)  {case}: {message[-250:]}", flush=True)
    return good and wall < SECONDS


def survives(folder, options):
    """Fill the replay and learn from it, be killed after a checkpoint, and resume to the end."""
    size = int(options.share * options.cap * 1e9 / 40_000 / 1000) * 1000
    settings = f"--replay-size {size} --steps {size + 3000} --checkpoint-every {size + 1000} --warmup-steps {size}"
    settings += " --num-envs 4 --hidden 8 --minibatch-size 32 --updates-per-step 0.25 --eval-every 0 --backend sync"
    process = start(["train", "sac", "benchmarks.memory:Wide-v0", *settings.split(), "--out", str(folder)], options)
    peak = 0.0
    while process.poll() is None and not (folder / "policy.safetensors").exists():
        peak = max(peak, _peak(process))
        time.sleep(0.02)
    process.kill()
    if process.wait() != -9 or not (folder / "checkpoint.safetensors").exists():
        print(f"FAIL training ended by itself: {process.stderr.read()[-500:]}")
        return False
    saved = (folder / "checkpoint.safetensors").stat().st_size / 1e9
    print(f"ok   trained, saved {saved:.2f} GB and was killed, with a peak of {peak:.2f} GB", flush=True)
    process, peak = start(["resume", str(folder)], options), 0.0
    while process.poll() is None:
        peak = max(peak, _peak(process))
        time.sleep(0.02)
    good = process.returncode == 0
    print(f"ok   resumed to the end, with a peak of {peak:.2f} GB" if good else f"FAIL {process.stderr.read()[-500:]}")
    return good


def _peak(process):
    """The most resident memory so far, in GB."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return max((int(line.split()[1]) * 1024 / 1e9 for line in lines if line.startswith("VmHWM")), default=0.0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limit", choices=LIMITS, default="as", help="none: the caller has set a cgroup's limit")
    parser.add_argument("--cap", type=float, default=6.0, help="in GB")
    parser.add_argument("--share", type=float, default=0.6, help="of the cap, for the replay")
    parser.add_argument("--only", choices=("sizes", "replay"))
    options, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "replay":
            results += [refused(case, Path(scratch) / str(number), options) for number, case in enumerate(ABSURD)]
        if options.only != "sizes":
            results.append(survives(Path(scratch) / "sac", options))
    sys.exit(not all(results))
