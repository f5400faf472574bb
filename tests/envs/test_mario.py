"""The real game runs only under Python 3.13 or later with the `mario` extra."""

import sys
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

import tropism as tp
from tropism.envs import mario
from tropism.envs.batch import EPISODE_METRICS
from tropism.envs.pixels import Pixels
from tropism.envs.task import Task
from tropism.errors import MissingExtraError, UsageError
from tropism.settings import Settings

LEVEL = "SuperMarioBros-1-1-v0"
RIGHT = 1

real = pytest.mark.skipif(not find_spec("gym_super_mario_bros"), reason="needs Python 3.13 and the mario extra")


def test_an_older_python_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 11, 7))
    with pytest.raises(MissingExtraError, match=r"needs Python 3\.13, and this is Python 3\.11"):
        Task(LEVEL, Settings())


@pytest.mark.parametrize(
    ("env_id", "limited"),
    [
        ("SuperMarioBros2USA-v0", True),
        ("SuperMarioBros2USA-1-1-v0", True),
        ("SuperMarioBros3-v0", True),
        (LEVEL, False),
    ],
)
def test_a_game_with_no_clock_has_a_step_limit(monkeypatch, env_id, limited):
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    monkeypatch.setattr(mario, "require", lambda *_: None)
    monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, "game:Game"))
    assert (mario.spec(env_id).max_episode_steps is not None) == limited


@real
@pytest.mark.parametrize(("buttons", "count"), [("right_only", 5), ("simple", 7), ("complex", 12)])
def test_each_button_set_has_its_actions(buttons, count):
    assert Task(LEVEL, Settings(env_args={"buttons": buttons})).action_space.n == count


@real
def test_a_misspelt_button_set_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'simple'"):
        Task(LEVEL, Settings(env_args={"buttons": "simpel"}))


@real
def test_walking_right_ends_at_the_first_enemy_and_reports_how_far_that_was():
    env = Task(LEVEL, Settings(action_repeat=4, max_episode_steps=60)).make("rgb_array")
    env.reset(seed=0)
    opening, ended = env.render(), False
    while not ended:
        _, _, ended, truncated, info = env.step(RIGHT)
        assert not truncated
    assert info[EPISODE_METRICS] == {"furthest_x": pytest.approx(300, abs=25), "flags": 0}
    assert opening.shape == (240, 256, 3) and not np.array_equal(opening, env.render())


@real
def test_passing_over_frames_changes_nothing_even_where_one_ends_the_episode():
    settings = Settings(action_repeat=7, greyscale=True)
    one, other = (mario.make(**mario.spec(LEVEL).kwargs) for _ in range(2))
    quick, plain = Pixels(one, settings), Pixels(gym.Wrapper(other), settings)
    quick.reset(seed=0), plain.reset(seed=0)
    ended = False
    while not ended:
        frame, reward, ended, *_ = quick.step(RIGHT)
        np.testing.assert_equal(plain.step(RIGHT)[:3], (frame, reward, ended))


@real
def test_curiosity_alone_trains_resumes_exactly_and_acts_on_what_training_saw(tmp_path):
    settings = {
        "curiosity": "icm",
        "extrinsic_weight": 0,
        "num_envs": 2,
        "rollout_steps": 16,
        "max_episode_steps": 12,
        "steps": 64,
    }
    whole = tp.train("ppo", LEVEL, out=tmp_path / "whole", eval_every=0, **settings)
    for report in tp.Run("ppo", LEVEL, out=tmp_path / "halves", eval_every=0, **settings):
        assert report.metrics["furthest_x"] >= 40
        break
    resumed = tp.resume(tmp_path / "halves")
    for name, weights in whole.policy.state_dict().items():
        assert weights.equal(resumed.policy.state_dict()[name]), name

    env = tp.make_env(tmp_path / "whole")
    obs, _ = env.reset(seed=0)
    assert (obs.shape, obs.dtype) == ((4, 44, 44), np.uint8)
    assert tp.load(tmp_path / "whole").act(obs, None)[0] in env.action_space
