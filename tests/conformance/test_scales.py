"""What is learnt depends on no unit, offset or bound, on no rare extreme value, and on no feature that says nothing."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformReward
from hypothesis import given, settings
from hypothesis import strategies as st

import tropism as tp
from tests.conformance import tiny
from tests.conformance.tasks import Aim, Bandit, Ledge, Patience, Side, Together
from tests.sign import QUICK
from tropism.maths.rewards import Conditioner
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

quick = partial(settings, derandomize=True, deadline=None, database=None)
ENOUGH = QUICK | {"a2c": {"steps": 4096}, "es": {"steps": 1500}, "ars": {"steps": 1500}, "cem": {"steps": 1500}}
INF = np.inf


def trained(algo, env, **options):
    return tp.train(algo, env, eval_every=0, backend="sync", threads=1, **options).policy


def score(algo, env, **options):
    return tp.evaluate(trained(algo, env, **options), env, 50).mean_return


@pytest.mark.parametrize(
    ("low", "width", "bounds"),
    [
        (1e9, 2e9, None),
        (-1e9, 2e9, None),
        (1e-9, 2e-9, None),
        (100, 2, (100, INF)),
        (-52, 2, (-INF, -50)),
        (-100, 2, (-100, INF)),
        (1e9, 2e9, (1e9, INF)),
        (1e9, 2e9, (0, INF)),
        (-1, 2, (-1e10, 1e10)),
        (1e-6, 2e-6, (0, INF)),
        (-1e4, 2e4, (-INF, INF)),
    ],
)
def test_aim_is_learnt_within_any_bounds(low, width, bounds):
    assert score("ppo", partial(Aim, low, width, bounds), steps=20_000) > 0.9


@pytest.mark.parametrize("algo", ["sac", "ars"])
def test_aim_is_learnt_in_hertz_by_other_learners_too(algo):
    assert score(algo, partial(Aim, 1e9, 2e9), **QUICK[algo]) > 0.9


@quick(max_examples=6)
@given(st.sampled_from(["ppo", "a2c", "sac"]), st.integers(-40, 40), st.integers(-1000, 1000))
def test_a_run_takes_the_same_steps_in_any_unit_and_at_any_offset_of_actions_and_observations(algo, exponent, offset):
    def aims(low, width):
        policy = tiny.train(algo, partial(Aim, low, width, dtype=np.float64), steps=160, normalize_reward=False).policy
        return (policy.act_batch(low + width * np.array([[0.2], [0.8]]))[0] - low) / width

    np.testing.assert_allclose(aims(offset * 2.0**exponent, 2.0**exponent), aims(0.0, 1.0), atol=0.02)


def normalised(batches, probes, dtype=np.float32):
    observer = Policy(Box(-INF, INF, (1,), dtype), Discrete(2), PolicySettings()).observer
    for batch in batches:
        observer.update({"obs": np.array(batch, dtype)[:, None]})
    return observer.vector({"obs": torch.as_tensor(np.array(probes, dtype)[:, None])}).numpy().ravel()


@quick(max_examples=25)
@given(st.floats(-30, 6) | st.floats(8, 30), st.sampled_from([np.float32, np.float64]))
def test_a_feature_that_varies_only_by_float32s_rounding_is_constant(exponent, dtype):
    angles = np.random.default_rng(0).uniform(0, 7, 600).astype(np.float32)
    values = (np.sin(angles) ** 2 + np.cos(angles) ** 2) * np.float32(10**exponent)
    assert np.abs(normalised(np.split(values, 6), values, dtype)).max() < 1e-20


@quick(max_examples=25)
@given(st.sampled_from([0.001, 0.01, 0.3]), st.sampled_from([-1e9, 9999, 3e38]), st.sampled_from([1, 50, 3000]))
def test_no_outlier_moves_the_statistics_however_early_or_often_it_comes(share, outlier, batch):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(3000) < share, outlier, rng.normal(2, 0.5, 3000))
    values[0] = outlier
    np.testing.assert_allclose(normalised(values.reshape(-1, batch), [1.5, 2.5]), [-1, 1], atol=0.25)


@pytest.mark.parametrize(("values", "dtype"), [([1e7 - 2, 1e7 + 2], np.float64), ([1000, 1003], np.float16)])
def test_whole_numbers_are_never_taken_for_rounding(values, dtype):
    np.testing.assert_allclose(normalised([values * 50], values, dtype), [-1, 1], rtol=1e-5)


@pytest.mark.parametrize("share", [0.002, 0.01])
def test_rare_cues_keep_their_order_and_the_bulk_its_detail(share):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.001, 20_000) + (rng.random(20_000) < share) * rng.choice([1, 2], 20_000)
    usual, lesser, greater = normalised(np.split(values, 20), [0.001, 1, 2])
    assert 0.2 < usual < 1.2 and lesser > 4 and greater - lesser > 1


def test_a_feature_that_is_mostly_zero_keeps_its_plain_statistics():
    rng = np.random.default_rng(0)
    values = (rng.random(5000) < 0.05) * rng.exponential(30, 5000)
    np.testing.assert_allclose(normalised(np.split(values, 50), [30]), (30 - values.mean()) / values.std(), rtol=1e-4)


def with_no_echo(rng, number):
    return [1e9 if rng.random() < 0.005 else number]


def with_idle_features(rng, number):
    angles = rng.uniform(0, 7, 8).astype(np.float32)
    return [number, 0, *(np.sin(angles) ** 2 + np.cos(angles) ** 2)]


@pytest.mark.parametrize("changes", [{"show": with_no_echo}, {"show": with_idle_features}, {"offset": 1000.0}])
@pytest.mark.parametrize("algo", ENOUGH)
def test_side_is_learnt_despite(algo, changes):
    found = score(algo, partial(Side, continuous=algo == "sac", **changes), **ENOUGH[algo])
    assert found - changes.get("offset", 0) > 0.95


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_value_has_the_offset_of_its_rewards(algo):
    run = tp.train(algo, partial(Side, offset=1000.0), eval_every=0, **ENOUGH[algo])
    assert run.value([0.8]) == pytest.approx(1001, abs=0.4)


def test_an_offset_is_worth_the_steps_that_are_left():
    env = lambda: TransformReward(Bandit(), lambda reward: reward + 1000)  # noqa: E731
    run = tp.train("ppo", env, steps=8192, gamma=1.0, eval_every=0)
    assert [run.value([0.0]), run.value([0.7])] == pytest.approx([10_005, 3001.5], abs=3)


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 12_000), ("a2c", 12_000), ("dqn", 3000), ("sac", 2000)])
def test_a_task_with_no_state_is_learnt(algo, steps):
    assert score(algo, partial(Patience, algo == "sac"), steps=steps) == 2


def test_a_grid_of_floats_is_learnt_whatever_its_bounds():
    env = partial(Side, lambda rng, number: rng.normal(1 + 0.3 * number, 0.05, (8, 8, 2)), Box(-1e4, 1e4, (8, 8, 2)))
    assert score("ppo", env, steps=1024, rollout_steps=32, epochs=2, cnn="small") == 1


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "dqn", "es"])
def test_a_reward_that_is_an_input_is_read_alike_in_any_unit(algo, fused):
    def effect(unit):
        policy = tiny.train(algo, partial(Bandit, unit), core="gru", reward_input=True, fused=fused, steps=64).policy
        paid, unpaid = (policy.act([0.5], policy.act([0.0])[1], reward=reward)[1].hidden for reward in (unit, 0.0))
        return (paid - unpaid).norm().item()

    assert effect(2.0**-20) == pytest.approx(effect(1.0), rel=0.3)


def test_a_bandit_is_learnt_with_small_rewards():
    assert score("ppo", partial(Bandit, 0.01), steps=20_000, core="gru", reward_input=True) > 0.093


def test_evolution_with_curiosity_takes_the_same_steps_in_any_unit_of_reward():
    first, second = (tiny.train("es", partial(Side, unit=unit), curiosity="rnd").policy for unit in (1.0, 2.0**-20))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(("algo", "steps"), [("dqn", 10_000), ("ppo", 20_000)])
def test_a_crash_that_costs_a_million_is_avoided_and_the_rest_still_learnt(algo, steps):
    assert score(algo, Ledge, steps=steps) > 46


@pytest.mark.parametrize(("algo", "steps"), [("dqn", 10_000), ("ppo", 100_000)])
def test_a_small_gain_is_not_taken_at_a_rare_risk_of_such_a_crash(algo, steps):
    policy = trained(algo, partial(Ledge, chance=0.001), steps=steps)
    assert 2 not in policy.act_batch(np.float32([[-0.9], [-0.3], [0.3], [0.9]]))[0]


def test_a_catastrophe_just_outweighs_any_return_and_grows_while_it_is_paid():
    conditioner, rewards, costs = Conditioner(gamma=0.9), np.array([1.0] * 80 + [-1e6] * 20), []
    for review in range(20):
        conditioner.update(rewards, np.ones(100, bool), [], False, progress=review / 20)
        costs.append(-conditioner(rewards)[-1])
    assert costs[0] == pytest.approx(2 * 1 / (1 - 0.9)) and costs[-1] == pytest.approx(1e6)
    assert (conditioner(rewards)[:80] == 1).all()


def test_an_offset_stays_once_an_action_can_end_the_episode():
    conditioner, rewards = Conditioner(gamma=0.9), 1000 + np.arange(64.0) % 2
    conditioner.update(rewards, np.ones(64, bool), [8, 8], True, 0.0)
    assert conditioner(rewards).mean() == 0
    assert conditioner.update(rewards, np.ones(64, bool), [7], True, 0.0) and conditioner(rewards).mean() == 1000.5


@pytest.mark.parametrize("fused", [True, False])
def test_dqn_finds_choices_that_are_good_only_together(fused):
    assert score("dqn", Together, steps=900, hidden=(32,), fused=fused) == 1


def test_a_crash_is_remembered_for_rollouts_however_often_advantages_are_estimated():
    crashes = Conditioner(gamma=0.9).catastrophes
    crashes.update(np.array([1.0] * 80 + [-1e6] * 20), np.ones(100, bool), 0.9, progress=0)
    assert crashes.weight_of(np.array([-10.0, 10.0])) == 1
    crashes.update(np.ones(100), np.ones(100, bool), 0.9, progress=0)
    assert [crashes.weight_of(np.array([-1.0, 1.0])) for _ in range(3)] == pytest.approx([1 / 7] * 3)
