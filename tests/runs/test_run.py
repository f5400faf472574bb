import json
import math
import os
import signal
import threading
from itertools import islice
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from threadpoolctl import threadpool_info
from torch import nn

import tropism as tp
from tests.runs import small
from tests.runs.small import ITERATION, same_weights
from tropism.errors import RunError
from tropism.learners.ppo import PPO
from tropism.runs.counters import RunCounters
from tropism.settings import Settings


def dropout_encoder():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Tanh())


def test_steps_round_up_to_a_whole_iteration_and_nothing_is_written_or_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reports = list(small.start(steps=2 * ITERATION + 1))
    assert [report.steps for report in reports] == [ITERATION, 2 * ITERATION, 3 * ITERATION]
    assert all({"return", "length", "episodes"} <= report.metrics.keys() for report in reports)
    assert 0 < reports[0].train_seconds < reports[-1].train_seconds
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")


def test_the_folder_holds_the_run(tmp_path):
    run = small.train("Pendulum-v1", out=tmp_path)
    names = {"config.yaml", "metrics.jsonl", "policy.safetensors", "best.safetensors", "checkpoint.safetensors"}
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == names | {"events.out.tfevents.tropism"}
    assert same_weights(tp.load(tmp_path), run.policy)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert (rows[-1]["steps"], rows[-1]["train_seconds"]) == (run.steps, run.train_seconds)
    assert "return" not in rows[-1]  # no episode has ended yet


