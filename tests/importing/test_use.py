"""An imported policy is an ordinary one."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import tropism as tp
from tests.conformance import tiny
from tests.importing.models import assert_acts_alike, make_model, normalized, stacked
from tropism.cli.main import main
from tropism.policy.actors import Actor
from tropism.rollout import Inputs


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A model with what only importing gives a policy: a clip of its own, a blank frame and a rarer nonlinearity."""
    folder = tmp_path_factory.mktemp("sb3")
    wrappers = [normalized(clip_obs=1.2), stacked(2)]
    model, statistics = make_model(folder, "PPO", "Pendulum-v1", wrappers, net_arch=[8], activation_fn=nn.ELU)
    words = [folder / "model.zip", "--env", "Pendulum-v1", "--vec-normalize", statistics, "--out", folder / "moved"]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith(("stable_baselines3", "sb3_contrib"))]:
            patch.setitem(sys.modules, name, None)  # as if it were not installed
        assert main(["import", *map(str, words), "--max-episode-steps", "20"]) == 0
    return model, folder / "moved"


def test_the_commands_take_it(moved, capsys, tmp_path):
    model, folder = moved
    assert_acts_alike(model, tp.load(folder), tp.make_env(folder))
    assert main(["eval", str(folder), "--episodes", "2"]) == 0
    assert "mean length 20" in capsys.readouterr().out
    for command in ["resume"], ["report", "--out", str(tmp_path / "report.html")]:
        assert main([*command, str(folder)]) == 2
        assert "--init-from" in capsys.readouterr().err
    assert main(["import", str(folder.parent / "model.zip"), "--env", "Pendulum-v1", "--out", str(folder)]) == 2
    assert "nothing is overwritten" in capsys.readouterr().err
    with pytest.raises(tp.UsageError, match="takes no hidden"):
        tp.import_sb3(folder.parent / "model.zip", "Pendulum-v1", hidden=[4])


def test_kernels_and_c_keep_its_clip(moved, tmp_path):
    policy = tp.load(moved[1])
    obs = np.random.default_rng(0).normal(0, 5, (1, 32, 6)).astype(np.float32)
    inputs, actor = (
        Inputs({"obs": obs}, np.ones((1, 32), bool), np.zeros((1, 32, 1)), np.zeros((1, 32))),
        Actor(policy, 32),
    )
    with actor.acting():
        assert actor.player is not None
        found = actor.parameters(inputs, np.zeros((32, 0), np.float32))[0]
    np.testing.assert_allclose(found, policy.outputs(inputs)[0].detach(), atol=1e-5)
    tp.export(policy, tmp_path / "policy.h")  # which is checked against the policy
    assert ", 1.2, " in (tmp_path / "policy.h").read_text()


@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_training_on_keeps_its_statistics_and_resumes_exactly(algo, moved, tmp_path):
    start = tp.load(moved[1])
    options = {"init_from": moved[1], "cnn": "nature", "max_episode_steps": 10, "steps": 160}
    whole = tiny.train(algo, "Pendulum-v1", **options, out=tmp_path / "whole")
    assert whole.settings.blank_frame == tuple(start.observer.normalizer.mean[:3].tolist())
    assert tiny.differences(tiny.weights(whole.policy.observer), tiny.weights(start.observer)) == []
    assert not torch.equal(whole.policy.mlp[0].weight, start.mlp[0].weight)
    with tiny.start(algo, "Pendulum-v1", **options, out=tmp_path / "cut") as run:
        next(run)
    assert tiny.differences(tiny.learned(tp.resume(tmp_path / "cut").out), tiny.learned(whole.out)) == []


def test_a_dqn_trains_on_gently_and_with_a_value_of_its_own(tmp_path):
    make_model(tmp_path, "DQN", "CartPole-v1", net_arch=[8])
    tp.import_sb3(tmp_path / "model.zip", "CartPole-v1", out=tmp_path / "moved")

    def moved_by(**options):
        options |= {"init_from": tmp_path / "moved", "critic_warmup": 0, "cnn": "nature"}
        run = tiny.train("dqn", "CartPole-v1", **options)
        assert run.settings.separate_value
        return (run.policy.mlp[0].weight - tp.load(tmp_path / "moved").mlp[0].weight).norm().item()

    assert 0 < moved_by() < moved_by(policy_lr_share=1) / 10
