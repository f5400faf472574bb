"""A kernel of tiles gives what PyTorch gives for the whole batch, or else is not used."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import tropism as tp
from benchmarks.speed.networks import Gated
from examples.quadrotor import Quadrotor
from tests.conformance import tiny
from tests.gpu.boat import Boat
from tests.gpu.test_runs import assert_close
from tropism import devices
from tropism.capture import capture, in_tiles
from tropism.capture.graph import Graph
from tropism.capture.tiles import nvrtc, recorded
from tropism.gpu import GpuNoise
from tropism.maths.returns import discounted_sums
from tropism.maths.rewards import Conditioner
from tropism.search.population import Noise, Population

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def made(gpu, monkeypatch):
    """Each function's kernel, or why it has none. Even a few rows get one."""
    found, make = {}, Graph.__init__

    def noting(graph, recording):
        make(graph, recording)
        found.update({function.__name__: tiles for (function, *_), tiles in (graph.tiles or {}).items()})

    monkeypatch.setattr(Graph, "__init__", noting)
    monkeypatch.setattr(recorded, "FEWEST_ROWS", 1)
    monkeypatch.setattr(recorded, "THREADS", 64 if gpu == "mock" else recorded.THREADS)
    return found


def refusals(made):
    return {name: why for name, why in made.items() if isinstance(why, str)}


def loss(rows, network):
    x, labels = rows
    total = -network(x).log_softmax(1).gather(1, labels[:, None]).sum()
    total.backward()
    return total.detach()


def assert_same_gradients(network, gpu, tolerance=1e-4):
    """Three tiles and five rows more, twice, so that the second call adds to a gradient."""
    ours, generator = copy.deepcopy(network).to(gpu), torch.Generator().manual_seed(0)
    captured = capture(lambda rows: in_tiles(loss, rows, ours, size=16, summed=True))
    for _ in range(2):
        rows = torch.randn(53, 5, generator=generator), torch.randint(3, (53,), generator=generator)
        torch.testing.assert_close(captured([x.to(gpu) for x in rows]).cpu(), loss(rows, network))
    for mine, theirs in zip(ours.parameters(), network.parameters()):
        torch.testing.assert_close(mine.grad.cpu(), theirs.grad, rtol=tolerance, atol=tolerance)
    for mine, theirs in zip(ours.buffers(), network.buffers()):
        torch.testing.assert_close(mine.cpu(), theirs)


def layers(*middle, width=20):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), *middle, nn.Linear(width, 3))


