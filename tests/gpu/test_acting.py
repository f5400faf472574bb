"""A network on a GPU, and environments on the CPU."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle
from tropism.capture import Pace
from tropism.experience.overlap import Overlap

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PUZZLE = partial(Puzzle, cases.OBSERVATIONS["Box"], cases.ACTIONS["masked Discrete"], masked=True)
WORKERS = {"backend": "process", "workers": 2, "num_envs": 5}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn(self.in_features, device=x.device))


def rollouts(env, overlaps, monkeypatch, **settings):
    """Two in a row, with the collector's state after them. And how many were taken by halves."""
    calls, by_halves = [], Overlap._by_halves
    with monkeypatch.context() as patch:
        patch.setattr(Pace, "shares", lambda _: overlaps)
        patch.setattr(Overlap, "_by_halves", lambda *args: calls.append(1) or by_halves(*args))
        with tiny.start("ppo", env, **settings) as run, run._agent._sandbox.entered(threads=1):
            collector = run._agent.learner.collector
            found = [vars(collector.collect(9)) for _ in range(2)]
            assert found[0]["episodes"]
            return [*found, collector.state()], len(calls)


def test_stepping_by_halves_gives_the_same_rollouts(gpu, monkeypatch):
    settings = WORKERS | {"device": gpu, "core": "gru", "activation": "silu"}  # kernels cannot act for it
    (whole, none), (halves, both) = (rollouts(PUZZLE, each, monkeypatch, **settings) for each in (False, True))
    assert (none, both) == (0, 2)
    assert tiny.differences(whole, halves) == []


def test_atari_steps_by_halves_at_length(gpu, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setattr("tropism.envs.backends.ale.cores", lambda: 2)
    settings = {"device": gpu, "num_envs": 3, "max_episode_steps": 4}
    (whole, _), (halves, both) = (rollouts("ALE/Pong-v5", each, monkeypatch, **settings) for each in (False, True))
    assert both == 2 and tiny.differences(whole, halves) == []


def test_a_network_that_draws_as_it_acts_is_not_stepped_by_halves_at_length(gpu, monkeypatch):
    assert (
        rollouts("CartPole-v1", True, monkeypatch, device=gpu, network=Noisy(4, 2), max_episode_steps=5, **WORKERS)[1]
        == 0
    )


@pytest.mark.parametrize(("hidden", "is_in_kernels"), [((8,), True), ((600, 600), False)])
def test_kernels_act_for_a_small_network(hidden, is_in_kernels, gpu):
    with tiny.start("ppo", PUZZLE, device=gpu, hidden=hidden) as run:
        actor = run._agent.learner.collector._actor
        with actor.acting():
            assert (actor.player is not None) == is_in_kernels
