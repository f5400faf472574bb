import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from tropism import UsageError
from tropism.analysis import fixed_points
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

RNG = np.random.default_rng
ROOT = 0.9575040240772688  # of h = tanh(2h)


@pytest.mark.parametrize("seed", range(3))
def test_three_bistable_units_have_27_fixed_points_and_8_stable(seed):
    found = fixed_points(lambda h: torch.tanh(2 * h), RNG(seed).uniform(-1.5, 1.5, (500, 3)))
    assert (len(found), found.stable.sum(), len(found.slow_states)) == (27, 8, 0)
    assert len({tuple(np.rint(state)) for state in found.states}) == 27
    np.testing.assert_allclose(found.states, ROOT * np.rint(found.states), atol=1e-11)
    assert (np.abs(found.states[found.stable]) > 0.9).all()
    np.testing.assert_allclose(found.eigenvalues, -np.sort(-2 * (1 - found.states**2)), atol=1e-9)


@pytest.mark.parametrize(
    "step",
    [lambda h: h + 1, lambda h: h + torch.exp(-h), lambda h: h + torch.sigmoid(h), torch.log],
    ids=["drift", "fading drift", "saturating drift", "partly undefined"],
)
def test_a_map_with_no_fixed_point_gives_none(step):
    found = fixed_points(step, RNG(0).normal(size=(20, 2)), iterations=100)
    assert found.states.shape == found.eigenvalues.shape == (0, 2)
    assert found.stable.shape == (0,)


def test_a_ghost_is_labelled_slow_and_not_passed_off_as_fixed():
    found = fixed_points(lambda h: h + h**2 + 1e-6, RNG(0).normal(size=(20, 1)))
    assert len(found) == 0
    np.testing.assert_allclose(found.slow_states[0], 0, atol=1e-4)
    np.testing.assert_allclose(found.slow_residuals[0], 1e-6, rtol=1e-2)


def test_a_line_attractor_is_found_and_not_called_stable():
    found = fixed_points(lambda h: h @ torch.full((2, 2), 0.5), RNG(0).normal(size=(10, 2)))
    assert len(found) > 5 and not found.stable.any()
    np.testing.assert_allclose(found.states[:, 0], found.states[:, 1], atol=1e-10)


def test_a_linear_system_far_from_the_starts_gives_its_own_matrices():
    a, b = torch.tensor([[0.6, -0.7], [0.7, 0.6]]), torch.tensor([[100.0], [50.0]])  # float32, in a closure
    found = fixed_points(lambda x, h: h @ a.T + x @ b.T, RNG(0).normal(size=(5, 2)), inputs=[3.0], iterations=20)
    exact = np.linalg.solve(np.eye(2) - a.double().numpy(), 3 * b.double().numpy()).T
    np.testing.assert_allclose(found.states, exact, rtol=1e-12)
    np.testing.assert_allclose(found.jacobians[0], a)
    np.testing.assert_allclose(found.input_jacobians[0], b)
    np.testing.assert_allclose(np.sort_complex(found.eigenvalues[0]), [0.6 - 0.7j, 0.6 + 0.7j], rtol=1e-6)


def test_a_gru_trained_on_the_three_bit_flip_flop_has_eight_stable_points():
    torch.manual_seed(0)
    gru, readout = nn.GRU(3, 16), nn.Linear(16, 3)
    optimizer = torch.optim.Adam([*gru.parameters(), *readout.parameters()], 3e-2)
    for _ in range(250):
        pulses = torch.randn(24, 64, 3).sign() * (torch.rand(24, 64, 3) < 0.15)
        pulses[0] = torch.randn(64, 3).sign()
        latest = (torch.arange(24)[:, None, None] * (pulses != 0)).cummax(0).values
        hidden = gru(pulses)[0]
        optimizer.zero_grad()
        (readout(hidden) - pulses.gather(0, latest)).square().mean().backward()
        optimizer.step()

    found = fixed_points(lambda x, h: gru(x[None], h[None])[1][0], hidden[-4:], inputs=np.zeros(3), iterations=200)
    memories = readout(torch.tensor(found.states[found.stable], dtype=torch.float32)).detach().numpy()
    assert found.stable.sum() == len({tuple(bits) for bits in np.sign(memories)}) == 8


def test_a_module_is_left_as_it_was_found():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Tanh())
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        assert len(fixed_points(module, RNG(0).normal(size=(10, 3)))) >= 1
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and all(p.requires_grad and p.grad is None for p in module.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("core", ["rnn", "gru", "lstm"])
def test_a_policy_settles_on_its_stable_point_when_its_observation_is_held(core):
    torch.manual_seed(0)
    policy = Policy(Box(-1, 1, (2,)), Box(-1, 1, (1,)), PolicySettings(core=core, core_size=6, action_input=False))
    obs, state = np.array([0.5, -0.3], np.float32), None
    for _ in range(300):
        _, state = policy.act(obs, state)
    found = fixed_points(policy, RNG(0).normal(size=(20, policy.memory.state_size)), obs=obs)
    assert np.abs(found.states[found.stable] - state.hidden.numpy()).max(axis=1).min() < 1e-4
    assert found.input_jacobians.shape[1:] == (policy.memory.state_size, 64)
    assert policy.memory.core.layer.weight_hh_l0.dtype == torch.float32


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h: h[:, :1], "shaped like the states"),
        (lambda h: np.tanh(h), "written in PyTorch"),
        (lambda h: h + torch.randn_like(h), "different results"),
        (lambda h: h.detach().tanh(), "hides its gradient"),
        (nn.GRUCell(3, 2), "step\\(inputs, states\\)"),
    ],
)
def test_a_wrong_step_is_refused_by_name(step, message):
    with pytest.raises(UsageError, match=message):
        fixed_points(step, np.ones((4, 2)))


def test_each_start_can_have_an_input_of_its_own():
    inputs = np.array([[[-2.0], [0.0], [np.nan]], [[0.0], [0.0], [2.0]]])  # padded, as a recording is
    starts = np.array([[[1.0], [0.8], [np.nan]], [[-0.8], [0.9], [-1.0]]])
    found = fixed_points(lambda x, h: torch.tanh(0.5 * h + x), starts, inputs)
    held = inputs.ravel()[found.origins, None]
    assert sorted(held.ravel()) == [-2, 0, 2]  # three starts share an input, and so a point
    np.testing.assert_allclose(found.states, np.tanh(0.5 * found.states + held), atol=1e-12)
    np.testing.assert_allclose(found.input_jacobians[:, 0], 1 - found.states**2)
    assert len(fixed_points(lambda x, h: 0.5 * h + 0 * x, starts, inputs)) == 3  # one place, under three inputs
    with pytest.raises(UsageError, match="one for each start"):
        fixed_points(lambda x, h: h + x, starts, inputs[0])
