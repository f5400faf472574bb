"""What a project needs of a run: its own metrics, the history, values, and starting afresh."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tropism as tp
from tests.conformance import tiny
from tests.probes import Probe
from tropism.cli.main import main


def logging(run):
    for report in run:
        run.log(difficulty=report.steps / 16, loss_scale=torch.tensor(2))
    return run


def untimed(history):
    return [{name: value for name, value in row.items() if name != "train_seconds"} for row in history]


def test_what_is_logged_joins_its_report_everywhere(tmp_path):
    kept, unkept = (logging(tiny.start("ppo", "CartPole-v1", out=out)) for out in (tmp_path, None))
    assert untimed(kept.history) == untimed(unkept.history)
    assert [(row["steps"], row["difficulty"], "kl" in row) for row in kept.history] == [
        (16 * n, n, True) for n in (1, 2, 3, 4)
    ]
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["difficulty"] for line in lines if "difficulty" in line] == [1, 2, 3, 4]
    assert [event.value for event in EventAccumulator(str(tmp_path)).Reload().Scalars("difficulty")] == [1, 2, 3, 4]
    assert main(["report", str(tmp_path), "--no-clips"]) == 0


def test_a_resumed_run_has_logged_each_value_once(tmp_path):
    whole = tiny.start("ppo", "CartPole-v1", out=tmp_path / "whole", checkpoint_every=32)
    for report in whole:
        whole.log(difficulty=report.steps / 16, loss_scale=2)
        if report.steps == 48:  # as a kill would leave it
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")
    assert untimed(logging(tp.Run.resume(tmp_path / "killed")).history) == untimed(whole.history)
    assert tp.resume(tmp_path / "whole", steps=80).history[3]["difficulty"] == 4


@pytest.mark.parametrize("values", [{"steps": 1}, {"kl": 1}, {"eval_return": 1}, {"level": "hard"}, {"level": [1, 2]}])
def test_a_name_that_is_taken_or_a_value_that_is_no_number_is_refused(values):
    with pytest.raises(tp.UsageError, match=next(iter(values))):
        tiny.train("ppo", "CartPole-v1").log(**values)


class Pays(Probe):
    def pay(self, t, action):
        return 300.0


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"steps": 2400, "num_envs": 2, "rollout_steps": 8}),
        ("ppo", {"steps": 2400, "num_envs": 2, "rollout_steps": 8, "core": "gru", "core_size": 4}),
        ("sac", {"steps": 1000, "warmup_steps": 50, "tau": 0.2, "minibatch_size": 32, "extrinsic_weight": 2.0}),
    ],
    ids=str,
)
def test_a_value_is_in_the_environments_units(algo, settings):
    env = partial(Pays, length=5, ending="truncated", action_space=Box(-1, 1, (1,)))
    run = tp.train(algo, env, gamma=0.8, hidden=(8,), lr=0.02, eval_every=0, **settings)
    assert run.value(np.zeros(2)) == pytest.approx(1500, rel=0.05)


def test_a_learner_with_no_critic_gives_no_value():
    with pytest.raises(tp.UsageError, match="es has no critic"):
        tiny.train("es", "CartPole-v1").value(np.zeros(4))


def test_overwrite_replaces_a_run_but_never_a_live_one_nor_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with tiny.start("ppo", "CartPole-v1", out=tmp_path, snapshots=True) as live:
        next(live)
        with pytest.raises(tp.UsageError, match="Another run is using"):
            tiny.start("a2c", "CartPole-v1", out=tmp_path, overwrite=True)
        live.finish()
    with pytest.raises(tp.UsageError, match="lr"):
        tiny.start("a2c", "CartPole-v1", out=tmp_path, overwrite=True, lr=-1)
    assert tp.load(tmp_path).notes["algo"] == "ppo"
    run = tiny.train("a2c", "CartPole-v1", out=tmp_path, overwrite=True, steps=16)
    assert (tp.load(tmp_path).notes["algo"], len(run.history)) == ("a2c", 1)
    assert (tmp_path / "notes.txt").exists() and not list(tmp_path.glob("snapshots/*"))


def test_an_overwritten_run_is_kept_until_the_new_one_has_a_checkpoint(tmp_path):
    class Broken(Probe):
        def pay(self, t, action):
            raise OSError("the rig is off")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"}

    tiny.train("ppo", Probe, out=tmp_path, snapshots=True)
    before = files()
    tiny.start("a2c", Probe, out=tmp_path, overwrite=True).close()
    with pytest.raises(tp.TropismError, match="the rig is off"):
        tiny.train("ppo", Broken, out=tmp_path, overwrite=True)
    assert files() == before
    tiny.train("ppo", Probe, out=tmp_path, init_from=tmp_path, overwrite=True)
    assert not (tmp_path / ".replaced").exists()


def test_overwrite_spares_a_config_that_is_not_a_runs(tmp_path):
    (tmp_path / "config.yaml").write_text("db: 1")
    with pytest.raises(tp.UsageError, match="is not a run's"):
        tiny.start("ppo", Probe, out=tmp_path, overwrite=True)
    assert (tmp_path / "config.yaml").read_text() == "db: 1"


def test_a_notebook_shows_the_curve():
    with tiny.start("ppo", "CartPole-v1", max_episode_steps=5) as run:
        assert "<img" not in run._repr_html_()
        assert '<img alt="Return against steps" src="data:image/png' in run.finish()._repr_html_()
