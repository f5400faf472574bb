import json
import signal
import subprocess
import sys

import gymnasium as gym
import pytest

import tropism as tp
from tests.runs import small
from tropism.cli.main import COMMANDS, main

MY_TASKS = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Faulty(CartPoleEnv):
    def step(self, action):
        return 1 / 0

gym.register("Mine-v0", CartPoleEnv, max_episode_steps=9)
gym.register("Faulty-v0", Faulty)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty current folder, but for a module of the user's own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_project.py").write_text(MY_TASKS)
    yield
    sys.modules.pop("my_project", None)
    for name in ("Mine-v0", "Faulty-v0"):
        gym.registry.pop(name, None)


def test_help_does_not_import_pytorch():
    calls = [["--help"], *([name, "--help"] for name in COMMANDS)]
    code = f"import sys; from tropism.cli.main import main; print([main(c) for c in {calls}], 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert output.endswith(f"{[0] * len(calls)} False\n")


def test_a_learners_help_lists_its_settings(capsys):
    assert main(["train", "ppo", "--help"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--rollout-steps" in text and "Environments stepped side by side" in text and "none, rnn, gru, lstm" in text


def test_train_eval_and_resume(tmp_path, capsys):
    for _ in range(2):
        assert main(["train", "ppo", "CartPole-v1", *small.flags()]) == 0
    text = capsys.readouterr().out
    assert "fused path, native backend" in text and "Mean return" in text and "128 steps\n\n" in text
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["ppo-CartPole-v1-1", "ppo-CartPole-v1-2"]

    folder = "runs/ppo-CartPole-v1-1"
    assert small.same_weights(tp.load(folder), small.train(iterations=4).policy)
    assert main(["eval", folder, "--episodes", "3", "--seed", "2", "--json"]) == 0
    result, expected = json.loads(capsys.readouterr().out), tp.evaluate(tp.load(folder), "CartPole-v1", 3, 2)
    assert (result["returns"], result["mean_return"]) == (expected.returns, expected.mean_return)
    assert main(["eval", folder, "--best"]) == main(["resume", folder]) == 0
    assert "give more --steps" in capsys.readouterr().out
    assert main(["resume", folder, "--steps", "2e2", "--threads", "1"]) == 0
    assert small.reports(tmp_path / folder)[-1]["steps"] == 224


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    small.train(progress=True)
    assert "━" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train ppo", "ENV"),
        ("train pop CartPole-v1", "Unknown algorithm"),
        ("train ppo Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean 'gamma'?"),
        ("train ppo CartPole-v1 --gamma 99", "gamma cannot be '99'"),
        ("train ppo CartPole-v1 --lr", "lr cannot be"),
        ("train ppo CartPole-v1 --sigma 1", "not of ppo"),
        ("train ppo CartPole-v1 --encoder mine", "as module:function"),
        ("train ppo CartPole-v1 --env-arg size", "key=value"),
        ("train ppo CartPole-v1 --config missing.yaml", "missing.yaml"),
        ("train ppo CartPole-v1 --out my_project.py", "is a file"),
        ("train CartPole-v1 ppo", "comes before the environment"),
        ("train my_project.py", "as in my_project:Robot-v0"),
        ("train config.yaml", "as --config"),
        ("train --config config.yaml", "name an environment"),
        ("train ppo nowhere:Mine-v0", "Could not import 'nowhere'"),
        ("eval nowhere", "no run folder"),
        ("eval . --episodes 0", "at least 1"),
        ("resume nowhere", "no run to resume"),
    ],
)
def test_a_wrong_call_exits_with_2_and_leaves_nothing(tmp_path, capsys, line, message):
    assert main(line.split()) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error
    assert not (tmp_path / "runs").exists()


def test_a_module_in_the_current_folder_is_found_and_found_again():
    assert main(["train", "ppo", "my_project:Mine-v0", "--out", "run", *small.flags()]) == 0
    del sys.modules["my_project"], gym.registry["Mine-v0"], gym.registry["Faulty-v0"]
    assert main(["eval", "run", "--episodes", "2"]) == 0


def test_the_users_traceback_is_shown_and_ours_only_on_request(capsys):
    call = ["train", "ppo", "my_project:Faulty-v0", *small.flags()]
    assert main(call) == 1
    error = capsys.readouterr().err
    assert "return 1 / 0" in error and "ZeroDivisionError" in error and "loop.py" not in error
    assert main([*call, "--debug"]) == 1
    assert "loop.py" in capsys.readouterr().err


def test_sigterm_saves_and_exits_with_130(tmp_path):
    command = [sys.executable, "-m", "tropism", "train", "ppo", "CartPole-v1", "--out", "run"]
    flags = small.flags(steps=10**9, eval_every=1)
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "steps" in line)
        process.send_signal(signal.SIGTERM)
        output, errors = process.communicate()
    assert process.returncode == 130
    assert "tropism resume run" in output and "Traceback" not in errors
    assert tp.load("run").notes["steps"] == small.reports(tmp_path / "run")[-1]["steps"]
