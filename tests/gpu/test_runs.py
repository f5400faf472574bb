"""Whole runs on a GPU. Any warning that something is not captured fails a test."""

import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import tropism as tp
from examples.own_learner import PQN
from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle
from tests.gpu.boat import Boat, PicturedBoat
from tropism.errors import MissingExtraError, RunError
from tropism.learners.ppo import PPO

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def puzzle(observations, actions):
    return partial(Puzzle, cases.OBSERVATIONS[observations], cases.ACTIONS[actions], masked="masked" in actions)


DEPTHS = partial(Puzzle, Box(0, 9000, (1, 12, 12), np.uint16), cases.ACTIONS["Discrete"])
SHORT = {"max_episode_steps": 6}
CASES = [
    ("ppo", Boat, SHORT | {"core": "gru", "rollout_steps": 4, "steps": 24}),
    ("sac", puzzle("Box", "Box"), {"steps": 32, "warmup_steps": 8, "updates_per_step": 0.5}),
    ("dqn", Boat, SHORT),
    ("es", Boat, SHORT | {"greedy": False}),
]
MORE_CASES = [
    ("ppo", puzzle("image", "masked Discrete"), {"target_kl": 0.1}),
    ("ppo", puzzle("nested", "mixed Dict"), {"core": "lstm", "curiosity": "e3b"}),
    ("ppo", "Taxi-v4", {}),
    ("ppo", PicturedBoat, SHORT),
    ("es", PicturedBoat, SHORT),
    ("ppo", DEPTHS, {}),
    ("dqn", DEPTHS, {}),
    ("ppo", Boat, SHORT | {"core": "gru", "reward_input": True}),
    ("ppo", puzzle("Box", "Box"), {"core": "lstm", "reward_input": True, "backend": "process", "workers": 2}),
    ("a2c", puzzle("MultiDiscrete", "Box"), {"core": "gru", "curiosity": "rnd"}),
    ("sac", "Pendulum-v1", SHORT),
    ("sac", puzzle("nested", "Box"), {"core": "gru", "curiosity": "icm"}),
    ("dqn", puzzle("image", "masked Discrete"), {"curiosity": "rnd"}),
    ("dqn", puzzle("Discrete", "MultiDiscrete"), {"core": "rnn"}),
    ("es", Boat, SHORT | {"noise_rank": 1, "episodes_per_member": 2, "steps": 200}),
    ("es", puzzle("image", "Discrete"), {}),
    ("ars", "Pendulum-v1", SHORT),
    ("cem", Boat, SHORT | {"core": "gru"}),
]


def weights(run):
    return {name: value.cpu() for name, value in tiny.weights(run.policy).items()}


def assert_close(run, other):
    """On a GPU, convolutions are rounded to TensorFloat-32."""
    assert run.steps == other.steps
    is_rough = run.policy.device.type == "cuda" and run.policy.observer.images
    torch.testing.assert_close(weights(run), weights(other), rtol=1e-4, atol=5e-3 if is_rough else 1e-4)


@pytest.mark.parametrize(("algo", "env", "settings"), CASES)
def test_a_run_learns_what_the_cpu_does_and_resumes_on_either(algo, env, settings, gpu, tmp_path):
    run = tiny.start(algo, env, out=tmp_path / "whole", checkpoint_every=1, device=gpu, **settings)
    untrained, again = weights(run), {} if isinstance(env, str) else {"env": env}
    while run.steps < run.settings.steps / 3:
        next(run)
    for copy in ("gpu", "cpu"):
        shutil.copytree(tmp_path / "whole", tmp_path / copy)
    run.finish()
    assert run.policy.device.type == gpu
    assert tiny.differences(untrained, weights(run))
    assert_close(run, tiny.train(algo, env, **settings))

    tp.resume(tmp_path / "gpu", **again)
    assert tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "gpu")) == []
    assert_close(run, tp.resume(tmp_path / "cpu", device="cpu", **again))
    assert tiny.differences(weights(run), tiny.weights(tp.load(tmp_path / "whole"))) == []


@pytest.mark.parametrize(("algo", "env", "settings"), MORE_CASES)
def test_more_runs_at_length(algo, env, settings, gpu, tmp_path):
    test_a_run_learns_what_the_cpu_does_and_resumes_on_either(algo, env, settings, gpu, tmp_path)


