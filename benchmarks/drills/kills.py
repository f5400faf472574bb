"""SIGKILL at random moments. Each run, once resumed, must end with the same files as one that was left alone."""

import json
import random
import signal
import time
from collections import Counter
from pathlib import Path

from benchmarks.drills.processes import Command, leftovers

_GRADIENT = "--steps 512 --num-envs 2 --rollout-steps 16"
_OFF_POLICY = "--steps 128 --num-envs 2 --rollout-steps 4 --minibatch-size 16 --warmup-steps 32 --replay-size 100"
_EVOLUTION = "--steps 3200 --population 8"
LEARNERS = {
    "ppo": f"{_GRADIENT} --minibatch-size 16 --epochs 2",
    "a2c": _GRADIENT,
    "sac": _OFF_POLICY,
    "dqn": _OFF_POLICY,
    "es": _EVOLUTION,
    "ars": _EVOLUTION,
    "cem": _EVOLUTION,
}
TASKS = {
    "native": "Pendulum-v1",
    "python": "Pendulum-v1 --backend sync --core gru --core-size 8",
    "mujoco": "Hopper-v5 --backend sync",
    "workers": "Pendulum-v1 --backend process --workers 2",
}
DISCRETE_TASKS = {
    "native": "CartPole-v1",
    "python": "Taxi-v4 --backend sync --core gru --core-size 8",
    "mujoco": "LunarLander-v3 --backend sync",  # Box2D's state cannot be copied either
    "workers": "CartPole-v1 --backend process --workers 2",
}
# With a checkpoint after every small iteration, much of the time goes on writing, and many kills land in a write.
_COMMON = "--hidden 16 --max-episode-steps 25 --checkpoint-every 1 --eval-every 100 --eval-episodes 2"


def training(algo: str, task: str, folder: Path) -> list[str]:
    env = (DISCRETE_TASKS if algo == "dqn" else TASKS)[task]
    return ["train", algo, *f"{env} {LEARNERS[algo]} {_COMMON}".split(), "--out", str(folder)]


def outcome(folder: Path) -> dict[str, object]:
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return {
        "metrics": [json.loads(line) | {"train_seconds": None} for line in lines],
        "policy": (folder / "policy.safetensors").read_bytes(),
        "best": (folder / "best.safetensors").read_bytes(),
        "files": sorted(path.name for path in folder.iterdir() if path.name != ".lock"),
    }


def kill_and_resume(root: Path, setups: list[tuple[str, str]], seed: int = 0) -> Counter[str]:
    """One killed run for each (learner, task). A third of them have their first resume killed as well."""
    rng, references, counts = random.Random(seed), {}, Counter[str]()
    for algo, task in setups:
        if (algo, task) not in references:
            folder = root / f"{algo}-{task}"
            command = Command(*training(algo, task, folder)).until((folder / "config.yaml").exists)
            began = time.monotonic()
            command.expect(0)
            references[algo, task] = outcome(folder), time.monotonic() - began
        expected, seconds = references[algo, task]

        while True:
            folder = root / f"killed-{counts['attempts']}"
            counts["attempts"] += 1
            command = Command(*training(algo, task, folder)).until((folder / "config.yaml").exists)
            if _kill(command, rng.uniform(0, seconds), folder, counts):
                break
            seconds *= 0.8  # it ended first, which does not count
        counts["killed runs"] += 1
        if rng.random() < 1 / 3:
            counts["killed resumes"] += _kill(Command("resume", folder), rng.uniform(0, seconds), folder, counts)

        Command("resume", folder).expect(0)
        wrong = [name for name, found in outcome(folder).items() if found != expected[name]]
        assert not wrong, f"{algo} on the {task} task, killed and resumed, differs in {wrong}"
        assert not leftovers(), f"{algo} on the {task} task left a process behind"
    return counts


def _kill(command: Command, delay: float, folder: Path, counts: Counter[str]) -> bool:
    time.sleep(delay)
    if command.send(signal.SIGKILL).status != -signal.SIGKILL:
        command.expect(0)
        return False
    counts["in mid-write"] += any(folder.glob(".*.partial"))
    assert not leftovers(), "a killed run left a process behind"
    return True
