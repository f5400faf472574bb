import ast
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from pydantic import create_model
from torch import nn

import tropism as tp
from tests.probes import Noise
from tropism.cli.main import main
from tropism.learners import Iteration, Settings

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_learner.py"
SMALL = ["--steps", "256", "--num-envs", "2", "--rollout-steps", "16", "--hidden", "8", "--eval-episodes", "2"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The example as a module of the user's, in the current folder."""
    shutil.copy(EXAMPLE, tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)


class Climber:
    """Keeps a count, and moves a weight by random numbers from both generators."""

    class Settings(Settings):
        steps: int = 64
        num_envs: int = 2
        eval_every: int = 0
        rates: tuple[float, ...] = (0.1, 0.2)

    def __init__(self, settings, context):
        self.settings, self.context, self.count = settings, context, 0
        self.policy = context.make_policy()
        self.collector = context.make_collector(self.policy)

    def step(self, remaining):
        rollout = self.collector.collect(4)
        self.count += 1
        assert self.policy.features(rollout.inputs).shape == (5, 2, 4)
        with torch.no_grad():
            self.policy.mlp[-1].bias[0] += (
                self.count * self.context.rng.normal() * torch.rand(()) + rollout.actions.mean()
            )
        self.policy.update_statistics(rollout)
        return Iteration(rollout.steps, rollout.episodes, {"count": torch.tensor(self.count)})

    def state(self):
        return {"count": self.count}

    def restore(self, state):
        self.count = state["count"]


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_the_example_is_short_and_imports_only_public_names():
    text = EXAMPLE.read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("tropism")]
    assert len(text.splitlines()) <= 130
    assert [node.module for node in ours] == ["tropism.learners"]
    assert {name.name for name in ours[0].names} <= set(tp.learners.__all__)


def test_it_trains_and_resumes_exactly_from_the_command_line(project, monkeypatch):
    assert main(["train", "mine:PQN", "CartPole-v1", *SMALL, "--q-lambda", "0.5", "--out", "whole"]) == 0
    learner = sys.modules["mine"].PQN
    with tp.Run(learner, "CartPole-v1", config="whole/config.yaml", out="halves") as run:
        next(run), next(run), next(run)
    del sys.modules["mine"]
    assert main(["resume", "halves"]) == 0
    same(tp.load("whole"), tp.load("halves"))
    assert run.settings.q_lambda == 0.5


def test_its_help_lists_its_settings_and_a_wrong_one_is_named(project, capsys):
    assert main(["train", "mine:PQN", "--help"]) == 0
    assert "--q-lambda 0.95\n        Trades the bias" in capsys.readouterr().out
    assert main(["train", "mine:PQN", "CartPole-v1", "--q-lamda", "1"]) == 2
    assert "Did you mean 'q_lambda'" in capsys.readouterr().err


def test_its_run_opens_without_its_code(project, capsys):
    assert main(["train", "mine:PQN", "CartPole-v1", *SMALL, "--out", "run"]) == 0
    del sys.modules["mine"]
    (project / "mine.py").rename(project / "run" / "mine.py")
    assert main(["eval", "run", "--episodes", "1"]) == main(["report", "run", "--no-clips"]) == 0
    assert "mine" not in sys.modules
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tp.UsageError, match="runs no code from a run's folder"):
        patch.syspath_prepend(project / "run")
        tp.resume("run")


def test_compare_and_tune_take_it(project):
    shared = [*SMALL, "--seeds", "1", "--episodes", "2", "--workers", "1", "--no-clips"]
    assert main(["compare", "CartPole-v1", "--algos", "mine:PQN", "ppo", *shared, "--out", "both"]) == 0
    assert (project / "both" / "PQN" / "seed-0" / "score.json").is_file()
    assert main(["tune", "mine:PQN", "CartPole-v1", "--trials", "2", *shared, "--out", "tuned"]) == 0
    assert "algo: mine:PQN" in (project / "tuned" / "best.yaml").read_text()


def test_the_example_keeps_to_masks(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    env = partial(Noise, action_space=Discrete(5), masks=True)
    assert tp.train("mine:PQN", env, steps=64, num_envs=2, rollout_steps=32).steps == 64  # `choose` refuses others


def test_a_class_that_cannot_be_imported_is_handed_over_again(tmp_path):
    class Local(Climber):
        pass

    with tp.Run(Local, "CartPole-v1", out=tmp_path, backend="sync") as run:
        assert [next(run).metrics["count"] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(tp.UsageError, match=r"resume\(\.\.\., algo="):
        tp.resume(tmp_path)
    with pytest.raises(tp.UsageError, match="cannot go on with ppo"):
        tp.resume(tmp_path, algo="ppo")
    same(tp.resume(tmp_path, algo=Local).policy, tp.train(Local, "CartPole-v1", backend="sync").policy)


def broken(**methods):
    return type("Broken", (Climber,), methods)


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("nowhere:Mine", {}, "Could not import 'nowhere'"),
        ("tropism:Mine", {}, "has no learner 'Mine'"),
        (dict, {}, "not a learner"),
        (broken(restore=None), {}, "no method restore"),
        (broken(__init__=lambda *_: None), {}, "must set self.policy"),
        (broken(step=lambda *_: None), {}, "must return Iteration"),
        (broken(step=lambda *_: Iteration(0, [], {})), {}, "would never end"),
        (broken(step=lambda *_: Iteration(1, [], {"loss": np.zeros(2)})), {}, "'loss' must be one number"),
        (broken(step=lambda self, _: self.collector.collect(1, choose=lambda q: [2, 0])), {}, "legal actions"),
        (broken(step=lambda self, _: self.collector.collect(1, choose=lambda q: q)), {}, r"shape \(2, 1\)"),
        (broken(step=lambda *_: Iteration(1, [], {"return": 1})), {}, "a name that the run reports itself"),
        (broken(step=lambda *_: Iteration(1, [1.0], {})), {}, r"\(return, length\) pairs"),
        (
            broken(step=lambda self, _: setattr(self, "policy", None) or Iteration(1, [], {})),
            {},
            "replaced self.policy",
        ),
        (broken(step=lambda self, _: self.context.make_collector(self.policy)), {}, "in the learner's __init__"),
        (broken(state=lambda _: {"seen": [set()]}), {}, r"state\(\)\['seen'\]\[0\] is a set"),
        (broken(Settings=create_model("Own", __base__=Settings, optimizer=(str, "adam"))), {}, "a keyword of train"),
        (Climber, {"num_envs": 0}, "num_envs cannot be 0"),
        (Climber, {"curiosity": "rnd"}, "no use for curiosity="),
        (Climber, {"critic": nn.Linear(4, 1)}, "no use for critic="),
    ],
)
def test_a_mistake_in_a_learner_is_named(algo, options, message):
    with pytest.raises(tp.UsageError, match=message):
        tp.train(algo, "CartPole-v1", **options)
