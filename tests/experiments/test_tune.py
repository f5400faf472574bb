import pytest

from tests.experiments.chores import DIAL
from tests.runs import small
from tropism.cli.main import main
from tropism.errors import RunError, UsageError
from tropism.experiments import compare as comparing
from tropism.experiments.compare import settle
from tropism.experiments.space import read_space
from tropism.learners.registry import LEARNERS
from tropism.runs.config import Config

optuna = pytest.importorskip("optuna")

SPACE = "lr: {low: 1e-6, high: 3e-2, log: true}\ncritic_hidden: [[4], [4, 4]]\n"


def tune(out, trials, space=SPACE, **settings):
    (path := out.with_name("space.yaml")).write_text(space)
    words = ["--trials", trials, "--seeds", 2, "--episodes", 3, "--space", path, "--out", out]
    return main(["tune", "ppo", DIAL, *map(str, words), *small.flags(**{"steps": 160} | settings)])


def trials_in(folder):
    study = optuna.load_study(study_name="tropism", storage=f"sqlite:///{folder}/study.db")
    return study.trials


def test_a_search_prunes_and_its_winner_is_rechecked_and_usable_as_a_config(tmp_path, inline, capsys):
    out = tmp_path / "out"
    assert tune(out, 14) == 0
    trials = trials_in(out)
    pruned = [trial for trial in trials if trial.state.name == "PRUNED"]
    assert len(trials) == 14 and pruned and all(48 <= trial.last_step < 160 for trial in pruned)
    best = max((trial for trial in trials if trial.state.name == "COMPLETE"), key=lambda trial: trial.value)
    assert best.params["lr"] > 1e-3  # no smaller rate gets far in five iterations

    rechecked = Config.read(out / f"recheck/trial-{best.number}/seed-1/config.yaml").settings
    assert rechecked.lr == best.params["lr"] and not {0, 1} & {trial.user_attrs["seed"] for trial in trials}
    assert f"trial-{best.number} beats untuned" in capsys.readouterr().out
    assert "The best of 14 trials" in (out / "report.html").read_text()
    assert main(["train", "ppo", DIAL, "--config", f"{out}/best.yaml", "--seed", "1", "--out", f"{out}/again"]) == 0
    assert small.reports(out / "again") == small.reports(out / f"recheck/trial-{best.number}/seed-1")


def test_an_interrupted_search_goes_on_as_if_unbroken(tmp_path, inline, monkeypatch, capsys):
    def interrupt(trial):
        if trial.number == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(comparing, "write_report", lambda *_, **__: None)
    whole, cut = tmp_path / "whole", tmp_path / "50%25 of it?"
    assert tune(whole, 4, steps=32) == 0
    expected, inline.items, inline.before = inline.items[:4], [], interrupt
    assert tune(cut, 4, steps=32) == 130
    inline.items, inline.before = [], lambda item: None
    assert tune(cut, 4, steps=32) == 0
    assert [(trial.number, trial.params) for trial in inline.items[:2]] == [(t.number, t.params) for t in expected[2:]]
    assert (cut / "best.yaml").read_text() == (whole / "best.yaml").read_text() and (cut / "study.db").exists()

    inline.items = []
    assert tune(cut, 4, steps=32) == 0 and not inline.items
    assert tune(cut, 5, steps=64) == tune(cut, 5, "lr: [0.1]", steps=32) == 2
    assert "steps=32 (now 64)" in capsys.readouterr().err


def test_failed_trials_are_recorded_and_the_search_goes_on(tmp_path, inline, monkeypatch, capsys):
    def fail(item):
        if getattr(item, "number", 2) < 2:
            raise RunError("Training diverged")

    monkeypatch.setattr(comparing, "write_report", lambda *_, **__: None)
    inline.before = fail
    assert tune(tmp_path / "out", 2, steps=32) == 1
    assert "Every trial" in capsys.readouterr().err
    assert tune(tmp_path / "out", 3, steps=32) == 0
    assert [trial.state.name for trial in trials_in(tmp_path / "out")] == ["FAIL", "FAIL", "COMPLETE"]


def test_a_damaged_study_is_named(tmp_path, inline, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/study.db").write_text("not a database, and long enough for SQLite to say so" * 9)
    assert tune(tmp_path / "out", 1) == 1
    assert "study.db cannot be opened as an Optuna study" in capsys.readouterr().err


@pytest.mark.parametrize("algo", LEARNERS)
def test_every_learner_has_a_space_from_which_a_flag_takes_its_setting(algo):
    base = settle(algo, DIAL, {"demonstrations": "logged.npz"} if algo == "bc" else {}, None)
    first, *rest = read_space(base, None, ())
    assert len(rest) >= 3 and list(read_space(base, None, [first])) == rest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to search"),
        ("lr: 0.1", "line 1: lr should be a list of choices"),
        ("lr: [0.1]\ngama: [0.9]", "line 2: .*Did you mean 'gamma'"),
        ("gamma: {low: 0.9, high: 2}", "gamma cannot be 2"),
        ("gamma: {low: 0.9, high: 0.8}", "low < high"),
        ("gamma: {low: 0, high: 1, log: true}", "above 0"),
        ("hidden: {low: 8, high: 64}", "not a number"),
        ("steps: [10, 20]", "the same in every trial"),
        ("clip: [0.1, 0.2]", "also fixed by a flag"),
    ],
)
def test_a_wrong_space_is_refused_by_its_line(tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_space(settle("ppo", DIAL, {}, None), tmp_path / "space.yaml", ["clip"])
