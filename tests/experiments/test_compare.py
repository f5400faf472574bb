import csv

import psutil
import pytest

import tropism as tp
from tests.experiments.chores import DIAL
from tests.runs import small
from tropism.cli.main import main
from tropism.experiments import compare as comparing
from tropism.experiments.compare import locked_folder
from tropism.runs.config import Config


@pytest.fixture
def pageless(monkeypatch):
    monkeypatch.setattr(comparing, "write_report", lambda *_, **__: None)


def compare(out, *words, algos=("ppo",), seeds=2, **settings):
    fixed = ["--seeds", seeds, "--episodes", 3, "--out", out, *small.flags(**{"steps": 64} | settings)]
    return main(["compare", DIAL, "--algos", *map(str, (*algos, *fixed, *words))])


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_one_failed_run_loses_nothing_else_and_only_it_is_done_again(tmp_path, inline, capsys):
    broken, out = tmp_path / "broken", tmp_path / "out"
    inline.before = lambda job: broken.touch() if (job.name, job.seed) == ("cem", 1) else broken.unlink(missing_ok=True)
    call = {"algos": ("ppo", "cem"), "seeds": 3, "population": 10, "env_arg": f"broken={broken}"}
    assert compare(out, **call) == 1
    printed = capsys.readouterr()
    assert "cem seed 1" in printed.err and "the dial is stuck" in printed.out and " beats " in printed.out
    assert "the dial is stuck" in (out / "report.html").read_text()
    assert {row["name"]: row["runs"] for row in rows(out / "summary.csv")} == {"ppo": "3", "cem": "2"}
    assert [(row["name"], row["seed"]) for row in rows(out / "runs.csv") if row["error"]] == [("cem", "1")]

    inline.items, inline.before = [], lambda job: None
    assert compare(out, **call) == 0
    assert [(job.name, job.seed) for job in inline.items] == [("cem", 1)]
    scores = {(row["name"], int(row["seed"])): float(row["score"]) for row in rows(out / "runs.csv")}
    assert scores["ppo", 2] == tp.evaluate(tp.load(out / "ppo/seed-2"), DIAL, episodes=3, seed=2).mean_return
    first, second = rows(out / "summary.csv")
    assert float(first["iqm"]) == pytest.approx(sum(scores[first["name"], seed] for seed in range(3)) / 3)
    assert float(first["low"]) < float(first["iqm"]) < float(first["high"])
    wins = sum(scores[first["name"], a] > scores[second["name"], b] for a in range(3) for b in range(3))
    assert float(rows(out / "improvement.csv")[0]["probability"]) == pytest.approx(wins / 9)


def test_an_interrupted_comparison_saves_leaves_no_process_and_ends_as_an_unbroken_one(tmp_path, request, pageless):
    bell, before = tmp_path / "bell", set(psutil.Process().children(recursive=True))
    call = {"steps": 640, "workers": 1, "env_arg": f"bell={bell}"}
    bell.touch()
    assert compare(tmp_path / "cut", **call) == 130
    assert set(psutil.Process().children(recursive=True)) <= before
    assert 0 < tp.load(tmp_path / "cut/ppo/seed-0").notes["steps"] < 640
    assert not (tmp_path / "cut/ppo/seed-1").exists()

    workers = request.getfixturevalue("inline")
    assert compare(tmp_path / "whole", seeds=1, **call) == 0
    workers.remote = True  # the folder travels to the worker and back, as on Ray
    assert compare(tmp_path / "cut", seeds=1, **call) == 0
    assert workers.items[-1].files
    cut, whole = tmp_path / "cut/ppo/seed-0", tmp_path / "whole/ppo/seed-0"
    assert small.same_weights(tp.load(cut), tp.load(whole)) and small.reports(cut) == small.reports(whole)


def test_more_seeds_can_be_added_but_other_settings_cannot(tmp_path, inline, pageless, capsys):
    assert compare(tmp_path, seeds=1, seed=7) == 0
    assert rows(tmp_path / "summary.csv")[0]["low"] == ""
    assert compare(tmp_path, seeds=2, seed=7, checkpoint_every=32) == 0
    assert [job.seed for job in inline.items] == [7, 8]
    assert compare(tmp_path, seeds=3, seed=7, gamma=0.5) == 2
    assert "(now 0.5)" in capsys.readouterr().err and len(inline.items) == 2


def test_a_file_of_settings_competes_under_its_own_name(tmp_path, inline, pageless):
    (tmp_path / "bold.yaml").write_text("algo: ppo\nlr: 0.05\nepochs: 9\n")
    assert compare(tmp_path / "out", algos=("ppo", tmp_path / "bold.yaml"), seeds=1) == 0
    settings = Config.read(tmp_path / "out/bold/seed-0/config.yaml").settings
    assert (settings.lr, settings.epochs) == (0.05, small.PPO["epochs"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"algos": ("ppo", "cme")}, "Did you mean 'cem'"),
        ({"algos": ("ppo", "ppo")}, "both be called 'ppo'"),
        ({"algos": ("ppo", "absent.yaml")}, "Could not read"),
        ({"sigma": 0.1}, "not of ppo"),
        ({"gamma": 99}, "gamma cannot be"),
        ({"seeds": 0}, "at least 1"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(tmp_path, inline, capsys, call, message):
    assert compare(tmp_path / "out", **call) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_learner_that_cannot_take_the_task_is_refused_before_the_others_train(tmp_path, inline, capsys):
    assert main(["compare", "CartPole-v1", "--algos", "cem", "sac", "--out", str(tmp_path)]) == 2
    assert "sac needs continuous" in capsys.readouterr().err and not inline.items


def test_a_folder_that_is_busy_or_something_else_is_refused(tmp_path, inline):
    with locked_folder(tmp_path):
        assert compare(tmp_path) == 2
    (tmp_path / "config.yaml").touch()
    assert compare(tmp_path) == compare(tmp_path / "config.yaml") == 2
    assert not inline.items
