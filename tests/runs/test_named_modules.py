"""Modules that are named as module:function, with which every command works."""

import json
import sys

import pytest
from torch.testing import assert_close

import tropism as tp
from tests.conformance import tiny
from tests.policy import forms
from tropism.cli.main import main
from tropism.runs.config import Config

NETWORK = "tests.policy.forms:cartpole_network"
SMALL = ["--steps", "64", "--num-envs", "2", "--rollout-steps", "16", "--epochs", "1", "--eval-episodes", "1"]
OWN_CODE = "import pathlib\nfrom torch import nn\npathlib.Path(__file__).with_suffix('.ran').touch()\n"
OWN_CODE += "def network():\n    return nn.Linear(4, 2)\n"


def test_every_command_opens_such_a_run(tmp_path, capfd):
    run = str(tmp_path / "run")
    assert main(["train", "ppo", "CartPole-v1", "--network", NETWORK, "--out", run, *SMALL]) == 0
    assert Config.read(tmp_path / "run/config.yaml").settings.outputs == ("logits", "value", "state")
    assert main(["resume", run, "--steps", "128"]) == 0
    capfd.readouterr()
    assert main(["eval", run, "--episodes", "2", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["returns"] == list(tp.evaluate(tp.load(run), run, 2).returns)
    assert main(["watch", run, "--video", str(tmp_path / "clip.gif")]) == 0
    assert main(["analyze", run, "--episodes", "2"]) == 0
    assert "Your own memory, of 8 units" in (tmp_path / "run/analysis.html").read_text()
    assert main(["export", run, "--c", str(tmp_path / "policy.h")]) == 0
    assert main(["report", run, "--out", str(tmp_path / "report.html")]) == 0


def test_the_seed_draws_its_weights_and_the_run_resumes_exactly(tmp_path):
    names = {"network": "tests.policy.forms:actor", "critic": "tests.policy.forms:critic"}
    unbroken = tiny.train("sac", "Pendulum-v1", **names).policy.state_dict()
    with tiny.start("sac", "Pendulum-v1", out=tmp_path / "run", **names) as run:
        next(run)
    assert_close(tp.resume(tmp_path / "run").policy.state_dict(), unbroken, atol=0, rtol=0)
    again = tp.train("sac", "Pendulum-v1", config=tmp_path / "run/config.yaml")
    assert_close(again.policy.state_dict(), unbroken, atol=0, rtol=0)


def test_init_from_brings_the_name_and_a_module_wins_over_it(tmp_path):
    trained = tiny.train("ppo", "CartPole-v1", network=NETWORK, out=tmp_path / "first").policy
    with tiny.start("a2c", "CartPole-v1", init_from=tmp_path / "first") as run:
        assert run.settings.network == NETWORK
        assert_close(list(run.policy.parameters()), list(trained.parameters()))
    module = forms.cartpole_network()
    assert tp.load(tmp_path / "first", network=module).given_modules()["network"] is module
    with tp.Run("ppo", "CartPole-v1", config=tmp_path / "first/config.yaml", network=module) as run:
        assert run.settings.network is None


def test_code_that_came_with_a_run_is_never_imported(tmp_path, monkeypatch):
    (code := tmp_path / "came_along.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    tiny.train("ppo", "CartPole-v1", network="came_along:network", out=tmp_path / "run")
    del sys.modules["came_along"]
    with pytest.raises(tp.UsageError, match="give network='came_along:network'"):
        tp.load(tmp_path / "run")
    assert "came_along" not in sys.modules and main(["eval", str(tmp_path / "run"), "--episodes", "1"]) == 0
    del sys.modules["came_along"]
    code.rename(tmp_path / "run" / code.name)
    monkeypatch.syspath_prepend(tmp_path / "run")
    starting = lambda path: tiny.start("ppo", "CartPole-v1", init_from=path)  # noqa: E731
    for opening in tp.load, tp.resume, starting:
        with pytest.raises(tp.UsageError, match="runs no code from a run's folder"):
            opening(tmp_path / "run")
    assert not (tmp_path / "run/came_along.ran").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("network", "module:function"),
        ("tests.policy.forms:cartpole_netwrok", "Did you mean 'cartpole_network'"),
        ("tests.policy.forms:Layer", "with the observation space and the action space"),
        ("tests.policy.forms:torch.get_default_dtype", "part of Python itself|must return a torch.nn.Module"),
        ("os:getcwd", "part of Python itself"),
        ("tests.runs.test_named_modules:sys.getdefaultencoding", "part of Python itself"),
    ],
)
def test_a_name_that_makes_no_module_is_refused(name, cause):
    with pytest.raises(tp.UsageError, match=cause):
        tp.Run("ppo", "CartPole-v1", network=name)
