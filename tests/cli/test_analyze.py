import re

import numpy as np
import pytest

import tropism as tp
from tropism.cli.main import main

BRIEF = {"steps": 1, "eval_every": 0, "core_size": 6, "hidden": 8, "num_envs": 2}
ON_POLICY = {"rollout_steps": 8, "minibatch_size": 16, "epochs": 1}


def headings(page):
    return re.findall(r"<h2>(.*?)</h2>", page.read_text(encoding="utf-8"))


def test_the_page_for_a_muscle_task_is_whole_and_self_contained(tmp_path, capsys):
    pytest.importorskip("mujoco")
    run, arrays = tmp_path / "run", tmp_path / "activity.npz"
    env_args = {"targets": 2, "duration": 0.3}
    tp.train("ppo", "tropism/Reach-v0", core="rnn", out=run, env_args=env_args, **BRIEF, **ON_POLICY)
    hidden = tp.analysis.record(tp.load(run), tp.make_env(run)).hidden
    np.savez(tmp_path / "rates.npz", **dict(zip(("0", "180"), hidden[..., :3])))

    assert main(["analyze", str(run), "--rates", str(tmp_path / "rates.npz"), "--recording", str(arrays)]) == 0
    assert headings(run / "analysis.html") == [
        *("Movement", "Muscles", "Units", "Fixed points", "Rotations", "Perturbations"),
        "Comparison with recorded neurons",
    ]
    text = (run / "analysis.html").read_text(encoding="utf-8")
    assert text.count('src="data:image/png') == text.count("src=") == 7
    assert "href=" not in text and "<script" not in text and ">nan<" not in text
    np.testing.assert_array_equal(tp.analysis.Recording.load(arrays).hidden, hidden)

    assert main(["analyze", str(run), "--rates", str(tmp_path / "rates.npz"), "--rate", "1000"]) == 2
    assert "lasts 0.3 s, but its rates last 0.014 s" in capsys.readouterr().err


@pytest.mark.parametrize("core", ["lstm", "none"])
def test_an_evolved_policy_on_any_task_gets_what_applies_to_it(tmp_path, core):
    tp.train("cem", "CartPole-v1", core=core, population=20, max_episode_steps=20, out=tmp_path / "run", **BRIEF)
    assert main(["analyze", str(tmp_path / "run"), "--out", str(tmp_path / "page.html"), "--episodes", "2"]) == 0
    inner = ["Units", "Fixed points", "Rotations"] if core != "none" else []
    assert headings(tmp_path / "page.html") == ["Movement", "Actions", *inner, "Perturbations"]


def test_wrong_calls_are_refused_before_any_work(tmp_path, capsys):
    assert main(["analyze", str(tmp_path / "absent")]) == 2
    assert main(["analyze", str(tmp_path), "--out", str(tmp_path / "policy.safetensors")]) == 2
    assert "ends in .html" in capsys.readouterr().err
