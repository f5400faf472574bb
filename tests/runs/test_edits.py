"""Every number that is edited in config.yaml either changes what a resumed run learns, or is refused by name."""

import re
import shutil

import pytest
import torch

import tropism as tp
from tests.conformance import tiny
from tropism.errors import FormatError
from tropism.learners import Iteration, Settings

ENV = "Pendulum-v1"
# Settings under which each number has something to act on.
CURIOUS = {"curiosity": "rnd", "max_episode_steps": 5}
GRADIENT = CURIOUS | {"core": "rnn", "core_lr": 0.002, "max_grad_norm": 0.01}
RUNS = {
    "ppo": GRADIENT | {"clip": 0.001, "entropy_weight": 0.1, "anchor_weight": 0.5},
    "a2c": GRADIENT | {"entropy_weight": 0.1, "anchor_weight": 0.5},
    "sac": GRADIENT
    | {
        "target_entropy": -1.0,
        "entropy_fall": 9.0,
        "activity_penalty": 0.1,
        "weight_penalty": 0.1,
        "dynamics_penalty": 0.1,
    },
    "es": CURIOUS | {"shaping": "z_scores"},
    "ars": CURIOUS | {"elite_fraction": 1.0},
    "cem": CURIOUS | {"elite_fraction": 0.7},
}
REFUSED = {"ppo": (), "a2c": (), "sac": ("temperature",), "es": (), "ars": (), "cem": ("sigma",)}
FACTORS = {"extrinsic_weight": 0.001, "intrinsic_weight": 1000}  # enough to change who the elites are
# These act only on a hung worker, a file of rates, discrete actions and a run of many iterations.
UNSEEN = {"worker_timeout", "fit_penalty", "barrier_weight", "anchor_average"}


def halfway(algo, folder, **options):
    with tp.Run(algo, "CartPole-v1" if algo == "dqn" else ENV, out=folder, **options) as run:
        while run.steps < run.settings.steps / 3:
            next(run)
    return run


def resumed(source, folder, edits, **objects):
    """What a copy of a run has learned by its end, with its config edited first."""
    config = shutil.copytree(source, folder) / "config.yaml"
    for name, value in edits.items():
        text, count = re.subn(rf"(?m)^{name}: .*$", f"{name}: {value:.10f}", config.read_text())
        assert count == 1
        config.write_text(text)
    tp.resume(folder, **objects)
    learned = tiny.learned(folder)
    return learned | {"bonus": learned["bonus"] and learned["bonus"] | {"optimizer": None}}  # which repeats its rate


@pytest.mark.parametrize("algo", RUNS)
def test_every_edited_number_is_applied_or_refused_by_name(algo, tmp_path):
    run = halfway(algo, tmp_path / "run", **tiny.SETTINGS[algo] | RUNS[algo])
    unedited = resumed(run.out, tmp_path / "unedited", {})
    assert not tiny.differences(unedited, resumed(run.out, tmp_path / "again", {}))
    numbers = {name: value for name, value in run.settings if isinstance(value, float) and name not in UNSEEN}
    ignored = []
    for name, value in numbers.items():
        edits = {name: value * FACTORS.get(name, 0.5)}
        if name in ("initial_std", *REFUSED[algo]):
            with pytest.raises(FormatError, match=f"has {name}: .*starting value"):
                resumed(run.out, tmp_path / name, edits)
        elif not tiny.differences(unedited, resumed(run.out, tmp_path / name, edits)):
            ignored.append(name)
    assert not ignored


def test_a_fixed_temperature_is_the_edited_one(tmp_path):
    run = halfway("sac", tmp_path / "run", **tiny.SETTINGS["sac"], learn_temperature=False)
    learned = resumed(run.out, tmp_path / "edited", {"temperature": 1.0})
    assert learned["learner"]["log_temperature"] == 0


@pytest.mark.parametrize("algo", tiny.GRADIENT)
def test_with_your_own_optimizer_its_rate_is_the_one_to_change(algo, tmp_path):
    def sgd(lr):
        return lambda parameters: torch.optim.SGD(parameters, lr)

    run = halfway(algo, tmp_path / "run", **tiny.SETTINGS[algo], core="rnn", core_lr=0.1, optimizer=sgd(0.01))
    for name in "lr", "core_lr":
        with pytest.raises(FormatError, match=f"has {name}: .*optimizer="):
            resumed(run.out, tmp_path / name, {name: 0.5}, optimizer=sgd(0.01))
    same, slower = (resumed(run.out, tmp_path / str(lr), {}, optimizer=sgd(lr))["policy"] for lr in (0.01, 0.001))
    assert tiny.differences(same, slower)


class Idler:
    class Settings(Settings):
        pace: float = 0.1

    def __init__(self, settings, context):
        self.policy, self.pace = context.make_policy(), settings.pace

    def step(self, remaining):
        return Iteration(1, [], {"pace": self.pace})

    def state(self):
        return {"pace": self.pace}

    def restore(self, state):
        self.pace = state["pace"]


def test_a_number_that_your_own_learner_may_have_saved_is_refused(tmp_path):
    run = halfway(Idler, tmp_path / "run", steps=6, eval_every=0)
    with pytest.raises(FormatError, match=r"has pace: 0.5.*may hold the old value"):
        resumed(run.out, tmp_path / "edited", {"pace": 0.5}, algo=Idler)
