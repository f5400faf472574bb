"""Half-finished runs of each learner, which every later release must open and resume.

`python -m tests.formats.fixtures` writes those of the current format. Never write a released format's again.
"""

import json
from pathlib import Path

import tropism as tp
from tests.conformance import tiny
from tropism import storage

HERE = Path(__file__).parent
VARIED = {
    "ppo": {},
    "a2c": {"core": "lstm"},
    "sac": {"core": "gru"},
    "es": {"layer_norm": True},
    "ars": {"hidden": ()},
    "cem": {"backend": "sync"},
}
OBSERVATIONS = [[1.0, 0.0, 0.5], [0.6, -0.8, -3.0], [-1.0, 0.0, 7.0]]


def actions(policy):
    state, found = None, []
    for obs in OBSERVATIONS:
        action, state = policy.act(obs, state)
        found.append(action.item())
    return found


def write(algo, folder):
    with tiny.start(algo, "Pendulum-v1", out=folder, max_episode_steps=5, **VARIED[algo]) as run:
        while run.steps < run.settings.steps / 2:
            next(run)
    for name in (".lock", "events.out.tfevents.tropism"):
        (folder / name).unlink(missing_ok=True)
    expected = {"steps": run.steps, "actions": actions(tp.load(folder))}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for algo in VARIED:
        write(algo, HERE / f"format-{storage.FORMAT}" / algo)
