"""A graph gives what plain PyTorch gives, or else is not used."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tropism.capture import capture
from tropism.devices import running_on
from tropism.learners.optimizers import adam
from tropism.nets.lookup import Id, Lookup

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def rows(gpu):
    return torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0)).to(gpu)


class Learner:
    def __init__(self, network, zero_first):
        self.network, self.weight, self.zero_first = network, 1.0, zero_first
        self.optimizer = torch.optim.Adam(network.parameters(), 0.01)
        self.generator = torch.Generator("cuda" if network[0].weight.is_cuda else "cpu").manual_seed(1)

    def update(self, x, scale):
        if self.zero_first:
            self.optimizer.zero_grad()
        noise = torch.randn(x.shape, generator=self.generator, device=x.device)
        loss = self.weight * scale * torch.distributions.Normal(self.network(x + noise), x.exp()).log_prob(x).mean()
        loss.backward()
        self.optimizer.step()
        if not self.zero_first:
            self.optimizer.zero_grad()
        return loss.detach(), self.network(x).detach()


@pytest.mark.parametrize("zero_first", [False, True])
def test_it_follows_arguments_draws_schedules_and_variables(zero_first, rows, gpu):
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).to(gpu)
    plain, graphed = Learner(network, zero_first), Learner(copy.deepcopy(network), zero_first)
    update = capture(graphed.update)
    for n, x in enumerate(rows):
        for each in plain, graphed:
            each.optimizer.param_groups[0]["lr"], each.weight = 0.1 / (n + 1), 1.0 + (n > 3)
        for ours, theirs in zip(update(x, n + 0.5), plain.update(x, n + 0.5)):
            torch.testing.assert_close(ours.cpu(), theirs.cpu())
    assert update.taped


def test_arrays_reach_it_on_the_runs_gpu_and_its_writes_come_back(gpu):
    def double(x):
        return x.mul_(2).sum()

    x, captured = np.ones(3, np.float32), capture(double)
    with running_on(torch.device(gpu, 0)):
        totals = [captured(x) for _ in range(3)]
    assert [(total.device.type, total.item()) for total in totals] == [(gpu, 6), (gpu, 12), (gpu, 24)]
    assert captured.taped


ON_THE_CPU = torch.ones(())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x[x > 0].sum(), "waits for the GPU"),
        (lambda x: x + torch.arange(3).to(x.device), "waits for the GPU|between the CPU and the GPU"),
        (lambda x: x + torch.tensor([1.0, 2, 3], device=x.device), "waits for the GPU"),
        (lambda x: x * ON_THE_CPU, "a tensor that is on cpu"),
    ],
)
def test_what_a_graph_cannot_hold_runs_in_pytorch_and_its_line_is_named(function, cause, rows):
    captured = capture(function)
    with pytest.warns(UserWarning, match=rf"({cause}).*test_graphs.py, line"):
        results = [captured(x) for x in rows]
    assert all(torch.equal(result, function(x)) for result, x in zip(results, rows))


def lose_a_kernel(graph):
    del graph.work[:1]


def fail(graph):
    raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


@pytest.mark.parametrize(("fault", "cause"), [(lose_a_kernel, "did not give what PyTorch"), (fail, "previous error")])
def test_a_capture_that_goes_wrong_changes_no_result(fault, cause, rows, mock, monkeypatch):
    end, total = mock.CUDAGraph.capture_end, torch.full((5, 3), 100.0, device=rows.device)
    monkeypatch.setattr(mock.CUDAGraph, "capture_end", lambda graph: (end(graph), fault(graph)))
    captured = capture(lambda x: total.add_(x)[0].clone())
    with pytest.warns(UserWarning, match=cause):
        results = [captured(x) for x in rows]
    torch.testing.assert_close(torch.stack(results).cpu(), 100 + rows.cpu().cumsum(0)[:, 0])


def test_adam_is_the_cpus_with_tables_clipping_frozen_weights_and_nan(gpu):
    found, first = [], nn.Sequential(Lookup([Id("", 0, 0, 5, 1)], 1), nn.Linear(16, 2))
    for device in gpu, "cpu":
        network = copy.deepcopy(first).to(device)
        optimizer = adam(dict.fromkeys(network.parameters(), 0.1), 0.1, 0.5, 1e-5, [network[0]])
        for n, scale in enumerate([1.0, 100.0, np.nan, 0.01, 1.0]):
            network[1].bias.requires_grad_(n < 3)
            if device == gpu:  # as moving a module to the CPU and back does
                network[1].weight.grad.data = network[1].weight.grad.clone()
            optimizer.discard()
            optimizer.schedule(1 / (n + 1))
            (scale * network(torch.full((1, 1), float(n), device=device)).square().sum()).backward()
            optimizer.step()
        found.append([*(x.detach().cpu().numpy() for x in network.parameters()), *optimizer.state().values()])
    for pair in zip(*found):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)
