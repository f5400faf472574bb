import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

import tropism as tp
from tests.conformance import tiny
from tests.conformance.tasks import Line
from tests.probes import build


class Road(gym.Env):
    """It moves on by 1 at each step, from a start drawn for the episode, and its goal is beyond reach."""

    def __init__(self, length=6, falls=False):
        number = Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = Dict(observation=number, achieved_goal=number, desired_goal=number)
        self.action_space, self.length, self.falls = Box(-1, 1, (1,)), length, falls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.t = 100.0 * self.np_random.integers(1, 10**6), 0
        return self.observe(), {}

    def observe(self):
        parts = {"observation": self.t, "achieved_goal": self.start + self.t, "desired_goal": -1}
        return {key: np.array([value], float) for key, value in parts.items()}

    def step(self, action):
        self.t += 1
        obs, over, info = self.observe(), self.t == self.length, {"effort": 0.01 * self.t}
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info))
        return obs, reward, over and self.falls, over and not self.falls, info

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(-1) > 0.5).astype(float)


class Stopping(Road):
    """Its rules take one goal at a time, and for several give one wrong answer."""

    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0.5)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.5)


def sampled(env, rollouts=(30,), **options):
    small = {"hidden": (2,), "num_envs": 2, "normalize_reward": False, "gamma": 0.5, "backend": "sync"}
    loop = build("sac", env, **small | options).loop
    for steps in rollouts:
        rollout = loop.collector.collect(steps)
        loop.replay.add(rollout, loop.hindsight and loop.hindsight.beyond_rules(rollout))
    batch = loop.sample()
    obs = {path.removeprefix("obs."): leaf.ravel() for path, leaf in batch.windows.inputs.obs.items()}
    return batch, obs["observation"][batch.t], (obs["desired_goal"] - obs["achieved_goal"])[batch.t], obs


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 4), st.integers(12, 90), st.sampled_from([Road, Stopping]), st.booleans())
def test_goals_come_from_later_in_the_episode_and_returns_are_those_of_the_new_task(length, n, size, kind, falls):
    batch, ages, ahead, obs = sampled(partial(kind, length, falls), (25, 11), n_step=n, replay_size=size)
    assert np.array_equal(obs["desired_goal"][batch.t], obs["desired_goal"][batch.bootstrap_t])
    assert 0.65 < np.mean(ahead > 0) < 0.95
    stored = obs["observation"][batch.bootstrap_t] - ages
    for age, away, steps, found, discount in zip(ages, ahead, stored, batch.returns, batch.discounts):
        assert away < -99 or 1 <= away <= length - age
        arrives = kind is Stopping and away == steps
        assert steps <= n and not (kind is Stopping and 0 < away < steps)
        assert found == pytest.approx(-sum(0.5 ** (k - 1) for k in range(1, int(steps) + 1) if k != away))
        assert discount == (0 if arrives or (falls and age + steps == length) else 0.5**steps)


def test_every_later_step_is_as_likely_a_goal():
    _, ages, ahead, _ = sampled(partial(Road, 5), minibatch_size=8000)
    counts = np.bincount(ahead[(ages == 1) & (ahead > 0)].astype(int))
    np.testing.assert_allclose(counts / counts.sum(), [0, 0.25, 0.25, 0.25, 0.25], atol=0.04)


def test_an_episode_that_met_its_real_goal_goes_on_under_another():
    class Meeting(Stopping):
        def observe(self):
            return super().observe() | {"desired_goal": np.array([self.start + self.length])}

        def compute_terminated(self, achieved, desired, info):  # only a real goal, which is a multiple of 3, stops it
            return super().compute_terminated(achieved, desired, info) and desired[0] % 100 == 3

    batch, ages, ahead, _ = sampled(partial(Meeting, 3, falls=True), n_step=3)
    assert np.array_equal(batch.discounts == 0, ages + ahead == 3) and batch.discounts.any()


def test_a_recurrent_window_has_one_goal_and_ends_at_it():
    batch, _, ahead, _ = sampled(partial(Stopping, 20), core="gru", sequence_length=4, burn_in=3, n_step=1)
    goals = batch.windows.inputs.obs["obs.desired_goal"][:-1, :, 0]
    assert (goals == goals[0])[batch.windows.valid].all() and batch.windows.trained.any(0).all()
    assert (ahead == 1).any() and not ((ahead > -99) & (ahead < 1)).any()
    assert np.array_equal(batch.discounts == 0, ahead == 1)


def test_what_a_reward_owes_to_info_is_kept():
    batch, ages, ahead, _ = sampled(Tiring, n_step=1)
    np.testing.assert_allclose(batch.returns, (ahead == 1) - 1 - 0.01 * (ages + 1), atol=1e-6)
    assert (ahead == 1).any()


def test_a_scaled_reward_is_relabelled_at_its_scale():
    batch, _, ahead, _ = sampled(lambda: gym.wrappers.TransformReward(Road(), lambda r: 3 * r), n_step=1)
    assert (ahead == 1).any() and np.array_equal(batch.returns, 3 * (ahead == 1) - 3)