def test_a_run_is_never_overwritten(tmp_path):
    small.train(out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(tp.UsageError, match="already holds a run"):
        small.start(out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Broken(gym.Wrapper):
    def step(self, action):
        raise KeyError("my mistake")


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 99},
        {"env": "Nothing-v0"},
        {"env": lambda: Broken(gym.make("CartPole-v1"))},
        {"stop_at": 1, "eval_every": 0},
        {"device": "abacus"},
        {"encoder": nn.Linear},
        {"optimizer": torch.optim.SGD([nn.Parameter(torch.zeros(1))])},
        {"eval_env": "Pendulum-v1"},
        {"init_from": "nowhere"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_run_that_cannot_start_leaves_no_folder(tmp_path, options):
    with pytest.raises(tp.TropismError):
        small.train(out=tmp_path / "deep" / "run", **options)
    assert not list(tmp_path.iterdir())


def test_breaking_out_saves_and_iterating_again_goes_on(tmp_path):
    run = small.start(out=tmp_path / "run")
    for report in run:
        if report.steps == 2 * ITERATION:
            break
    assert same_weights(tp.load(tmp_path / "run"), run.policy)
    assert [report.steps for report in run] == [n * ITERATION for n in (3, 4, 5, 6)]
    assert same_weights(run.policy, small.train(out=tmp_path / "whole").policy)
    assert small.reports(tmp_path / "run") == small.reports(tmp_path / "whole")


def test_checkpoints_follow_the_clock_unless_steps_are_given(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("tropism.runs.saver.time", SimpleNamespace(monotonic=lambda: now[0]))
    for every, expected in {None: [0, 0, 0, 4, 4], 2 * ITERATION: [0, 2, 2, 4, 4], 0: [0] * 5}.items():
        run, saved = small.start(out=tmp_path / str(every), checkpoint_every=every), []
        for _ in islice(run, 5):
            policy = run.out / "policy.safetensors"
            saved.append(tp.load(policy).notes["steps"] // ITERATION if policy.exists() else 0)
            now[0] += 25
        assert saved == expected


def test_closing_saves_and_leaves_a_usable_policy(tmp_path):
    with small.start(out=tmp_path) as run:
        next(run)
    assert run.policy.act([0.0] * 4)[0] in (0, 1)
    assert same_weights(tp.load(tmp_path), run.policy)
    with pytest.raises(tp.UsageError, match="closed"):
        next(run)


def test_one_run_at_a_time_uses_a_folder(tmp_path):
    run = small.start(out=tmp_path)
    for _ in run:
        with pytest.raises(tp.UsageError, match="Another run is using"):
            tp.resume(tmp_path)
        break
    tp.resume(tmp_path)
    with pytest.raises(tp.UsageError, match="has gone on elsewhere"):
        next(run)
    assert len(small.reports(tmp_path)) == 6


def test_the_loop_body_and_evaluation_cannot_change_training():
    alone = small.train(encoder=dropout_encoder(), eval_every=0)
    run = small.start(encoder=dropout_encoder(), eval_every=ITERATION)
    with torch.no_grad():
        for report in run:
            torch.manual_seed(report.steps)
            run.policy.act([0.0] * 4, greedy=False)
            tp.evaluate(run.policy, "CartPole-v1", episodes=1, greedy=False)
    assert same_weights(run.policy, alone.policy)


def test_a_run_leaves_the_process_as_it_found_it():
    def process():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        pools = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return torch.get_rng_state().tolist(), torch.get_num_threads(), pools, handlers

    small.train(iterations=1)  # loads every library
    encoder, before = dropout_encoder(), process()
    for _ in small.start(encoder=encoder, threads=torch.get_num_threads() + 1, iterations=2):
        assert process() == before
    assert process() == before


def test_the_users_modules_are_trained_in_place():
    encoder = dropout_encoder()
    run = small.train(encoder=encoder)
    assert run.fused
    assert encoder in run.policy.modules()
    assert not same_weights(encoder, dropout_encoder())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_iteration_and_saves(tmp_path, monkeypatch, number):
    step, calls = PPO.step, []

    def signalled(self, remaining):
        calls.append(remaining)
        if len(calls) == 3:
            os.kill(os.getpid(), number)
        return step(self, remaining)

    monkeypatch.setattr(PPO, "step", signalled)
    with pytest.raises(KeyboardInterrupt):
        small.train(out=tmp_path)
    assert tp.load(tmp_path).notes["steps"] == 3 * ITERATION
    assert same_weights(tp.resume(tmp_path).policy, small.train().policy)


def test_a_run_works_outside_the_main_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(small.train()))
    thread.start()
    thread.join()
    assert same_weights(runs[0].policy, small.train().policy)


@pytest.mark.parametrize("spoil", ["weights", "metrics"])
def test_divergence_stops_the_run_before_anything_is_saved(tmp_path, monkeypatch, spoil):
    run = small.start(out=tmp_path, checkpoint_every=1, eval_every=1)
    next(run)
    before, step = {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != ".lock"}, PPO.step

    def diverging(self, remaining):
        iteration = step(self, remaining)
        if spoil == "weights":
            next(self.policy.parameters()).detach().fill_(math.nan)
        return iteration._replace(metrics={"value_loss": math.inf}) if spoil == "metrics" else iteration

    monkeypatch.setattr(PPO, "step", diverging)
    with pytest.raises(RunError, match=f"diverged after {ITERATION} steps"):
        run.finish()
    assert {path: path.read_bytes() for path in before} == before


def test_stop_at_ends_the_run_at_the_first_evaluation_that_reaches_it():
    run = small.train(stop_at=5, eval_every=2 * ITERATION)
    assert run.finished and run.steps == 2 * ITERATION and run.eval_return >= 5


def test_best_is_the_policy_of_the_highest_evaluation(tmp_path):
    small.train(out=tmp_path, iterations=12, eval_every=1, snapshots=True, lr=0.02)
    best = max(reversed(small.reports(tmp_path)), key=lambda row: row["eval_return"])
    snapshots = sorted((tmp_path / "snapshots").iterdir())
    assert [int(path.stem) for path in snapshots] == [row["steps"] for row in small.reports(tmp_path)]
    assert same_weights(tp.load(tmp_path, best=True), tp.load(snapshots[best["steps"] // ITERATION - 1]))


def evaluations(**settings):
    settings, counters, found = Settings(**settings), RunCounters(), []
    for counters.steps in range(100, settings.steps + 1, 100):
        if counters.evaluation_is_due(settings, settings.steps):
            counters.evaluated_at = counters.steps
            found.append(counters.steps)
    return found


def test_evaluations_follow_the_steps_and_include_a_final_one():
    assert evaluations(steps=1000, eval_every=300) == [300, 600, 900, 1000]
    assert evaluations(steps=1000, eval_every=0) == []
    assert evaluations(steps=100_000) == list(range(10_000, 100_001, 10_000))


def test_with_a_mark_little_training_passes_between_evaluations():
    found = evaluations(steps=100_000, stop_at=1)
    assert len(found) < 50
    assert all(later - earlier <= max(1000, 0.1 * earlier) + 100 for earlier, later in zip([0, *found], found))


class Scored(gym.Wrapper):
    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"episode_metrics": {"score": 3.0, "return": -1.0, "steps": -1.0}}


def test_a_tasks_own_metrics_are_reported_and_displace_none_of_the_runs(tmp_path):
    small.train(lambda: Scored(gym.make("CartPole-v1", max_episode_steps=4)), out=tmp_path)
    last = small.reports(tmp_path)[-1]
    assert (last["score"], last["eval_score"], last["return"], last["eval_return"]) == (3, 3, 4, 4)
    assert (last["steps"], last["length"], last["episodes"]) == (6 * ITERATION, 4, 6 * ITERATION / 4)


def test_a_vector_environment_sets_the_size_and_is_evaluated_on_eval_env(tmp_path):
    def vector():
        return gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")

    options = {"steps": 100, "rollout_steps": 16, "minibatch_size": 16}
    assert tp.train("ppo", vector(), **options).eval_return is None
    with pytest.raises(tp.UsageError, match="eval_env"):
        tp.Run("ppo", vector(), stop_at=100)
    run = tp.train("ppo", vector(), eval_env="CartPole-v1", out=tmp_path, **options)
    assert run.settings.num_envs == 3 and run.eval_return > 0
    assert tp.resume(tmp_path, steps=300, env=vector(), eval_env="CartPole-v1").steps >= 300


def test_init_from_brings_the_architecture_and_the_weights(tmp_path):
    first = small.train(out=tmp_path / "first", hidden=(5, 3), activation="relu")
    second = tp.Run("a2c", "CartPole-v1", init_from=tmp_path / "first", out=tmp_path / "second", steps=64)
    assert same_weights(second.policy, first.policy)
    second.finish()
    with pytest.raises(tp.UsageError, match="hidden"):
        tp.Run("ppo", "CartPole-v1", init_from=tmp_path / "first", hidden=(4,))
    with pytest.raises(tp.UsageError, match="Acrobot"):
        tp.Run("ppo", "Acrobot-v1", init_from=tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "gone")
    assert tp.resume(tmp_path / "second", steps=second.steps + 1).steps > second.steps
