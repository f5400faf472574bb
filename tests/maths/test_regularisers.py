import pytest
import torch
from torch.autograd.functional import jacobian

from tropism.maths import regularisers
from tropism.nets.cores import Core

VALID = torch.tensor([[True, True], [True, False], [False, False]])
STEPS = [(0, 0), (0, 1), (1, 0)]


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_value_and_gradients(ours, definition, leaves):
    torch.testing.assert_close(ours, definition)
    torch.testing.assert_close(*(torch.autograd.grad(v, leaves, retain_graph=True) for v in (ours, definition)))


def squared_jacobian(core, x, states):
    squares = [jacobian(lambda s, at=at: core.step(x[at], s), states[at], create_graph=True).square() for at in STEPS]
    return sum(square.sum() for square in squares) / len(STEPS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_activity_is_the_mean_squared_norm_over_valid_steps():
    rates = random(3, 2, 4)
    definition = sum(rates[at] @ rates[at] for at in STEPS) / 3
    assert_same_value_and_gradients(regularisers.activity(rates, VALID), definition, [rates])
    assert regularisers.activity(rates, torch.zeros_like(VALID)) == 0


def test_weights_is_the_sum_of_squared_frobenius_norms():
    a, b = random(3, 4), random(2, 5)
    assert_same_value_and_gradients(regularisers.weights(a, b), a.norm() ** 2 + b.norm() ** 2, [a, b])


def test_the_closed_form_for_a_tanh_rnn_is_the_squared_jacobian():
    core, x, states = Core("rnn", 3, 4).double(), random(3, 2, 3), random(3, 2, 4)
    ours = regularisers.tanh_dynamics(core.step(x, states), core.layer.weight_hh_l0, VALID)
    assert_same_value_and_gradients(ours, squared_jacobian(core, x, states), [x, states, *core.parameters()])


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_estimate_for_any_core_averages_to_the_squared_jacobian(kind):
    core = Core(kind, 3, 2).double()
    x, states = random(3, 2, 3), random(3, 2, core.state_size)
    every_sign = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0]).double()] * core.state_size)
    estimates = [
        regularisers.dynamics(lambda s: core.step(x, s), states, v.expand_as(states), VALID) for v in every_sign
    ]
    mean = torch.stack(estimates).mean()
    assert_same_value_and_gradients(mean, squared_jacobian(core, x, states), [x, states, *core.parameters()])


def test_rate_fit_skips_what_was_not_recorded():
    units, rates = random(3, 2, 2), torch.randn(3, 2, 2).double()
    rates[0, 1], rates[1, 0, 1] = torch.nan, torch.nan
    definition = ((units[0, 0] - rates[0, 0]).square().sum() + (units[1, 0, 0] - rates[1, 0, 0]) ** 2) / 2
    assert_same_value_and_gradients(regularisers.rate_fit(units, rates, VALID), definition, [units])
