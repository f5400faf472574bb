from contextlib import closing

import numpy as np
import pytest

from tropism.envs.journal import resumable
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.runs.defaults import resolve
from tropism.settings import Settings

pytest.importorskip("ale_py")

PIPELINE = {"action_repeat": 4, "greyscale": True, "image_size": 84, "frame_stack": 4}
BOTH = np.arange(2)


def task(game="ALE/SpaceInvaders-v5", **settings):
    return Task(game, Settings(**PIPELINE | settings))


def test_the_ale_backend_plays_the_same_sticky_game_as_the_one_that_is_watched():
    game = task(max_episode_steps=40)
    assert game.backend == "ale"
    with closing(game.open(2)) as batch, closing(game.make()) as env:
        np.testing.assert_array_equal(batch.reset(BOTH, np.array([5, 7]))["obs"][1], env.reset(seed=7)[0])
        for action in np.random.default_rng(0).integers(6, size=40):
            step, (obs, *rest, _) = batch.step(np.array([action]), BOTH[1:]), env.step(action)
            np.testing.assert_array_equal(step.obs["obs"][0], obs)
            assert [step.reward[0], step.terminated[0], step.truncated[0]] == rest
        assert step.truncated[0]


def test_evaluation_plays_a_whole_game_for_its_true_score():
    game, rng = task(), np.random.default_rng(0)
    with closing(game.open(1, evaluation=True)) as batch, closing(game.make()) as env:
        batch.reset(BOTH[:1], BOTH[:1])
        env.reset(seed=0)
        rewards, ended = [], False
        while not ended:
            step = batch.step(action := rng.integers(6, size=1))
            _, reward, ended, _, info = env.step(action[0])
            assert (step.reward[0], step.terminated[0]) == (reward, ended)
            rewards.append(reward)
    assert info["lives"] == 0 and max(rewards) >= 5


def test_a_game_resumes_in_mid_episode():
    game, actions = task(), np.random.default_rng(0).integers(6, size=(40, 2))
    with closing(resumable(game.open(2))) as first, closing(resumable(game.open(2))) as second:
        first.reset(BOTH, BOTH)
        for pair in actions:
            first.step(pair)
        assert second.restore(first.state())


def test_a_game_that_was_begun_ahead_of_time_is_the_same_game():
    game, actions, seeds = task(), np.random.default_rng(0).integers(6, size=(2, 30, 1)), np.array([[3], [4]])
    with closing(game.open(1)) as plain, closing(game.open(1)) as ahead:
        for seed, episode in zip(seeds, actions):  # the second is on the console that the first left spare
            ahead.foresee(BOTH[:1], seed)
            np.testing.assert_equal(ahead.reset(BOTH[:1], seed), plain.reset(BOTH[:1], seed))
            for action in episode:
                np.testing.assert_equal(ahead.step(action), plain.step(action))
        assert len(ahead._spares) == 1


def test_a_pipeline_that_ale_lacks_runs_in_python_or_is_refused():
    assert task(crop=(20, 0, 0, 0)).backend != "ale"
    with pytest.raises(UsageError, match="no crop"):
        task(crop=(20, 0, 0, 0), backend="ale").open(1)


@pytest.mark.parametrize(("objects", "side"), [((), 44), (("encoder",), 84), (("network",), 84), (("critic",), 84)])
def test_pongs_preset_keeps_the_usual_frames_for_a_users_own_module(objects, side):
    assert resolve("ppo", "ALE/Pong-v5", {}, objects=objects)[1].observation_space.shape == (4, side, side)
