import sys

import gymnasium as gym
import numpy as np
import pytest

import tropism as tp
from tests.runs import small
from tropism.cli.main import main


class Screen(gym.Env):
    """Pays 1 a frame for twelve frames."""

    observation_space = gym.spaces.Box(0, 255, (24, 24, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)
    closed = False

    def reset(self, *, seed=None, options=None):
        self.frames = 0
        return np.zeros((24, 24, 3), np.uint8), {}

    def step(self, action):
        self.frames += 1
        return np.full((24, 24, 3), self.frames, np.uint8), 1.0, self.frames == 12, False, {}

    def close(self):
        self.closed = True


def test_every_way_to_name_an_environment_plays_the_same_episodes(tmp_path):
    policy = small.train(out=tmp_path).policy
    envs = ["CartPole-v1", lambda: gym.make("CartPole-v1"), gym.make("CartPole-v1"), tmp_path, str(tmp_path)]
    first, *others = [tp.evaluate(policy, env, episodes=12, seed=3).returns for env in envs]
    assert len(first) == 12 and all(other == first for other in others)
    assert tp.evaluate(policy, "CartPole-v1", episodes=12, seed=4).returns != first


def test_a_folder_brings_its_task_and_an_id_is_the_plain_one(tmp_path):
    policy = small.train("Pendulum-v1", out=tmp_path, env_args={"g": 3.0}, max_episode_steps=7).policy
    assert (
        tp.evaluate(policy, tmp_path, 1).lengths == tp.evaluate(policy, tmp_path / "best.safetensors", 1).lengths == [7]
    )
    assert tp.evaluate(policy, "Pendulum-v1", 1).lengths == [200]
    assert tp.evaluate(policy, "Pendulum-v1", 1, env_args={"g": 3.0}, max_episode_steps=7) == tp.evaluate(
        policy, tmp_path, 1
    )
    assert tp.make_env(tmp_path).unwrapped.g == 3.0


def test_evaluation_applies_the_policys_preprocessing_exactly_once(tmp_path):
    small.train(Screen, 1, out=tmp_path, action_repeat=3, frame_stack=2, greyscale=True, cnn="small")
    policy, raw, prepared = tp.load(tmp_path), Screen(), tp.make_env(tmp_path, env=Screen)
    assert prepared.observation_space.shape == (2, 24, 24)
    for env in (Screen, raw, prepared, lambda: tp.make_env(tmp_path, env=Screen)):
        result = tp.evaluate(policy, env, episodes=2)
        assert (result.returns, result.lengths) == ([12, 12], [4, 4])
    assert not raw.closed


def test_wrong_calls_say_what_is_wrong(tmp_path):
    policy = small.train(lambda: gym.make("CartPole-v1"), out=tmp_path / "run", eval_every=0).policy
    calls = {
        "no run folder or policy file": lambda: tp.load(tmp_path / "missing"),
        "does not hold a run": lambda: tp.load(tmp_path),
        "has had no evaluation": lambda: tp.load(tmp_path / "run", best=True),
        "hand it over again as env=": lambda: tp.make_env(tmp_path / "run"),
        "takes a policy": lambda: tp.evaluate(tmp_path / "run", "CartPole-v1"),
        "episodes must be": lambda: tp.evaluate(policy, "CartPole-v1", episodes=0),
        "seed cannot be -1": lambda: tp.evaluate(policy, "CartPole-v1", seed=-1),
        "Acrobot-v1 gives": lambda: tp.evaluate(policy, "Acrobot-v1"),
    }
    for message, call in calls.items():
        with pytest.raises(tp.UsageError, match=message):
            call()


@pytest.fixture
def foreign(tmp_path):
    """A run folder with a module in it, which leaves a mark if it is ever imported."""
    folder = small.train(out=tmp_path / "theirs").out
    (folder / "planted.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    yield folder
    assert not (tmp_path / "mark").exists()


def name_module(folder, module):
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("env: CartPole-v1", f"env: {module}:CartPole-v1"))


@pytest.mark.parametrize("inside", [True, False])
def test_no_code_runs_from_a_runs_folder_even_where_it_can_be_imported(foreign, monkeypatch, inside):
    name_module(foreign, "planted" if inside else "theirs.planted")
    monkeypatch.chdir(foreign if inside else foreign.parent)
    monkeypatch.syspath_prepend("")
    policy = tp.load(foreign)
    for call in (tp.resume, tp.make_env, lambda folder: tp.evaluate(policy, folder)):
        with pytest.raises(tp.UsageError, match="runs no code from a run's folder"):
            call(foreign)
    for command in (["eval"], ["resume"], ["watch", "--video", "a.gif"]):
        assert main([*command, "." if inside else "theirs"]) == 2


def test_no_code_runs_from_a_bundle_around_the_run_or_through_env_args(foreign, monkeypatch, capsys):
    monkeypatch.chdir(foreign.parent)
    name_module(small.train(out=foreign / "first").out, "theirs.planted")
    config = small.train(out=foreign / "second").out / "config.yaml"
    config.write_text(config.read_text().replace("env_args: {}", "env_args: {env_id: 'theirs.planted:Any-v0'}"))
    for run in ("theirs/first", "theirs/second"):
        assert main(["eval", run]) == 2
        assert "runs no code from a run's folder" in capsys.readouterr().err


def test_loading_imports_nothing_that_a_file_names(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    small.train("my_tasks:CartPole-v1", out=tmp_path / "run")
    del sys.modules["my_tasks"]
    tp.load(tmp_path / "run")
    assert "my_tasks" not in sys.modules
    tp.make_env(tmp_path / "run")
    assert sys.modules.pop("my_tasks")


def test_resume_joins_no_cluster_that_a_file_names(foreign):
    config = foreign / "config.yaml"
    config.write_text(config.read_text().replace("ray_address: null", "ray_address: theirs"))
    with pytest.raises(tp.UsageError, match="give ray_address again"):
        tp.resume(foreign)
