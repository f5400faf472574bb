"""Experiments on Windows, in oddly named folders, and in folders that change under them."""

import os
import shutil
from types import SimpleNamespace

import pytest

from tests.experiments.chores import DIAL
from tests.runs import small
from tropism.cli.main import main
from tropism.experiments import compare
from tropism.workers import process


@pytest.fixture(params=["compare", "tune"])
def experiment(request, monkeypatch):
    monkeypatch.setattr(compare, "write_report", lambda *_, **__: None)
    words = ["compare", DIAL, "--algos", "ppo"]
    if request.param == "tune":
        pytest.importorskip("optuna")
        words = ["tune", "ppo", DIAL, "--trials", "2"]
    words += ["--seeds", "2", "--episodes", "2", *small.flags(steps=32)]
    return lambda out, *more: main([*words, "--out", str(out), *more])


def test_it_runs_on_windows_and_says_once_that_runs_take_turns(experiment, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(process, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    assert experiment(tmp_path / "new/out", "--workers", "2") == 0
    assert (tmp_path / "new/out/summary.csv").exists() and capsys.readouterr().err.count("one at a time") == 1


def test_a_folder_s_name_is_not_read_as_a_url(experiment, tmp_path, inline, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert experiment(tmp_path / "my runs %41?#") == 0
    assert os.listdir(tmp_path) == ["my runs %41?#"]  # noqa: PTH208


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda out: out.rename(out.with_name("kept"))])
def test_nothing_is_written_to_a_folder_that_has_taken_its_name(experiment, tmp_path, inline, capsys, remove):
    out = tmp_path / "out"

    def replace(_):
        if len(inline.items) == 2:
            remove(out)
            out.mkdir()

    inline.before = replace
    assert experiment(out) == 1
    assert "moved, deleted or replaced" in capsys.readouterr().err and not any(out.iterdir())


def test_it_keeps_to_where_a_link_first_led(experiment, tmp_path, inline):
    link = tmp_path / "latest"
    for name in "ab":
        (tmp_path / name).mkdir()
    link.symlink_to("a")
    inline.before = lambda _: (link.unlink(), link.symlink_to("b"))
    assert experiment(link) == 0
    assert (tmp_path / "a/summary.csv").exists() and not any((tmp_path / "b").iterdir())
