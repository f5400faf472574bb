import gymnasium as gym
import numpy as np
import pytest
import torch

import tropism as tp

pytest.importorskip("mujoco")

REACH, ENV_ARGS = "tropism/Reach-v0", {"targets": 2, "duration": 0.3}
SMALL = {"core": "rnn", "core_size": 8, "hidden": 8, "critic_hidden": 8, "minibatch_size": 48, "warmup_steps": 100}
RAMP = np.linspace(5, 40, 15)[:, None]


def start(**settings):
    return tp.Run("sac", REACH, **SMALL | {"steps": 400, "eval_every": 0, "env_args": ENV_ARGS} | settings)


@pytest.fixture
def rates(tmp_path):
    """One neuron that ramps up in one condition and down in the other."""
    np.savez(tmp_path / "rates.npz", m1=[RAMP, RAMP[::-1]], conditions=[0, 180])
    return str(tmp_path / "rates.npz")


@pytest.mark.parametrize(
    ("name", "core"),
    [
        ("activity_penalty", "gru"),
        ("weight_penalty", "rnn"),
        *(("dynamics_penalty", c) for c in ("rnn", "gru", "lstm")),
    ],
)
def test_each_penalty_lowers_what_it_measures(name, core):
    faint, strong = (list(start(core=core, lr=0.02, **{name: weight}))[-1].metrics[name] for weight in (1e-12, 1.0))
    assert strong < 0.6 * faint


def test_a_network_with_no_memory_has_its_activity_penalised():
    def last_activity(weight):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
        settings = SMALL | {"core": "none", "steps": 400, "eval_every": 0, "rollout_steps": 50, "lr": 0.02}
        run = tp.Run("sac", "Pendulum-v1", network=network, activity_of=["1"], activity_penalty=weight, **settings)
        return list(run)[-1].metrics["activity_penalty"]

    assert last_activity(1.0) < 0.6 * last_activity(1e-12)


def test_penalties_are_off_by_default():
    assert not [name for name in list(start())[-1].metrics if name.endswith("_penalty")]


def test_a_chosen_unit_learns_its_neurons_rate_in_each_condition(rates):
    run = start(steps=3000, lr=0.01, fit_rates=rates, fit_penalty=10, fit_units=3).finish()
    unit = tp.analysis.record(run.policy, gym.make(REACH, **ENV_ARGS)).hidden[..., 3]
    ramp = np.linspace(-0.8, 0.8, 15)
    assert np.abs(unit - [ramp, -ramp]).mean() < 0.15  # a unit that ignored time or condition would miss by 0.43


@pytest.mark.parametrize(
    "network", [{"core": "rnn"}, {"core": "gru", "layer_norm": True}, {"core": "lstm", "core_skip": True}], ids=str
)
def test_both_paths_take_the_same_regularised_steps(rates, network):
    penalties = {"activity_penalty": 0.1, "weight_penalty": 0.02, "dynamics_penalty": 0.2, "fit_penalty": 0.3}
    fused, plain = (
        start(steps=150, fused=on, fit_rates=rates, **penalties, **network).finish() for on in (True, False)
    )
    assert fused.fused and not plain.fused
    for name in penalties:
        assert fused.history[-1][name] == pytest.approx(plain.history[-1][name], rel=1e-3)
    torch.testing.assert_close(fused.policy.state_dict(), plain.policy.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"core": "none"}, "for a recurrent actor"),
        ({"fit_penalty": 0}, "go together"),
        ({"fit_units": (8,)}, "a unit of its own"),
        ({"fit_sample_rate": 1000}, "rates last 0.014 s"),
    ],
)
def test_a_fit_that_cannot_work_is_refused(rates, settings, message):
    with pytest.raises(tp.UsageError, match=message):
        start(**{"fit_rates": rates, "fit_penalty": 1} | settings)
