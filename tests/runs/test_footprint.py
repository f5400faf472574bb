"""Runs that cannot fit are refused before they allocate, and those that can are trained and resumed."""

import tracemalloc
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box

import tropism as tp
from tests.conformance import tiny
from tests.runs.test_edits import Idler
from tropism.search import ARS, CEM, ES

HUGE = 10**12


class Wide(gym.Env):
    action_space = Box(-1, 1, (1,))

    def __init__(self, size=10_000, length=50):
        self.observation_space, self.length = Box(-1, 1, (size,)), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.random(self.observation_space.shape, np.float32)

    def step(self, action):
        self.age += 1
        return self.observe(), float(action[0]), self.age == self.length, False, {}


@pytest.fixture
def free(monkeypatch):
    """Sets the bytes that the machine has free: a gigabyte, to begin with."""
    memory = SimpleNamespace(available=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    return memory


@pytest.mark.parametrize(
    ("algo", "name", "others"),
    [
        *((algo, name, {}) for algo in ("ppo", "sac", "es", Idler) for name in ("hidden", "eval_episodes", "threads")),
        *((algo, "core_size", {"core": "gru"}) for algo in ("a2c", "sac", "cem", Idler)),
        *((algo, name, {}) for algo in tiny.GRADIENT for name in ("num_envs", "rollout_steps", "critic_hidden")),
        *((algo, name, {}) for algo in tiny.EVOLUTION for name in ("population", "episodes_per_member")),
        *(("ppo", "curiosity_features", {"curiosity": method}) for method in ("icm", "rnd", "e3b")),
        (Idler, "num_envs", {}),
        ("sac", "minibatch_size", {}),
        ("sac", "replay_size", {"steps": HUGE}),
        ("ppo", "workers", {"backend": "process", "num_envs": 1000}),
    ],
)
def test_an_absurd_size_is_refused_by_name_with_what_it_needs(algo, name, others, free, tmp_path):
    with pytest.raises(tp.UsageError, match=rf"With {name}=.* needs [\d,.]+ GB.* 1.0 GB is free.*Lower {name}"):
        tp.Run(algo, "Pendulum-v1", out=tmp_path / "run", **{name: HUGE}, **others)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"minibatch_size": HUGE, "core_size": HUGE, "curiosity_features": HUGE, "eval_episodes": HUGE}),
        ("sac", {"replay_size": 10**30, "n_step": 10**30}),
        ("sac", {"core": "rnn", "sequence_length": 10**30, "burn_in": 10**30}),
        ("es", {"noise_rank": HUGE, "num_envs": HUGE, "workers": HUGE}),
    ],
)
def test_a_size_that_costs_nothing_is_not_refused(algo, settings, free):
    assert tiny.train(algo, "Pendulum-v1", max_episode_steps=5, **settings).finished


@pytest.mark.parametrize("searcher", [ES, ARS, CEM])
def test_a_searcher_refuses_an_absurd_population(searcher, free):
    with pytest.raises(tp.UsageError, match=r"population=1,000,000,000,000.* GB"):
        searcher(np.zeros(3), population=HUGE)


def test_cma_refuses_an_absurd_population_or_covariance(free):
    with pytest.raises(tp.UsageError, match=r"population=.* GB"):
        tp.maximize(np.sum, np.zeros(3), "cma", population=HUGE, evaluations=2 * HUGE)
    with pytest.raises(tp.UsageError, match=r"1,000,000 numbers in x0.* GB"):
        tp.maximize(np.sum, np.zeros(10**6), "cma")


def test_the_replay_is_sized_by_the_horizon(free, tmp_path):
    assert tiny.train("sac", Wide, out=tmp_path, replay_size=10**6).finished
    before = (tmp_path / "config.yaml").read_text()
    with pytest.raises(tp.UsageError, match=r"replay_size=1,000,000.* 40.\d GB.*fewer steps"):
        tp.resume(tmp_path, env=Wide, steps=10**6)
    assert (tmp_path / "config.yaml").read_text() == before


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize("settings", [{"n_step": 3}, {"core": "gru", "replay_size": 100}])
def test_a_later_horizon_and_scarce_memory_change_no_result(length, settings, free, tmp_path):
    env, settings = partial(Wide, 3, length), {"replay_size": 10**6, "lr_schedule": "constant"} | settings
    tiny.train("sac", env, out=tmp_path / "whole", steps=160, **settings)
    free.available = 0  # so that the replay gets no spare rows, and has to grow
    tiny.train("sac", env, out=tmp_path / "parts", steps=40, **settings)
    tp.resume(tmp_path / "parts", env=env, steps=160)
    assert not tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "parts"))


def test_saving_and_resuming_hold_no_second_copy_of_the_replay(tmp_path):
    settings = {"steps": 3000, "replay_size": 2500, "warmup_steps": 10**6, "rollout_steps": 50}
    run = tiny.start("sac", Wide, out=tmp_path, **settings)
    while run.steps < 2600:
        next(run)
    replay, peaks = 2500 * 40_000, []
    for action in run.close, lambda: tp.Run.resume(tmp_path, env=Wide).close():
        tracemalloc.start()
        try:
            action()
            peaks.append(tracemalloc.get_traced_memory()[1] / replay)
        finally:
            tracemalloc.stop()
    assert peaks[0] < 0.2 and 1 < peaks[1] < 1.5
    (tmp_path / "checkpoint.safetensors").unlink()


@pytest.mark.parametrize("name", ["frame_stack", "image_size"])
def test_absurd_pictures_are_refused_before_an_environment_is_made(name, free):
    def env():
        wide = Wide()
        wide.observation_space = Box(0, 255, (40, 40, 3), np.uint8)
        return wide

    with pytest.raises(tp.UsageError, match=rf"With {name}=.* GB.*Lower {name}"):
        tp.Run("ppo", env, **{name: 10**9})
