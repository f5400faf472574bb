"""Half-finished runs of each learner, which every later release must open and resume.

`python -m tests.formats.fixtures` writes those of the current format. Never write a released format's again.
"""

import json
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np

import tropism as tp
from tests.conformance import tiny
from tropism import storage
from tropism.runs.paths import RelativePaths

HERE = Path(__file__).parent
VARIED = {
    "ppo": {},
    "a2c": {"core": "lstm"},
    "sac": {"core": "gru"},
    "dqn": {},
    "bc": {"steps": 512, "minibatch_size": 8, "demonstrations": "shown.npz"},
    "es": {"layer_norm": True},
    "ars": {"hidden": ()},
    "cem": {"backend": "sync"},
}
ELSEWHERE = RelativePaths(named={"demonstrations": ["shown.npz"]}, start="/elsewhere", start_from_run=".")
"""As if the run had been moved since, so that the fixture names no real folder."""
OBSERVATIONS = [[1.0, 0.0, 0.5], [0.6, -0.8, -3.0], [-1.0, 0.0, 7.0]]


def actions(policy):
    state, found = None, []
    for obs in OBSERVATIONS:
        action, state = policy.act(np.resize(obs, policy.observation_space.shape), state)
        found.append(action.item())
    return found


def start(algo, folder):
    settings = {"out": folder, "max_episode_steps": 5, **VARIED[algo]}
    if algo == "dqn":
        return tiny.start(algo, "Acrobot-v1", **settings)
    if algo != "bc":
        return tiny.start(algo, "Pendulum-v1", **settings)
    folder.mkdir(parents=True)
    teacher = tp.load(folder.with_name("ppo"))
    tp.analysis.record(teacher, gym.make("Pendulum-v1", max_episode_steps=5), 3).save(folder / "shown.npz")
    with chdir(folder), patch("tropism.runs.paths.RelativePaths.note", return_value=ELSEWHERE):
        return tp.Run(algo, "Pendulum-v1", hidden=(8,), eval_every=0, **settings)


def write(algo, folder):
    with start(algo, folder) as run:
        while run.steps < run.settings.steps / 2:
            next(run)
    for name in (".lock", "events.out.tfevents.tropism"):
        (folder / name).unlink(missing_ok=True)
    expected = {"steps": run.steps, "actions": actions(tp.load(folder))}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for algo in VARIED:
        write(algo, HERE / f"format-{storage.FORMAT}" / algo)
