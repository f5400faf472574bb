"""These run only where PyTorch sees a CUDA device."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn

import tropism as tp
from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CASES = [
    ("ppo", "image", "masked Discrete", {}),
    ("ppo", "nested", "mixed Dict", {"core": "lstm", "curiosity": "e3b"}),
    ("ppo", "image", "Discrete", {"curiosity": "icm", "bfloat16": True}),
    ("a2c", "MultiDiscrete", "Box", {"core": "gru", "curiosity": "rnd"}),
    ("sac", "Box", "Box", {}),
    ("sac", "nested", "Box", {"core": "gru", "curiosity": "icm"}),
    ("dqn", "image", "masked Discrete", {"curiosity": "rnd"}),
    ("dqn", "Discrete", "MultiDiscrete", {"core": "rnn"}),
    ("es", "image", "Discrete", {}),
    ("ars", "Box", "Box", {"curiosity": "rnd"}),
    ("cem", "MultiBinary", "MultiBinary", {"core": "gru"}),
]


def puzzle(observations, actions):
    return partial(Puzzle, cases.OBSERVATIONS[observations], cases.ACTIONS[actions], masked="masked" in actions)


@pytest.mark.parametrize(("algo", "observations", "actions", "settings"), CASES)
def test_a_run_on_the_gpu_resumes_exactly_and_goes_on_on_the_cpu(algo, observations, actions, settings, tmp_path):
    make, whole = puzzle(observations, actions), tmp_path / "whole"
    run = tiny.start(algo, make, out=whole, checkpoint_every=1, device="cuda", **settings)
    untrained = tiny.weights(run.policy)
    while run.steps < run.settings.steps / 2:
        next(run)
    for copy in ("gpu", "cpu"):
        shutil.copytree(whole, tmp_path / copy)
    run.finish()
    assert run.policy.device.type == "cuda"
    trained = {name: value.cpu() for name, value in tiny.weights(run.policy).items()}
    assert tiny.differences({name: value.cpu() for name, value in untrained.items()}, trained)

    tp.resume(tmp_path / "gpu", env=make)
    assert tiny.differences(tiny.learned(whole), tiny.learned(tmp_path / "gpu")) == []
    assert tp.resume(tmp_path / "cpu", env=make, device="cpu").policy.device.type == "cpu"

    assert tiny.differences(trained, tiny.weights(tp.load(whole))) == []
    assert len(tiny.play(run.policy, make(), greedy=False))
    assert len(tp.evaluate(run.policy, make, episodes=2).returns) == 2


def test_a_run_from_the_cpu_goes_on_on_the_gpu(tmp_path):
    tiny.train("sac", "Pendulum-v1", out=tmp_path, curiosity="rnd")
    assert tp.resume(tmp_path, steps=80, device="cuda").policy.device.type == "cuda"


def test_a_users_modules_with_dropout_repeat_from_the_seed():
    def train():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
        run = tiny.train("ppo", "CartPole-v1", network=network, critic=nn.Linear(4, 1), device="cuda")
        return tiny.weights(run.policy.cpu())

    assert tiny.differences(train(), train()) == []


def test_ppo_learns_on_the_gpu():
    run = tp.train("ppo", "CartPole-v1", steps=15_000, device="cuda", eval_every=0)
    assert tp.evaluate(run.policy, "CartPole-v1", episodes=10).mean_return > 150
