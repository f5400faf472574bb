import json
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import tropism as tp
from tropism.errors import UsageError
from tropism.learners.evolution.genome import Genome

ALGOS = ["es", "ars", "cem"]


def weights(algo="es", env="CartPole-v1", generations=3, **settings):
    with tp.Run(algo, env, eval_every=0, **settings) as run:
        for _ in range(generations):
            next(run)
    return run.policy.state_dict()


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


class Doors(gym.Env):
    """One step. Higher doors pay more, and the highest of all is masked."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": np.array([0, 1, 1, 0], np.int8)}

    def step(self, action):
        assert action in (1, 2)
        return np.zeros(1, np.float32), float(action), True, False, {"episode_metrics": {"door": action}}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("algo", ALGOS)
def test_the_defaults_balance_the_pole(algo, seed):
    run = tp.train(algo, "CartPole-v1", seed=seed, steps=1_000_000, eval_every=0, threads=1)
    assert tp.evaluate(run.policy, "CartPole-v1", episodes=100).mean_return >= 475


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_es_solves_the_delayed_cue_with_default_settings(core):
    run = tp.train("es", "tropism/DelayedCue-v0", core=core, stop_at=1, backend="sync")
    assert tp.evaluate(run.policy, "tropism/DelayedCue-v0", episodes=100).mean_return == 1


def test_es_learns_with_low_rank_noise_on_a_users_own_module():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    settings = {"noise_rank": 1, "num_envs": 32, "max_episode_steps": 100, "steps": 100_000}
    assert tp.train("es", "CartPole-v1", network=network, stop_at=95, **settings).eval_return >= 95


@pytest.mark.parametrize("greedy", [True, False])
def test_members_keep_to_the_mask_and_the_tasks_metrics_are_reported(greedy):
    with tp.Run("cem", Doors, steps=640, greedy=greedy) as run:
        first, *_, last = (report.metrics for report in run)
    assert first["door"] == first["return"] == first["population_mean"] < first["population_best"] == 2
    assert last["eval_return"] == 2


@pytest.mark.parametrize("algo", ALGOS)
def test_the_policy_is_the_mean_of_the_search_and_steps_are_live_ones(algo):
    with tp.Run(algo, "CartPole-v1", episodes_per_member=2) as run:
        report = next(run)
        np.testing.assert_array_equal(Genome(run.policy).read(), run._agent.learner.searcher.mean)
    assert report.metrics["episodes"] == 2 * run.settings.population
    assert report.steps == report.metrics["population_mean"] * report.metrics["episodes"]  # a point for each step
    assert run.policy.observer.normalizer.count == report.steps


def test_weights_do_not_depend_on_threads_or_workers():
    assert same(weights(population=100, threads=1), weights(population=100, threads=3))
    assert same(weights(greedy=False, backend="sync"), weights(greedy=False, backend="process", workers=3))


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_ready_vector_environment_is_learned_from(mode):
    with tp.Run("cem", gym.make_vec("CartPole-v1", 12, mode, max_episode_steps=50), population=30) as run:
        reports = [next(run) for _ in range(5)]
    assert reports[0].steps == round(30 * reports[0].metrics["population_mean"])
    assert reports[-1].metrics["population_mean"] > 1.5 * reports[0].metrics["population_mean"]


@pytest.mark.parametrize("settings", [{}, {"core": "gru", "greedy": False, "curiosity": "rnd"}])
@pytest.mark.parametrize("algo", ALGOS)
def test_a_resumed_run_equals_an_unbroken_one(algo, settings, tmp_path):
    settings = {"steps": 3000, "max_episode_steps": 30, "population": 16, "eval_every": 0, **settings}
    for report in tp.Run(algo, "CartPole-v1", out=tmp_path / "run", **settings):
        if report.steps > 1000:
            break
    resumed, unbroken = tp.resume(tmp_path / "run"), tp.train(algo, "CartPole-v1", **settings)
    assert same(resumed.policy.state_dict(), unbroken.policy.state_dict())


@pytest.mark.parametrize("algo", ALGOS)
def test_curiosity_changes_the_update_and_never_a_reported_return(algo):
    def first_generation(**settings):
        with tp.Run(algo, "MountainCar-v0", max_episode_steps=30, eval_every=0, **settings) as run:
            start = Genome(run.policy).read()
            return next(run).metrics, np.array_equal(Genome(run.policy).read(), start)

    (plain, plain_stayed), (curious, curious_stayed) = first_generation(), first_generation(curiosity="icm")
    assert plain_stayed  # nobody reaches the flag, so fitness is flat
    assert not curious_stayed
    assert curious["intrinsic_reward"] > 0
    assert all(curious[name] == plain[name] == -30 for name in ("return", "population_mean", "population_best"))
    assert first_generation(curiosity="icm", intrinsic_weight=0)[1]


def test_hiding_death_stops_a_bonus_from_paying_for_survival():
    def length_learned(hide_death):
        settings = {"curiosity": "rnd", "extrinsic_weight": 0, "max_episode_steps": 40, "hide_death": hide_death}
        with tp.Run("cem", "CartPole-v1", eval_every=0, **settings) as run:
            return [next(run) for _ in range(6)][-1].metrics["length"]

    assert length_learned(hide_death=True) < length_learned(hide_death=False)


def test_each_generation_can_be_kept_and_loaded(tmp_path):
    run = tp.Run("es", "CartPole-v1", steps=3000, out=tmp_path / "run", snapshots=True)
    kept = [Genome(run.policy).read() for _ in run]
    files = sorted((tmp_path / "run" / "snapshots").iterdir())
    np.testing.assert_array_equal([Genome(tp.load(file)).read() for file in files], kept)
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["generation"] for line in lines] == list(range(1, len(kept) + 1))


@pytest.mark.parametrize(("first", "second"), [("es", "ppo"), ("ppo", "es"), ("cem", "ars"), ("ppo", "cem")])
def test_one_learner_starts_from_anothers_policy(first, second, tmp_path):
    before = tp.train(first, "Pendulum-v1", steps=1, eval_every=0, out=tmp_path / "run").policy.state_dict()
    with tp.Run(second, "Pendulum-v1", init_from=tmp_path / "run", eval_every=0) as run:
        assert same(run.policy.state_dict(), before)
        next(run)
        assert not same(run.policy.state_dict(), before)


@pytest.mark.parametrize("backend", ["native", "sync"])
def test_memory_does_not_grow_as_population_times_parameters(backend):
    settings = {"hidden": (256, 256), "max_episode_steps": 2, "backend": backend, "threads": 2}
    weights(generations=1, population=2, **settings)  # loads the kernels
    tracemalloc.start()
    weights(generations=1, population=2000, **settings)  # 540 MB of weights
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        *[(algo, {"sigma": 0}, "sigma cannot be 0") for algo in ALGOS],
        *[(algo, {"population": 1}, "population cannot be 1") for algo in ALGOS],
        *[(algo, {"elite_fraction": fraction}, "elite") for algo in ("ars", "cem") for fraction in (0, 0.01)],
        ("es", {"population": 33}, "should be even"),
        ("es", {"critic": nn.Linear(4, 1)}, "no use for critic="),
        ("es", {"network": nn.Linear(4, 2).requires_grad_(False)}, "no trainable parameters"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(algo, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tp.Run(algo, "CartPole-v1", out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
