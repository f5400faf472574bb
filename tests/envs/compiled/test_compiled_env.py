import copy
import itertools
import math
import pickle
import sys
from functools import partial
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from numba import njit

import tropism as tp
from tropism.envs.check import check
from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.settings import Settings

SMALL = {"hidden": (8,), "eval_every": 0, "max_episode_steps": 7}
PPO = SMALL | {"num_envs": 3, "rollout_steps": 16, "minibatch_size": 48, "epochs": 1, "steps": 96}
ES = SMALL | {"population": 16, "steps": 10**6, "greedy": False}


def reset(state, params, rng):
    state[0], state[1] = rng.random(), params.start[1]


def step(state, action, params, rng):
    for i in range(len(action)):
        state[1] += (i + 1) * action[i]
    state[0] += 0.01 * state[1] - params.drag * rng.random()
    return -abs(state[0]), state[0] < -0.2


def observe(state, params, obs):
    obs[0], obs[1] = state[0] + params.far, state[1]


def mask(state, params, legal):
    legal[0], legal[3] = False, state[0] > 0.5


def make(action_space=None, step=step, **changes):
    given = {"state_size": 2, "params": {"drag": 0.1, "start": [0.0, 0.5], "far": 0.0}}
    given |= {"observation_space": Box(-1e7, 1e7, (2,)), "action_space": action_space or Box(-1, 1, (1,))}
    return tp.compiled_env(reset, step, observe, **given | changes)


Boat = tp.compiled_env(
    reset,
    step,
    observe,
    state_size=2,
    params={"drag": 0.1, "start": [0.0, 0.5], "far": 0.0},
    observation_space=Box(-1e7, 1e7, (2,)),
    action_space=Box(-1, 1, (1,)),
)
VARIANTS = {
    "Box": partial(make, Box(np.array([[0], [-3]]), np.array([[1], [2]]), dtype=np.float64)),
    "whole Box": partial(make, Box(-3, 3, (2,), np.int32), observation_space=Box(-1e7, 1e7, (2, 1), np.float64)),
    "Discrete": partial(make, Discrete(4, start=-2), mask=mask),
    "MultiDiscrete": partial(make, MultiDiscrete([2, 2], start=[-1, 3]), mask=mask),
    "MultiBinary": partial(make, MultiBinary(2), mask=mask),
}


def weights(run):
    return np.concatenate([value.numpy().ravel() for value in run.policy.state_dict().values()])


def first_step(env):
    env.reset(seed=3)
    return env.step(np.zeros(1, np.float32))


@pytest.mark.parametrize(("variant", "core"), [*((name, "none") for name in VARIANTS), ("Discrete", "gru")])
def test_the_rollout_kernel_learns_what_the_gymnasium_class_does(variant, core):
    fast, slow = (tp.train("ppo", VARIANTS[variant](), backend=b, core=core, **PPO) for b in ("auto", "sync"))
    assert fast.settings.backend == "native"
    np.testing.assert_array_equal(weights(fast), weights(slow))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_episode_kernel_plays_what_the_gymnasium_class_does_even_far_from_zero(variant):
    found = []
    for backend in ("native", "sync"):
        with tp.Run("es", VARIANTS[variant](), backend=backend, env_args={"far": 4e6}, **ES) as run:
            next(run)
            found.append(weights(run))
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6)


def test_a_resumed_run_draws_what_an_unbroken_one_does(tmp_path):
    with tp.Run("ppo", Boat, out=tmp_path, **PPO) as run:
        next(run)
    np.testing.assert_array_equal(weights(tp.resume(tmp_path, env=Boat)), weights(tp.train("ppo", Boat, **PPO)))


def test_the_generator_draws_what_numpy_draws():
    def draw(state, action, params, rng):
        state[0], state[1] = rng.uniform(-1, 2) + rng.random() + rng.normal(), rng.integers(2, 9)
        return 0, False

    env = make(step=draw)()
    for seed in (0, 1, 2**31 - 1, 2**32, 2**63 - 1):
        env.reset(seed=seed)
        rng, expected = np.random.default_rng(seed), np.zeros(2)
        assert env.state[0] == rng.random()
        for _ in range(20):
            env.step([0.0]), draw(expected, None, None, rng)
            np.testing.assert_array_equal(env.state, expected)