def test_a_module_with_norms_and_a_gate_has_pytorchs_gradient_and_nvidias_compiler_takes_it(made, gpu):
    assert_same_gradients(layers(Gated(20, 20, 12), nn.SiLU()), gpu)
    assert not refusals(made)
    assert nvrtc.compiled(made["loss"].source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("layer", [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.Softplus, nn.Mish, nn.PReLU])
@pytest.mark.parametrize("capability", [75, 90])
def test_more_layers_with_and_without_tensor_cores_at_length(layer, capability, made, gpu, monkeypatch):
    plan = recorded.Plan
    monkeypatch.setattr(recorded, "Plan", lambda recording, tile, _, *rest: plan(recording, tile, capability, *rest))
    assert_same_gradients(layers(layer(), nn.Linear(33, 33), nn.Tanh(), width=33), gpu)
    assert not refusals(made)


def test_of_many_rows_only_the_gradient_is_rough_at_length(made, gpu, monkeypatch):
    monkeypatch.setattr(recorded, "ROUGH_ROWS", 1)
    assert_same_gradients(layers(nn.Tanh()), gpu, tolerance=1e-2)
    assert (made["loss"].source.count(") add_product("), made["loss"].source.count(") mma(")) == (2, 3)


class Centred(nn.Module):
    def forward(self, x):
        return x - 1e-3 * x.mean(0)  # too slight for a comparison to notice


@pytest.mark.parametrize(("layer", "why"), [(Centred(), "rows depend"), (nn.BatchNorm1d(20), "batch_norm|writes to")])
def test_a_layer_that_mixes_rows_sees_them_all(layer, why, made, gpu):
    assert_same_gradients(layers(layer), gpu)
    assert any(each in refusals(made)["loss"] for each in why.split("|"))


def test_an_index_out_of_range_spoils_the_result(made, gpu):
    table = torch.arange(4.0).to(gpu)

    def look_up(index):
        return table[index]

    captured = capture(lambda index: in_tiles(look_up, index, size=8))
    assert captured(torch.arange(-4, 4).to(gpu)).tolist() == [0, 1, 2, 3] * 2
    assert captured(torch.arange(-3, 5).to(gpu)).isnan().any()


def test_what_a_graph_cannot_hold_gets_no_tiles(made, gpu):
    temperature = torch.ones(())
    captured, x = capture(lambda x: in_tiles(torch.div, x, temperature, size=8)), torch.ones(8).to(gpu)
    with pytest.warns(UserWarning, match="a tensor that is on cpu"):
        results = [captured(x)[0].item() for _ in range(4) if temperature.mul_(2)]
    assert results == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
    assert not made


SIZES = {"num_envs": 36, "rollout_steps": 4, "minibatch_size": 72, "epochs": 1, "steps": 288, "max_episode_steps": 3}


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", Boat, SIZES),
        pytest.param("ppo", Quadrotor, SIZES | {"layer_norm": True, "hidden": [24, 9]}, id="ppo_at_length"),
        pytest.param("es", Boat, {"max_episode_steps": 3, "greedy": False, "layer_norm": True}, id="es_at_length"),
    ],
)
def test_a_run_in_tiles_learns_what_the_cpu_does(algo, env, settings, made, gpu):
    assert_close(tiny.train(algo, env, device=gpu, **settings), tiny.train(algo, env, **settings))
    assert made and not refusals(made)


def test_a_run_that_draws_on_the_gpu_resumes_exactly(made, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_MANY", 1)
    run = tiny.start("ppo", Boat, out=tmp_path / "whole", checkpoint_every=1, device=gpu, **SIZES)
    next(run)
    shutil.copytree(tmp_path / "whole", tmp_path / "part")
    run.finish()
    tp.resume(tmp_path / "part", env=Boat)
    assert tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "part")) == []


@pytest.mark.parametrize("mirrored", [False, True])
def test_evolutions_noise_is_the_cpus(mirrored, gpu):
    noises = Noise([(3, 5), (2,)]), GpuNoise([(3, 5), (2,)], device=torch.device(gpu, 0))
    centre, weights = np.arange(17, dtype=np.float32), np.array([0.5, 0, -2])
    theirs, ours = (Population(centre, 0.1, noise, 2**62 + 3, 6, mirrored) for noise in noises)
    ours.noise.members(ours, members := torch.empty(6, 17, device=gpu))
    assert np.array_equal(members.cpu().numpy(), theirs[:])
    np.testing.assert_allclose(ours.combine(weights, mirrored), theirs.combine(weights, mirrored), rtol=1e-6)


@pytest.mark.parametrize("backward", [False, True])
def test_discounted_sums_are_the_cpus(backward, gpu):
    terms, discounts = np.random.default_rng(0).random((2, 11, 3))
    ours = discounted_sums(*(torch.tensor(x).to(gpu) for x in (terms, discounts)), terms[0], backward)
    np.testing.assert_allclose(ours.cpu().numpy(), discounted_sums(terms, discounts, terms[0], backward))


def test_a_crash_is_scaled_as_on_the_cpu(gpu):
    rewards = np.random.default_rng(0).random(500) * (np.arange(500) % 3 > 0) - 1e6 * (np.arange(500) % 100 == 7)
    scaled = []
    for x in rewards, torch.tensor(rewards).to(gpu):
        (conditioner := Conditioner(0.99)).update(x, x == x, [], True, 0.0)
        scaled.append(torch.as_tensor(conditioner(x)).cpu())
    assert scaled[0].min() > -1e3
    torch.testing.assert_close(*scaled)
