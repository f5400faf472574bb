from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tests.envs.specimens import Counter, Faulty, play
from tropism.actions import Actions
from tropism.envs.task import Task
from tropism.errors import RunError, UsageError
from tropism.settings import Settings

BOTH = np.arange(2)


def opened(factory, size=2, **settings):
    return Task(factory, Settings(backend="sync", **settings)).open(size)


def test_transitions_keep_the_true_last_observation_of_a_reused_array():
    first, last, following = play(opened(partial(Counter, 2), 1), Discrete(1, start=1), 3)[0]
    assert first[:3] == ({"obs": [0, 0], "action_mask": [0, 1, 1]}, 1, {"obs": [1, 1], "action_mask": [1, 0, 1]})
    assert last[2] == {"obs": [2, 1], "action_mask": [1, 1, 1]}  # the empty mask of a last step is ignored
    assert last[3:] == (True, False, {"is_success": 1.0, "length": 2.0})  # both flags were set: termination wins
    assert following == first


def test_a_time_limit_truncates():
    endings = [t[3:5] for t in play(opened(partial(Counter, 9), 1, max_episode_steps=2), Discrete(3), 2)[0]]
    assert endings == [(False, False), (False, True)]


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        MultiDiscrete([[2, 3], [4, 2]], start=[[1, 1], [0, -2]]),
        MultiBinary((2, 2)),
        Box(-1, 3, ()),
        Box(0, 1, (2, 2), np.float64),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_environments_are_given_members_of_their_action_space(space):
    class Strict(gym.Env):
        observation_space, action_space = Discrete(2), space

        def reset(self, *, seed=None, options=None):
            assert type(seed) is int
            return 0, {}

        def step(self, action):
            assert space.contains(action) and (action.shape, action.dtype) == (space.shape, space.dtype)
            return 1, np.ones(1), False, False, {}

    batch, actions = opened(Strict), Actions(space)
    batch.reset(BOTH, BOTH)
    step = batch.step(actions.decode(np.ones((2, actions.size), np.float32)))
    assert step.obs["obs"].tolist() == step.reward.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise", RunError, "KeyError: 'no such gear'"),
        ("empty mask", UsageError, "no legal action"),
        ("shape", UsageError, r"shape \(1,\), but its space says \(2,\)"),
        ("reward", UsageError, "reward must be one number"),
        ("old api", UsageError, "old Gym API"),
    ],
)
def test_a_fault_is_named_with_its_environment_and_step(fault, kind, words):
    batch = opened(partial(Faulty, fault))
    batch.reset(BOTH, BOTH)
    batch.step(np.array([0, 0]))
    with pytest.raises(kind, match=f"Faulty, environment 1, at step 2 of its episode: .*{words}") as caught:
        batch.step(np.array([0, 2]))
    assert caught.value.__cause__ is not None


@pytest.mark.parametrize("reset", [lambda self: np.zeros(2), lambda self, **_: np.zeros(2)], ids=["no seed", "no info"])
def test_an_old_reset_is_named_with_the_fix(reset):
    with pytest.raises(UsageError, match=r"old Gym API.*returns \(observation, info\)"):
        opened(type("Old", (Counter,), {"reset": reset})).reset(BOTH, BOTH)


def test_a_factory_that_returns_one_shared_environment_is_refused():
    env = Counter()
    with pytest.raises(UsageError, match="same environment each time"):
        opened(lambda: env)
