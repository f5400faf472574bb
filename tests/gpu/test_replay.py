"""The replay's observations on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.conformance import cases, tiny
from tests.conformance.puzzle import Puzzle
from tropism.experience import gpu_replay
from tropism.experience.collector import Collector
from tropism.experience.gpu_replay import GpuReplay
from tropism.experience.replay import PLACE, Replay
from tropism.fused import FusedObserver


def puzzle(observations):
    return partial(Puzzle, cases.OBSERVATIONS[observations], cases.ACTIONS["masked Discrete"], masked=True)


@pytest.mark.parametrize(("observations", "capacity"), [("nested", 9), ("image", 1000)])
def test_it_gives_what_the_host_has_as_the_ring_grows_and_wraps(observations, capacity, gpu, monkeypatch):
    monkeypatch.setattr(gpu_replay, "_BYTES_AT_ONCE", 2000)
    with tiny.start("dqn", puzzle(observations)) as run:
        policy, collector = run.policy, Collector(run._task, run.policy, 3, seed=0, fused=True)
    host, replay, rng = FusedObserver(policy.observer), Replay(policy, capacity, 3, 1, True), np.random.default_rng(0)
    rollouts = [collector.collect(steps) for steps in (2, 1, 3, 1, 12, 2, 1, 1)]
    policy.update_statistics(rollouts[4])
    on_gpu = GpuReplay(replay, policy.to(gpu).observer, policy.device)
    for number, rollout in enumerate(rollouts):
        if number == 6:
            replay.abandon_episodes()
        replay.add(rollout)
        windows = replay.transitions(rng, 40, 2)
        found = on_gpu.prepared(windows.inputs.obs)
        expected = host.prepared(replay.observations(windows.inputs.obs[PLACE]))
        assert found.keys() == expected.keys() and bool(on_gpu._bytes) == (number > 0)
        for path, leaf in found.items():
            np.testing.assert_allclose(leaf.cpu().numpy(), expected[path], rtol=1e-6, atol=1e-6)


def test_a_gpu_with_no_room_for_it_gives_the_same_run_and_a_finished_run_holds_none(gpu, monkeypatch):
    def is_held(run):
        return bool(run._agent.learner.loop.preparer._bytes)

    runs = [tiny.start("dqn", puzzle("Box"), device=gpu, steps=40) for _ in range(2)]
    assert sum(is_held(runs[0]) for _ in runs[0]) and not is_held(runs[0])
    monkeypatch.setattr(torch.get_device_module(gpu), "mem_get_info", lambda device: (100, 100))
    assert not any(is_held(runs[1]) for _ in runs[1])
    assert tiny.differences(*(tiny.weights(run.policy.cpu()) for run in runs)) == []
