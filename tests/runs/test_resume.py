import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from torch import nn

import tropism as tp
from tests.runs import small
from tests.runs.small import ITERATION, same_weights
from tropism.errors import FormatError
from tropism.learners.ppo import PPO

LIMIT = 20
KILLED = {"iterations": 10, "checkpoint_every": 4 * ITERATION, "eval_every": 0, "max_episode_steps": LIMIT}
TASKS = {
    "native": {"env": "Pendulum-v1"},
    "python": {"env": "Pendulum-v1", "backend": "sync"},
    "mujoco": {"env": "HalfCheetah-v5"},
}
VICTIM = """
import os, signal, sys
from tests.runs import small
runs = [small.start(out=f"{sys.argv[1]}/{name}", **%r, **task) for name, task in %r.items()]
for run in runs * 7:
    next(run)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run of each task, killed after seven iterations of ten, and so three after its checkpoint."""
    folder = tmp_path_factory.mktemp("killed")
    victim = subprocess.run([sys.executable, "-c", VICTIM % (KILLED, TASKS), folder], cwd=Path(__file__).parents[2])
    assert victim.returncode == -signal.SIGKILL
    return folder


@pytest.mark.parametrize("name", TASKS)
def test_a_killed_run_ends_as_an_unbroken_one_and_redoes_only_what_followed_its_checkpoint(
    killed, name, tmp_path, monkeypatch
):
    whole = small.train(out=tmp_path, **KILLED, **TASKS[name])
    assert (whole.settings.backend == "native") == (name == "native")
    kind, taken = type(gym.make(TASKS[name]["env"]).unwrapped), []
    monkeypatch.setattr(kind, "step", lambda *args, step=kind.step: taken.append(1) or step(*args))

    run = tp.Run.resume(killed / name)
    replayed = len(taken)
    assert run.steps == 4 * ITERATION
    assert same_weights(run.finish().policy, whole.policy)
    assert small.reports(killed / name) == small.reports(tmp_path)
    if name != "native":
        assert replayed == 2 * (4 * ITERATION // 2 % LIMIT)  # the episode that each of two environments was in
        assert len(taken) - replayed == 6 * ITERATION


def crash(folder, iterations, **options):
    """Leave `folder` as a kill after some iterations would."""
    with small.start(out=folder.with_name("live"), **options) as run:
        for _ in range(iterations):
            next(run)
        shutil.copytree(run.out, folder)
    return folder


def events(folder):
    records = RawEventFileLoader(str(folder / "events.out.tfevents.tropism")).Load()
    found = [
        (e.step, value.tag, value.simple_value) for e in map(Event.FromString, records) for value in e.summary.value
    ]
    return [entry for entry in found if entry[1] != "train_seconds"]


BUSY = {"checkpoint_every": 2 * ITERATION, "eval_every": 1, "snapshots": True, "lr": 0.02}


@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_logs_and_the_best_policy_are_as_if_nothing_had_happened(tmp_path, iterations):
    folder, whole = crash(tmp_path / "run", iterations, **BUSY), tmp_path / "whole"
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 12')
    small.train(out=whole, **BUSY)
    tp.resume(folder)
    assert small.reports(folder) == small.reports(whole)
    assert events(folder) == events(whole) != []
    assert same_weights(tp.load(folder, best=True), tp.load(whole, best=True))


def test_what_followed_the_checkpoint_is_undone(tmp_path):
    folder = crash(tmp_path / "run", 3, **BUSY)
    shutil.copy(folder / "snapshots" / f"{3 * ITERATION:012d}.safetensors", folder / "best.safetensors")
    (folder / "policy.safetensors").unlink()
    tp.Run.resume(folder).close()
    assert len(small.reports(folder)) == len(list((folder / "snapshots").iterdir())) == 2
    assert tp.load(folder, best=True).notes["steps"] <= tp.load(folder).notes["steps"] == 2 * ITERATION


def test_lost_events_are_rebuilt_and_lost_metrics_are_reported(tmp_path):
    small.train(out=tmp_path)
    before = events(tmp_path)
    (tmp_path / "events.out.tfevents.tropism").unlink()
    tp.resume(tmp_path)
    assert events(tmp_path) == before
    (tmp_path / "metrics.jsonl").write_text('{"ste')
    with pytest.warns(UserWarning, match="will have a gap"):
        tp.resume(tmp_path, steps=7 * ITERATION)
    assert [row["steps"] for row in small.reports(tmp_path)] == [7 * ITERATION]


def test_a_later_horizon_stretches_the_schedule_and_is_saved(tmp_path, monkeypatch):
    step, seen = PPO.step, []
    monkeypatch.setattr(PPO, "step", lambda self, remaining: seen.append(remaining) or step(self, remaining))
    small.train(out=tmp_path, iterations=2)
    assert tp.resume(tmp_path).steps == 2 * ITERATION
    with tp.Run.resume(tmp_path, steps=8 * ITERATION) as run:
        next(run)
    assert tp.resume(tmp_path).steps == 8 * ITERATION
    assert seen == [1, 1 / 2, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]
    with pytest.raises(tp.UsageError, match="short of the saved horizon"):
        tp.resume(tmp_path, steps=ITERATION)


def test_a_run_that_met_its_mark_is_finished_until_a_later_horizon_drops_the_mark(tmp_path):
    small.train(out=tmp_path, stop_at=5, eval_every=1)
    assert tp.resume(tmp_path).steps == ITERATION
    run = tp.resume(tmp_path, steps=3 * ITERATION)
    assert (run.steps, run.settings.stop_at) == (3 * ITERATION, None)


def test_objects_must_be_handed_over_again(tmp_path):
    def make():
        return gym.make("CartPole-v1")

    run = small.train(make, out=tmp_path, encoder=nn.Linear(4, 6))
    with pytest.raises(tp.UsageError, match="env=, encoder="):
        tp.resume(tmp_path)
    with pytest.raises(tp.UsageError, match="started without critic="):
        tp.resume(tmp_path, env=make, encoder=nn.Linear(4, 6), critic=nn.Linear(4, 1))
    with pytest.raises(FormatError, match="does not fit"):
        tp.resume(tmp_path, env=make, encoder=nn.Linear(4, 7))
    assert same_weights(tp.resume(tmp_path, env=make, encoder=nn.Linear(4, 6)).policy, run.policy)


def test_rates_may_be_edited_but_not_what_shapes_the_state(tmp_path):
    config = small.train(out=tmp_path, lr=0.125).out / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.125", "lr: 1e-4"))
    assert tp.resume(tmp_path, threads=1).settings.lr == 1e-4
    with pytest.raises(tp.UsageError, match="keeps its settings"):
        tp.resume(tmp_path, num_envs=3)
    config.write_text(config.read_text().replace("num_envs: 2", "num_envs: 3"))
    with pytest.raises(FormatError, match="num_envs: 3, but the checkpoint was trained with 2"):
        tp.resume(tmp_path)


def test_a_config_that_was_cut_short_is_not_filled_in_with_defaults(tmp_path):
    config = small.train(out=tmp_path, lr=0.125).out / "config.yaml"
    config.write_text(config.read_text().partition("\nlr:")[0])
    with pytest.raises(FormatError, match="cut short"):
        tp.resume(tmp_path)


def test_a_lost_checkpoint_never_costs_the_trained_policy(tmp_path):
    run = small.train(out=tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(tp.UsageError, match="init_from"):
        tp.resume(tmp_path)
    assert same_weights(tp.load(tmp_path), run.policy)


def test_a_folder_with_no_run_is_refused_and_left_alone(tmp_path):
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(tp.UsageError, match="no run to resume"):
            tp.resume(path)
    assert not list(tmp_path.iterdir())


def test_another_network_is_said_not_to_be_the_saved_one(tmp_path):
    class Own(nn.Linear):
        def __init__(self, wrap):
            super().__init__(4, 2)
            self.wrap = wrap

        def forward(self, obs):
            return (self.wrap(super().forward(obs)),)

    small.train(out=tmp_path, network=Own(lambda logits: torch.distributions.Categorical(logits=logits)))
    wider = Own(lambda logits: torch.distributions.Categorical(logits=logits))
    wider.extra = nn.Linear(1, 1)
    for reopen in tp.load, tp.resume:
        for other in Own(lambda logits: logits), wider:
            with pytest.raises(tp.TropismError, match=r"^This is not the network that was saved"):
                reopen(tmp_path, network=other)