def test_params_are_keywords_and_attributes():
    env = Boat(drag=0, start=[0, 2, 3])
    assert (env.drag, Boat.drag, env.reset(seed=0)[0][1]) == (0.0, 0.1, 2)
    env.far, env.start[1] = 10, 5
    assert env.reset(seed=0)[0].tolist() == [pytest.approx(10 + np.random.default_rng(0).random()), 5]
    with pytest.raises(tp.UsageError, match="Did you mean 'drag'"):
        tp.train("ppo", Boat, env_args={"darg": 1})
    with pytest.raises(tp.UsageError, match="'drag' must be one number"):
        env.drag = [1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("kind", [Boat, make()])
def test_a_copy_carries_on_the_same_episode(kind, clone):
    env = kind(drag=0.3)
    first_step(env)
    other = clone(env)
    np.testing.assert_equal(other.step([1.0]), env.step([1.0]))


class Drawn(Boat):
    drag = 0.2

    def render(self):
        return str(self.state)


class Paid(Boat):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1.0, *rest


def test_the_native_backend_is_taken_only_where_it_skips_nothing(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Boat-v0", Boat, kwargs={"drag": 0.2}, max_episode_steps=9)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    for source in (Drawn, lambda: Boat(drag=0.2), "Boat-v0", lambda: gym.make("Boat-v0")):
        assert Task(source, Settings()).open(2).params.values()["drag"] == 0.2
    drags = itertools.count()
    for source in (Paid, lambda: gym.wrappers.ClipReward(Boat(), 0, 1), lambda: Boat(drag=next(drags))):
        assert Task(source, Settings()).local().backend == "sync"


def test_an_edit_to_a_helper_or_a_variable_takes_effect_at_once(monkeypatch):
    physics = ModuleType("physics")
    monkeypatch.setitem(sys.modules, "physics", physics)
    exec("GAIN = 2.0\ndef pay(): return GAIN", vars(physics))

    def paid(state, action, params, rng):
        return physics.pay(), False

    kind = make(step=paid)
    assert first_step(kind())[1] == 2
    physics.GAIN = 3.0
    assert first_step(kind())[1] == 3
    exec("def pay(): return -GAIN", vars(physics))
    assert first_step(kind())[1] == -3


@njit
def poke(state, index):
    state[index] = 1.0  # fault: 1


def root(x):
    y = np.sqrt(x)  # fault: 2
    return 2 * y


def faulty(state, action, params, rng):
    if rng.random() < 0.2:
        if params.far == 1:
            poke(state, 2)
        if params.far == 2:
            state[1] = root(-1.0)
        if params.far == 3:
            raise ValueError("sunk")  # fault: 3
        if params.far == 4:
            return 1 / state[2 - len(state)] / 0.0, False  # fault: 4
        if params.far == 5:
            state[1] = math.log(-1.0)  # fault: 5
        if params.far == 6:
            state[FAR_AWAY] = 0.0  # fault: 6
        if params.far == 7:
            state[FAR_AWAY[:1]] = state[FAR_AWAY].sum()  # fault: 7
        if params.far == 8:
            state += state[:0]  # fault: 8
    return 0.0, False


FAR_AWAY = np.array([0, 2])
FAULTS = {1: "IndexError", 2: r"NaN in state\[1\]", 3: "sunk", 4: "infinity in the reward", 5: "NaN", 6: "IndexError"}
FAULTS |= {7: "IndexError", 8: "broadcast"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_traced_to_its_line_by_training_and_by_check(fault):
    kind, message = make(step=faulty), rf'(?s){FAULTS[fault]}.*test_compiled_env.py", line \d+\n.*# fault: {fault}'
    for algo, settings in (("ppo", PPO), ("es", ES)):
        with pytest.raises(RunError, match=message):
            tp.train(algo, kind, env_args={"far": fault}, **settings)
    finding = check(Task(kind, Settings(env_args={"far": fault})), 100).findings[0]
    assert finding.level == "error" and f"# fault: {fault}" in finding.text


def test_check_finds_nothing_wrong_with_a_sound_environment():
    assert check(Task(VARIANTS["Discrete"](), Settings(max_episode_steps=20)), 100).findings == []


def unknown(params):
    return params.darg  # here


def calls_unknown(state, action, params, rng):
    return unknown(params), False


def forgets_the_ending(state, action, params, rng):  # here
    return 1.0


def draws_globally(state, action, params, rng):
    return np.random.rand(), False  # noqa: NPY002  # here


def imports(state, action, params, rng):
    import os  # here

    return os.getpid(), False


def writes_to_params(state, action, params, rng):
    params.start[0] = 1.0  # here
    return 1.0, False


def renames(state, action, params, rng):
    state = state + 1  # here
    return state[0], False


def indexes_unchecked(state, action, params, rng):
    return state.flat[2], False  # here


WRONG = [calls_unknown, forgets_the_ending, draws_globally, imports, writes_to_params, renames, indexes_unchecked, root]


@pytest.mark.parametrize("wrong", WRONG)
def test_a_function_that_cannot_be_compiled_is_refused_with_its_line(wrong):
    with pytest.raises(tp.UsageError, match=r'test_compiled_env.py", line \d+\n.*(# here|def root)'):
        tp.train("ppo", make(step=wrong))


def test_a_mask_that_allows_nothing_is_refused():
    with pytest.raises(RunError, match=r"(?s)no legal action.*def mask"):
        tp.train("ppo", make(MultiDiscrete([1, 3]), mask=mask), **PPO)


def test_other_observation_spaces_work_or_are_refused_by_name():
    def count(state, params, obs):
        obs[0] = state[1]

    spaces = {"observation_space": Discrete(9), "action_space": Discrete(2)}
    kind = tp.compiled_env(reset, step, count, state_size=2, params={"drag": 0.0, "start": [0.0, 1.0]}, **spaces)
    fast, slow = (tp.train("ppo", kind, backend=backend, **PPO) for backend in ("native", "sync"))
    np.testing.assert_array_equal(weights(fast), weights(slow))
    with pytest.raises(RunError, match=r"wrote 0\.5"):
        kind(start=[0, 0.5]).reset()
    with pytest.raises(tp.UsageError, match="not a Dict"):
        make(observation_space=Dict(a=Discrete(2)))
