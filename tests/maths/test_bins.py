import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tropism.maths.bins import Bins

FIVE = Bins(5, 2.0)  # -2, -1, 0, 1, 2


def logits(*probabilities):
    return torch.tensor([probabilities]).clamp_min(1e-30).log()


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0, 0, 0.2, 0.8, 0]),
        (0.25, 0.5, [0, 0, 0.35, 0.65, 0]),  # 0 moves to 0.25, and 1 to 0.75
        (-0.5, 0.0, [0, 0.5, 0.5, 0, 0]),  # after a termination
        (1.5, 1.0, [0, 0, 0, 0.1, 0.9]),  # 2.5 is beyond the last bin
        (-9.0, 1.0, [1, 0, 0, 0, 0]),
    ],
)
def test_a_target_shares_each_moved_return_between_its_neighbours(reward, discount, expected):
    target = FIVE.project(
        FIVE.distribution(logits(0, 0, 0.2, 0.8, 0)), torch.tensor([reward]), torch.tensor([discount])
    )
    np.testing.assert_allclose(target[0], expected, atol=1e-6)
    assert FIVE.at_edge(target) == pytest.approx(expected[0] + expected[-1], abs=1e-6)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 70), st.floats(0, 1), st.floats(-1, 1))
def test_a_target_within_reach_keeps_its_mean(size, discount, share):
    bins, following = Bins(size, 7.0), torch.randn(3, size, generator=torch.Generator().manual_seed(size))
    reward = share * 7 * (1 - discount)
    target = bins.project(bins.distribution(following), torch.full((3,), reward), torch.full((3,), discount))
    np.testing.assert_allclose(target.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(target @ bins.returns(target), reward + discount * bins.mean(following), atol=1e-4)


def test_the_loss_is_cross_entropy_or_for_one_output_half_the_squared_error():
    outputs, target = logits(0.1, 0.2, 0.4, 0.2, 0.1), torch.tensor([[0, 0.5, 0.5, 0, 0]])
    assert FIVE.loss(outputs, target).item() == pytest.approx(-0.5 * math.log(0.2 * 0.4))
    plain = Bins(1, 2.0)
    target = plain.project(torch.tensor([[10.0]]), torch.tensor([1.0]), torch.tensor([0.5]))
    assert plain.loss(torch.tensor([[2.0]]), target).item() == 8


def test_a_return_of_nan_gives_a_target_of_nan():
    assert FIVE.project(torch.full((1, 5), 0.2), torch.tensor([math.nan]), torch.ones(1)).isnan().any()