def test_a_reward_that_the_rules_cannot_reproduce_is_not_relabelled():
    class Costly(Road):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward - 0.1 * self.t, *rest

    with pytest.warns(UserWarning, match="without hindsight: a step earned"):
        assert (sampled(Costly, n_step=1)[2] < 0).all()


def test_a_rule_that_is_wrong_on_a_batch_for_some_goals_is_asked_one_at_a_time():
    class Pen(Road):
        def compute_reward(self, achieved, desired, info):
            wrong = np.ndim(achieved) == 2 and np.abs(achieved - desired).sum(-1) == 2  # no trial step is 2 from a goal
            return super().compute_reward(achieved, desired, info) + wrong

    batch, _, ahead, _ = sampled(Pen, n_step=1)
    assert (ahead == 3).any() and np.array_equal(batch.returns, (ahead == 1) - 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (10, 0), (0.01, -0.01)])
def test_a_goal_that_ends_the_episode_needs_no_compute_terminated(scale, shift):
    def env():
        return gym.wrappers.TransformReward(Line(), lambda reward: scale * reward + shift)

    run = tp.train("dqn", env, steps=2500, hidden=(64, 64), eval_every=2500, eval_episodes=50)
    assert run.history[-1]["eval_is_success"] == 1
    batch = run._agent.learner.loop.sample()
    achieved, desired = (
        batch.windows.inputs.obs[f"obs.{key}_goal"].ravel()[batch.bootstrap_t] for key in ("achieved", "desired")
    )
    assert np.array_equal(batch.discounts == 0, achieved == desired)


class Ruleless(gym.Env):
    observation_space, action_space = Road().observation_space, Road().action_space

    def reset(self, *, seed=None, options=None):
        return {key: np.zeros(1) for key in self.observation_space}, {}


def test_goals_that_cannot_be_relabelled_are_named_unless_hindsight_is_off():
    with pytest.warns(UserWarning, match="without hindsight: it has no method compute_reward"):
        build("sac", Ruleless, backend="sync")
    with warnings.catch_warnings(action="error"):
        assert (sampled(Road, hindsight=False)[2] < 0).all()


def test_a_goal_that_never_varies_is_still_seen():
    policy = tiny.train("sac", Road).policy
    assert (policy.observer.normalizer.var > 0).all()


class Bits(gym.Env):
    """Flip one bit at a time until they match the goal, which chance all but never does."""

    def __init__(self, n=12):
        self.observation_space = Dict(achieved_goal=MultiBinary(n), desired_goal=MultiBinary(n))
        self.action_space, self.n = Discrete(n), n

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.n), dtype=np.int8)
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        met = bool(self.compute_terminated(self.bits, self.goal, {}))
        return (
            {"achieved_goal": self.bits.copy(), "desired_goal": self.goal},
            met - 1.0,
            met,
            False,
            {"is_success": met},
        )

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


@pytest.mark.parametrize("hindsight", [True, False])
def test_dqn_flips_bits_only_with_hindsight_and_evaluation_logs_the_success_rate(hindsight):
    options = {"max_episode_steps": 12, "hidden": (64,), "lr": 3e-3, "steps": 8000, "eval_every": 8000}
    rate = tp.train("dqn", Bits, hindsight=hindsight, **options).history[-1]["eval_is_success"]
    assert rate > 0.8 if hindsight else rate < 0.2


@pytest.mark.parametrize("core", ["none", "gru"])
def test_a_run_with_hindsight_resumes_exactly(core, tmp_path):
    tiny.train("sac", Stopping, core=core, out=tmp_path / "whole")
    with tiny.start("sac", Stopping, core=core, out=tmp_path / "broken") as broken:
        next(broken), next(broken), next(broken)
    tp.resume(tmp_path / "broken", env=Stopping)
    assert tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "broken")) == []


class Lenient(Road):
    reach = 0.5

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).sum(-1) > self.reach).astype(float)


def test_the_rules_follow_set_env_and_a_resume(tmp_path):
    with tiny.start("sac", Lenient, out=tmp_path, minibatch_size=200, normalize_reward=False) as run:
        next(run), next(run)
        run.set_env(reach=99)
    with warnings.catch_warnings(action="error"), tp.Run.resume(tmp_path, env=Lenient) as resumed:
        for each in run, resumed:
            assert np.mean(each._agent.learner.loop.sample().returns == 0) > 0.7


def test_a_hidden_goal_is_named():
    with pytest.warns(UserWarning, match="without hindsight.*obs_keys"):
        tiny.start("sac", Road, obs_keys=["observation", "desired_goal"])


class Tiring(Lenient):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["effort"]


class Arriving(Tiring):
    """Its real goal is 2 beyond its last step, so an episode ends there only while `reach` is more than that."""

    reach = 2.5

    def observe(self):
        return super().observe() | {"desired_goal": np.array([self.start + self.length + 2])}

    def compute_terminated(self, achieved, desired, info):
        return np.abs(achieved - desired).sum(-1) <= self.reach


