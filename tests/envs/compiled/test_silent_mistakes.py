"""What would compile and run, and give a wrong result."""

import sys

import numpy as np
import pytest
from gymnasium.spaces import Box
from numba.experimental import jitclass

import tropism as tp

PAY = 1.0
THIS = sys.modules[__name__]
SPACES = {"observation_space": Box(-1, 1, (1,)), "action_space": Box(-1, 1, (1,))}
SHORT = {"num_envs": 2, "rollout_steps": 8, "steps": 32, "max_episode_steps": 4, "eval_every": 16, "eval_episodes": 1}


def reset(state, params, rng):
    pass


def observe(state, params, obs):
    pass


def paying(state, action, params, rng):
    return PAY * THIS.PAY, False


Paid = tp.compiled_env(reset, paying, observe, state_size=1, **SPACES)


@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.parametrize("backend", ["sync", "process"])
def test_every_copy_has_the_variables_that_the_run_began_with(backend, monkeypatch):
    monkeypatch.setattr(THIS, "PAY", 2.0)
    with tp.Run("ppo", Paid, backend=backend, workers=1, **SHORT) as run:
        monkeypatch.setattr(THIS, "PAY", 3.0)
        metrics = next(run).metrics
    assert metrics["return"] == metrics["eval_return"] == 4 * 2.0**2


def test_a_float_stays_one_where_the_default_is_whole():
    kind = tp.compiled_env(reset, paying, observe, state_size=1, params={"mass": 2, "drag": 0.5}, **SPACES)
    assert list(map(type, kind(mass=4.0, drag=1).params)) == [float, float]


@jitclass([])
class Unchecked:
    def __init__(self):
        pass


def renamed_from_a_comprehension(state, action, params, rng):
    state = np.array([state[i] + action[0] for i in range(1)])
    return state[0], False


def renamed_beside_a_reshape(state, action, params, rng):
    state = state + action.reshape(1)
    return state[0], False


def swapped(state, action, params, rng):
    return state[0] > 5, -0.5


def with_a_jitclass(state, action, params, rng):
    Unchecked()
    return 0.0, False


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (renamed_from_a_comprehension, "only renames"),
        (renamed_beside_a_reshape, "only renames"),
        (swapped, "the order is"),
        (with_a_jitclass, "jitclass"),
    ],
)
def test_it_is_refused(step, cause):
    with pytest.raises(tp.UsageError, match=cause):
        tp.compiled_env(reset, step, observe, state_size=1, **SPACES)()
