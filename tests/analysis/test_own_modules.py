"""Opening up a user's module: by the names of its submodules, and by its own state."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import tropism as tp
from tests.policy import forms
from tropism import analysis
from tropism.analysis import Add, Cut, Recording, Silence
from tropism.settings.policy import PolicySettings


def policy_of(env, settings=None, **modules):
    return tp.Policy(env.observation_space, env.action_space, PolicySettings(**settings or {}), **modules)


@pytest.fixture
def env():
    torch.manual_seed(0)
    return gym.make("Pendulum-v1", max_episode_steps=6)


def test_submodules_are_recorded_by_name_and_saved(env, tmp_path):
    network = forms.BatchFirst(3, 1)
    recording = analysis.record(policy_of(env, network=network), env, 2)
    assert list(recording.taps) == ["linear", "rnn", "mean", "log_std"]
    expected = network.linear(torch.tensor(recording.observations)).detach()
    np.testing.assert_allclose(recording["linear"], expected, atol=1e-6)
    np.testing.assert_allclose(recording.hidden, network.rnn(expected.tanh())[0].detach(), atol=1e-6)
    recording.window(0.1).save(tmp_path / "late.npz")
    np.testing.assert_array_equal(Recording.load(tmp_path / "late.npz")["rnn"], recording.hidden[:, 2:])


def test_a_submodule_or_the_state_is_perturbed(env):
    network = forms.BatchFirst(3, 1)
    policy = policy_of(env, network=network)
    silenced = analysis.perturb(policy, env, Silence("rnn", start=2)).perturbed
    np.testing.assert_allclose(silenced.actions[:, 2:], 2 * network.mean.bias.item(), atol=1e-6)
    pulsed = analysis.perturb(policy, env, Add("state", 1.0, units=[3], start=1, stop=2))
    assert (pulsed.distance("actions")[:, :2] == 0).all() and (pulsed.distance("actions")[:, 2] > 0).all()
    assert not analysis.perturb(policy, env, Add("obs", 1.0), Cut("linear")).distance("actions").any()
    with pytest.raises(tp.UsageError, match="Did you mean 'linear'"):
        analysis.perturb(policy, env, Silence("liner"))


def test_a_name_that_is_taken_has_its_keyword_before_it_and_a_reused_submodule_is_no_site(env):
    shared = nn.Tanh()
    encoder, network = nn.Sequential(nn.Linear(3, 4), shared, nn.Linear(4, 4), shared), nn.Sequential(nn.Linear(4, 1))
    recording = analysis.record(policy_of(env, encoder=encoder, network=network), env, 1)
    assert list(recording.taps) == ["encoder.0", "2", "network.0"]


def test_the_fixed_points_of_a_users_gru_are_those_of_the_built_in_core(env):
    class Own(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.gru, self.last = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 1)
            self.gru.load_state_dict(layer.state_dict())

        def forward(self, obs, state):
            out, state = self.gru(obs, state)
            return self.last(out), state

    settings = {"core": "gru", "core_size": 4, "hidden": (), "action_input": False, "normalize_obs": False}
    built_in = policy_of(env, settings)
    built_in.memory.core.layer.weight_hh_l0.data[8:] += 6 * torch.eye(4)
    starts, obs = np.random.default_rng(0).uniform(-1, 1, (60, 4)), [0.1, -0.2, 0.05]
    own = policy_of(env, network=Own(built_in.memory.core.layer))
    ours, theirs = (analysis.fixed_points(policy, starts, obs=obs) for policy in (built_in, own))
    assert len(ours) == len(theirs) > 3
    orders = [np.lexsort(found.states.round(5).T) for found in (ours, theirs)]
    np.testing.assert_allclose(ours.states[orders[0]], theirs.states[orders[1]], atol=1e-7)
    np.testing.assert_allclose(ours.jacobians[orders[0]], theirs.jacobians[orders[1]], atol=1e-7)
