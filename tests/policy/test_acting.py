"""`act_batch` and `distribution`, held to `act`."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import tropism as tp
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

OBSERVATIONS = Dict({"where": Box(-1, 1, (3,)), "room": Discrete(4)})
ACTIONS = [Discrete(3, start=1), Box(0, 4, (2,)), MultiDiscrete([2, 3]), MultiBinary(2)]


def lively(actions, observations=OBSERVATIONS, squash=False, **settings):
    torch.manual_seed(0)
    policy = Policy(observations, actions, PolicySettings(hidden=(16,), core_size=8, **settings), squash=squash)
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter, 0, 0.3)
    return policy


@pytest.mark.parametrize("observer_version", [1, 2], ids=["autograd", "kernels"])
@pytest.mark.parametrize("core", ["none", "lstm"])
@pytest.mark.parametrize("actions", ACTIONS, ids=str)
def test_a_batch_acts_as_its_rows_do(actions, core, observer_version):
    policy = lively(actions, core=core, reward_input=core != "none", observer_version=observer_version)
    rng, state, states = np.random.default_rng(0), None, [None] * 5
    for _ in range(6):
        obs = {"where": rng.uniform(-1, 1, (5, 3)), "room": rng.integers(4, size=5)}
        starts, rewards = rng.random(5) < 0.3, rng.normal(size=5)
        masks = rng.permuted(np.tile([True, True, False], (5, 1)), axis=1) if isinstance(actions, Discrete) else None
        together, state = policy.act_batch(obs, state, starts, mask=masks, reward=rewards)
        for row in range(5):
            one, mask = {key: value[row] for key, value in obs.items()}, None if masks is None else masks[row]
            alone, states[row] = policy.act(one, None if starts[row] else states[row], mask=mask, reward=rewards[row])
            np.testing.assert_allclose(together[row], alone, atol=1e-5)
            assert together[row] in actions


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"obs": np.zeros(3)}, "leading axis"),
        ({"obs": np.full((2, 3), np.nan)}, "NaN"),
        ({"starts": [True] * 3}, "starts needs"),
        ({"reward": [1.0] * 3}, "reward needs"),
        ({"mask": [[1, 1]]}, "mask needs"),
        ({"obs": np.zeros((4, 3))}, "state has shape"),
    ],
)
def test_a_batch_whose_parts_do_not_match_is_refused(arguments, cause):
    policy = lively(Discrete(2), Box(-1, 1, (3,)), core="gru")
    _, state = policy.act_batch(np.zeros((2, 3)))
    with pytest.raises(tp.UsageError, match=cause):
        policy.act_batch(**{"obs": np.zeros((2, 3)), "state": state} | arguments)


def test_a_value_that_the_spaces_dtype_cannot_hold_is_refused():
    with pytest.raises(tp.UsageError, match="cannot hold"):
        lively(Discrete(2), Box(0, 255, (1,), np.uint8)).act([0.7])


def sampled(policy, **options):
    return policy.act_batch(np.ones((20_000, 1)), greedy=False, **options)[0]


def test_probabilities_are_those_of_the_actions_sampled():
    policy, mask = lively(Discrete(3), Box(-1, 1, (1,))), [1, 0, 1]
    shares = np.bincount(sampled(policy, mask=np.tile(mask, (20_000, 1)))) / 20_000
    np.testing.assert_allclose(policy.distribution([1], None, mask), shares, atol=0.015)
    policy = lively(MultiBinary(2), Box(-1, 1, (1,)))
    np.testing.assert_allclose(policy.distribution([1]), sampled(policy).mean(0), atol=0.015)
    assert list(map(len, lively(MultiDiscrete([2, 3]), Box(-1, 1, (1,))).distribution([1]))) == [2, 3]


@pytest.mark.parametrize("squash", [False, True])
def test_means_and_deviations_are_in_the_environments_units(squash):
    policy = lively(Box(10, 30, (2,)), Box(-1, 1, (1,)), squash)
    if not squash:
        policy.head.log_std.data.fill_(-2)
    low, middle, high = np.quantile(sampled(policy), [0.1587, 0.5, 0.8413], axis=0)
    np.testing.assert_allclose(policy.distribution([1]), [middle, (high - low) / 2], rtol=0.03)
