import os
import signal
import warnings
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import tropism as tp
from tests.envs import pitfalls
from tests.envs.pitfalls import (
    Counted,
    Curriculum,
    Five,
    LateFraction,
    LateMasks,
    MasksByMethod,
    Reporting,
    SharedClock,
    SharedDefault,
)
from tropism.envs.check import check
from tropism.envs.outside import first_change, snapshot
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.settings import Settings

SHORT = {"num_envs": 2, "rollout_steps": 20, "steps": 80, "eval_every": 0, "fused": False}
WORKERS = {"backend": "process", "workers": 1}


def vector(make, kind=gym.vector.SyncVectorEnv):
    return kind([make, make])


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (LateFraction, {}),
        (partial(LateFraction, nested=True), WORKERS),
        (partial(LateFraction, shape=(36, 36, 3)), {"action_repeat": 2}),
    ],
)
def test_training_refuses_a_value_that_the_dtype_cannot_hold(env, settings):
    with pytest.raises(UsageError, match=r"0\.5, which its space's dtype, uint8, cannot hold"):
        tp.train("ppo", env, **SHORT, **settings)


@pytest.mark.parametrize(
    ("env", "settings", "suspect"),
    [(SharedDefault, {}, "visited"), (SharedClock, WORKERS, "CLOCK"), (vector(SharedDefault), {}, "visited")],
)
def test_training_stops_at_copies_that_share_state(env, settings, suspect):
    with pytest.raises(tp.TropismError, match=f"share state.*{suspect}"):
        tp.train("ppo", env, **SHORT, **settings)


def test_a_shared_counter_is_no_fault_and_sees_no_extra_steps(monkeypatch):
    monkeypatch.setattr(Counted, "steps", 0)
    assert warnings_of(lambda: tp.train("ppo", Counted, **SHORT)) == []
    assert Counted.steps == SHORT["steps"]
    monkeypatch.setattr("tropism.workers.process.Worker", None)  # a later run does not pay for the experiment again
    assert tp.train("ppo", Counted, **SHORT).finished


@pytest.mark.parametrize(("env", "shares"), [(SharedDefault, True), (SharedClock, True), (Counted, False)])
def test_check_finds_shared_state(env, shares):
    errors = [f.text for f in check(Task(env, Settings()), steps=50).findings if f.level == "error"]
    assert ["share state" in text for text in errors] == [True] * shares


@pytest.mark.parametrize("state", [torch.zeros(3), bytearray(3)])
def test_a_change_inside_a_tensor_or_a_buffer_is_seen(state):
    before = snapshot([("state", state)])
    state[1] += 1
    assert first_change(before, snapshot([("state", state)])) == "state"


def test_values_that_cannot_be_summed_are_passed_over():
    odd = [torch.Tensor, torch.zeros(2, device="meta"), torch.eye(2).to_sparse(), torch.nn.UninitializedParameter()]
    assert first_change(snapshot([("odd", odd)]), snapshot([("odd", odd)])) is None


def test_a_change_that_workers_cannot_follow_stops_the_run_until_it_is_undone(monkeypatch):
    run = tp.Run("ppo", Curriculum, **SHORT | WORKERS | {"steps": 200, "eval_every": 40, "eval_episodes": 1})
    assert warnings_of(lambda: (next(run), next(run))) == []  # evaluation moves the counter in this process
    monkeypatch.setattr(pitfalls, "BONUS", 1.0)
    with pytest.raises(UsageError, match=r"`BONUS` has changed.*set_env"):
        next(run)
    monkeypatch.undo()
    assert run.finish().steps == 200


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: gym.wrappers.TimeLimit(MasksByMethod(), 9), {}),
        (MasksByMethod, WORKERS),
        (vector(MasksByMethod), {}),
        (gym.wrappers.vector.ClipReward(vector(MasksByMethod), 0, 1), {}),
    ],
)
def test_an_action_masks_method_is_obeyed(env, settings):
    assert tp.train("ppo", env, **SHORT, **settings).policy.notes["masked"]


def test_a_task_knows_whether_it_has_masks():
    sources = (MasksByMethod, "Taxi-v4", Five, "CartPole-v1")
    assert [Task(source, Settings()).masked for source in sources] == [True, True, False, False]
    diagnosis = check(Task(MasksByMethod, Settings()), steps=50)
    assert diagnosis.masked and diagnosis.findings == []


def test_only_training_notes_masks_that_come_late():
    assert tp.train("ppo", LateMasks, **SHORT).policy.notes["masked"]
    policy = tp.train("ppo", Five, **SHORT).policy
    tp.evaluate(policy, LateMasks, episodes=1)
    assert not policy.notes.get("masked")


def test_a_missing_flag_is_a_failure_and_no_metric_is_overwritten():
    *_, report = run = tp.Run("ppo", Reporting, **SHORT | {"steps": 200})
    metrics = report.metrics
    assert 0 < metrics["solved"] == metrics["return"] < 1
    assert [metrics[f"task_{name}"] for name in ("value", "length", "steps", "eval_return")] == [7, 8, 9, 10]
    assert metrics["length"] == 5 and metrics["value"] != 7 and "eval_return" not in metrics
    result = tp.evaluate(run.policy, Reporting, episodes=20)
    assert 0 < result.metrics["solved"] == result.mean_return < 1


def test_other_settings_build_no_environment_unless_they_change_it():
    built = []

    def make():
        built.append(None)
        return Five()

    task = Task(make, Settings())
    assert task.with_settings(make, Settings(num_envs=3)).settings.num_envs == 3 and len(built) == 1
    assert task.with_settings(make, Settings(max_episode_steps=2)).max_episode_steps == 2


def test_workers_outlive_a_hang_up():
    with closing(Task(Five, Settings(**WORKERS)).open(1)) as batch:
        os.kill(batch.workers[0].process.pid, signal.SIGHUP)
        assert batch.reset(np.array([0]), np.array([0]))["obs"].shape == (1, 1)