def test_a_run_from_the_cpu_goes_on_on_the_gpu_and_is_evaluated_there_at_length(gpu, tmp_path):
    run = tiny.start("ppo", Boat, out=tmp_path / "whole", checkpoint_every=1, eval_every=64, **SHORT)
    next(run)
    shutil.copytree(tmp_path / "whole", tmp_path / "moved")
    moved = tp.resume(tmp_path / "moved", env=Boat, device=gpu)
    assert moved.policy.device.type == gpu
    assert_close(moved, run.finish())
    assert moved.eval_return == pytest.approx(run.eval_return)
    assert len(tiny.play(moved.policy, Boat(), greedy=False))


def test_a_users_learner_is_captured(gpu):
    settings = {"steps": 48, "num_envs": 2, "rollout_steps": 8, "minibatch_size": 8, "epochs": 1, "eval_every": 0}
    run, on_cpu = (tp.train(PQN, "CartPole-v1", hidden=[8], device=device, **settings) for device in (gpu, "cpu"))
    assert run._agent.learner.update.taped
    assert_close(run, on_cpu)


def test_a_users_modules_and_optimiser_with_dropout_resume_exactly(gpu, tmp_path):
    def own():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 5))
        return {"network": network, "critic": nn.Linear(3, 1), "optimizer": torch.optim.AdamW}

    run = tiny.start("ppo", Boat, out=tmp_path / "whole", checkpoint_every=1, steps=48, device=gpu, **SHORT, **own())
    next(run)
    shutil.copytree(tmp_path / "whole", tmp_path / "part")
    assert run.finish().fused
    assert tiny.differences(weights(run), weights(tp.resume(tmp_path / "part", env=Boat, **own()))) == []


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("ppo", {}), ("ppo", {"backend": "sync"}), ("dqn", {"warmup_steps": 0})],
)
def test_the_host_waits_for_no_single_step_or_update(algo, settings, gpu, mock):
    waits = []
    for steps in 6, 12:
        run = tiny.start(algo, Boat, device=gpu, steps=1000, rollout_steps=steps, **SHORT, **settings)
        next(run)
        before = mock.counts.waits
        next(run)
        waits.append(mock.counts.waits - before)
    assert waits[0] == waits[1]


class Remembering(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.gru, self.last = nn.Linear(3, 4), nn.GRU(4, 4), nn.Linear(4, outputs)

    def forward(self, obs, state):
        h, state = self.gru(self.first(obs)[None], state)
        return self.last(h[0]), state


def test_a_frozen_recurrent_layer_passes_gradients_on_at_length(gpu):
    def trained(device):
        network = Remembering(5)
        network.gru.requires_grad_(False)
        return tiny.train("ppo", Boat, network=network, steps=16, device=device, **SHORT)

    assert_close(trained(gpu), trained("cpu"))


def test_the_dynamics_of_a_users_recurrent_layer_are_penalised_at_length(gpu):
    run = tiny.start("sac", "Pendulum-v1", network=Remembering(2), dynamics_penalty=0.1, device=gpu, **SHORT)
    assert [report.metrics["dynamics_penalty"] for report in run if "dynamics_penalty" in report.metrics][-1] > 0


def test_evolution_says_when_its_population_cannot_play_on_the_gpu_at_length(gpu):
    with pytest.warns(UserWarning, match="vmap cannot run the network"):
        tiny.train("es", Boat, network=Remembering(5), steps=10, device=gpu, **SHORT)


class Scaled(nn.Linear):
    scale = torch.ones(3)

    def forward(self, obs):
        return super().forward(obs * self.scale)


def test_a_constant_on_the_cpu_is_refused_with_its_cure_and_the_module_goes_back(gpu):
    network = Scaled(3, 5)
    with pytest.raises(tp.UsageError, match="register_buffer"):
        tiny.start("ppo", Boat, network=network, device=gpu, **SHORT)
    assert network.weight.is_cpu


def test_too_little_memory_is_named_and_the_run_goes_on_elsewhere(gpu, tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")

    run = tiny.start("ppo", Boat, out=tmp_path, checkpoint_every=1, device=gpu, **SHORT)
    next(run)
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"too little free memory.*2.00 GiB\. Any"):
        patch.setattr(PPO, "estimate", fail)
        run.finish()
    assert_close(tp.resume(tmp_path, env=Boat, device="cpu"), tiny.train("ppo", Boat, **SHORT))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_missing_extra_is_named_before_anything_is_written(gpu, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    for algo in "ppo", "es":
        with pytest.raises(MissingExtraError, match=r"tropism\[cuda\]"):
            tiny.train(algo, "CartPole-v1", out=tmp_path / "run", device=gpu)
        assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the mock is too slow")
@pytest.mark.parametrize("algo", ["ppo", "es", "ars"])
def test_the_defaults_learn_at_length(algo):
    run = tp.train(algo, "CartPole-v1", device="cuda", stop_at=475)
    assert run.eval_return >= 475
