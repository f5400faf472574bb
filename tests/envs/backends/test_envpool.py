from contextlib import closing

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import tropism as tp
from tests.envs.specimens import play
from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.evaluation import Evaluator
from tropism.settings import Settings

pytest.importorskip("envpool")
PUSH_RIGHT = Discrete(1, start=1)


def pooled(env_id, **settings):
    return Task(env_id, Settings(backend="envpool", **settings))


def test_every_step_is_a_transition_and_the_first_seeds_decide_them_all():
    task = pooled("CartPole-v1")
    played = play(task.open(3), Discrete(2), 100)
    assert played == play(task.open(3), Discrete(2), 100) != play(task.open(3), Discrete(2), 100, seed=1)
    assert all(len(env_index) == 100 and any(t[3] for t in env_index) for env_index in played)
    for obs, _, following, *_ in played[1]:
        assert following["obs"][0] == pytest.approx(obs["obs"][0] + 0.02 * obs["obs"][1], abs=1e-6)


def test_a_true_ending_on_the_last_allowed_step_is_a_termination():
    length = [t[3] for t in play(pooled("CartPole-v1").open(1), PUSH_RIGHT, 20)[0]].index(True) + 1
    for limit, ending in ((length, (True, False)), (length - 1, (False, True))):
        played = play(pooled("CartPole-v1", max_episode_steps=limit).open(1), PUSH_RIGHT, limit + 1)[0]
        assert [t[3:5] for t in played[-3:]] == [(False, False), ending, (False, False)]


def test_a_single_environment_repeats_from_its_seed():
    env = pooled("Pendulum-v1").make()
    assert np.array_equal(env.reset(seed=3)[0], env.reset(seed=3)[0])
    assert [env.step(np.zeros(1, np.float32))[3] for _ in range(200)] == [False] * 199 + [True]


def test_a_myosuite_task_that_gymnasium_lacks_reports_whether_it_was_solved():
    task = pooled("myoElbowPose1D6MRandom-v0")
    last = play(task.open(1, evaluation=True), task.action_space, task.max_episode_steps)[0][-1]
    assert last[4] and last[5]["solved"] in (0, 1)


@pytest.mark.parametrize(
    ("env_id", "settings", "words"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Pong-v5", {"env_args": {"stack_nun": 2}}, "Did you mean 'stack_num'"),
        ("Pong-v5", {"frame_stack": 2}, "prepares its own images"),
        ("CartPole-v1", {"env_args": {"seed": 2}}, "not for env_args"),
    ],
)
def test_wrong_ids_and_arguments_are_refused(env_id, settings, words):
    with pytest.raises(UsageError, match=words):
        pooled(env_id, **settings)


def test_a_reward_that_uses_the_step_limit_is_envpools_own():
    batch = pooled("MiniGrid-Empty-5x5-v0").open(1)
    batch.reset(np.array([0]), np.array([0]))
    *_, last = (batch.step(np.array([action])) for action in (2, 2, 1, 2, 2))
    assert last.terminated[0] and last.reward[0] == pytest.approx(1 - 0.9 * 5 / 100, abs=1e-6)


@pytest.mark.parametrize("env_id", ["Play2048-v1", "TSP-v1"])
def test_masks_are_applied(env_id):
    task = pooled(env_id)
    played = play(task.open(1), task.action_space, 30)[0]
    assert any(not all(transition[0]["action_mask"]) for transition in played)
    assert task.masked and len(task.make().reset(seed=0)[1]["action_mask"]) == task.action_space.n


def test_a_task_for_two_players_is_refused():
    with pytest.raises(UsageError, match="TicTacToe-v1 has 2 players"):
        pooled("TicTacToe-v1")


@pytest.mark.parametrize("backend", ["envpool", "sync", "native"])
def test_an_evaluator_repeats_itself(backend):
    policy = tp.Run("ppo", "CartPole-v1", fused=False).policy
    with closing(Evaluator(Task("CartPole-v1", Settings(backend=backend)), 6)) as evaluator:
        first, other, again = (evaluator(policy, seed, greedy=False, fused=False) for seed in (0, 1, 0))
    assert first == again != other


def test_a_policy_is_evaluated_by_an_id_that_only_envpool_has():
    with tp.Run("ppo", "CartpoleSwingup-v1", backend="envpool", num_envs=1) as run:
        assert list(tp.evaluate(run.policy, "CartpoleSwingup-v1", 1).lengths) == [1000]