def after_set_env(env, **values):
    loop = build("sac", env, hidden=(2,), normalize_reward=False, minibatch_size=400, backend="sync").loop
    loop.collect(1.0)
    loop.hindsight.set_env(values)
    batch = loop.sample()
    obs = {
        path.removeprefix("obs."): leaf.ravel()[batch.bootstrap_t] for path, leaf in batch.windows.inputs.obs.items()
    }
    return batch, obs["observation"], obs["desired_goal"] - obs["achieved_goal"]


def test_a_change_of_the_rules_is_not_taken_for_a_cost_or_for_a_fall():
    batch, ages, ahead = after_set_env(partial(Arriving, falls=True), reach=0.5)
    new = ages + ahead <= 6
    np.testing.assert_allclose(batch.returns[new], ((ahead == 0) - 1 - 0.01 * ages)[new], atol=1e-6)
    assert np.array_equal(batch.discounts[new] == 0, ahead[new] == 0) and (ages[new] == 6).any()

    batch, ages, ahead = after_set_env(partial(Arriving, falls=True), reach=-1)  # which no goal meets
    assert batch.discounts[ages + ahead <= 6].all()


def test_a_scaled_reward_keeps_its_scale_after_set_env():
    batch, _, ahead = after_set_env(lambda: gym.wrappers.TransformReward(Lenient(), lambda r: 3 * r), reach=1.5)
    assert np.array_equal(batch.returns, 3 * (np.abs(ahead) < 2) - 3) and (ahead == 1).any()


def test_what_the_rules_do_not_explain_is_resumed_exactly(tmp_path):
    env = partial(Arriving, falls=True)
    for name in "whole", "broken":
        with tiny.start("sac", env, out=tmp_path / name, replay_size=40) as run:
            next(run), next(run)
            run.set_env(reach=0.5)
            next(run)
            if name == "whole":
                run.finish()
    tp.resume(tmp_path / "broken", env=env)
    assert tiny.differences(tiny.learned(tmp_path / "whole"), tiny.learned(tmp_path / "broken")) == []


def test_a_scaled_reward_is_noticed_though_nearly_all_are_zero():
    class Rare(Road):
        def observe(self):
            return super().observe() | {"desired_goal": np.array([self.start + self.length])}

        def compute_reward(self, achieved, desired, info):
            return 1 + super().compute_reward(achieved, desired, info)

    batch, *_ = sampled(
        lambda: gym.wrappers.TransformReward(Rare(150), lambda r: 100 * r), (150, 150), minibatch_size=999
    )
    assert set(batch.returns) == {0, 100}


def test_a_cost_that_the_trial_step_lacked_is_kept():
    class Bumping(Road):
        def step(self, action):
            obs, reward, *ends, _ = super().step(action)
            return obs, reward - 5 * (self.t == 3), *ends, {"bump": 5} if self.t == 3 else {}

        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, desired, info) - info.get("bump", 0)

    with warnings.catch_warnings(action="error"):
        batch, ages, ahead, _ = sampled(Bumping, n_step=1)
    assert np.array_equal(batch.returns, (ahead == 1) - 1 - 5 * (ages == 2)) and (ahead[ages == 2] == 1).any()


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        ("compute_reward", lambda achieved, desired, info: info["effort"]),
        ("compute_reward", lambda achieved, desired, info: info.get("is_success", 0) - abs(achieved - desired).sum()),
        ("compute_terminated", lambda achieved, desired, info: info["is_success"]),
    ],
)
def test_rules_that_take_the_outcome_from_info_are_named(method, rule):
    class Told(Road):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, info | {"is_success": False}

    setattr(Told, method, staticmethod(rule))
    with pytest.warns(UserWarning, match="without hindsight: its rules read from info whether the goal is met"):
        assert build("sac", Told, backend="sync").loop.hindsight is None


@pytest.mark.parametrize(
    ("achieved", "desired"),
    [(Discrete(10), Discrete(4)), (Box(0, 9, (1,)), Box(0, 9, (1,), np.int64)), (Box(0, 9, (1,)), Box(0, 9, (2,)))],
)
def test_goals_whose_spaces_do_not_fit_are_named(achieved, desired):
    class Unfit(Road):
        def __init__(self):
            super().__init__()
            self.observation_space = Dict(achieved_goal=achieved, desired_goal=desired)

        def observe(self):
            return {key: np.zeros(space.shape, space.dtype) for key, space in self.observation_space.items()}

    with pytest.warns(UserWarning, match="without hindsight: its achieved_goal does not fit"):
        build("sac", Unfit, backend="sync")


def test_the_trial_takes_only_legal_actions():
    class Strict(Bits):
        def action_masks(self):
            return np.arange(self.n) == 7

        def step(self, action):
            assert action == 7
            return super().step(action)

    assert build("dqn", Strict, backend="sync").loop.hindsight
