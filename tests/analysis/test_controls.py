"""Units are said to beat the controls when neurons read them out, and not when neurons only follow the task."""

import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

from tropism import UsageError
from tropism.analysis import compare_neurons, record
from tropism.policy import Policy
from tropism.settings.policy import PolicySettings

pytest.importorskip("mujoco")

SPEEDS = np.array([0.8, 1.0, 1.2, 1.4, 1.6, 1.8])


def network(env, flails=False, core="rnn"):
    torch.manual_seed(0)
    settings = PolicySettings(core=core, core_size=24, hidden=(24,), core_skip=False)
    policy = Policy(env.observation_space, env.action_space, settings)
    if flails:
        torch.nn.init.normal_(policy.mlp[-1].weight, std=0.3)
    return policy


@pytest.fixture(scope="module")
def cycling():
    return gym.make("tropism/Track-v0", speeds=SPEEDS.tolist(), duration=1.0)


@pytest.fixture(scope="module")
def untrained(cycling):
    return record(network(cycling), cycling)


@pytest.fixture(scope="module")
def failed(cycling):
    return record(network(cycling, flails=True), cycling)


def noisy(rates, size=0.1):
    """With noise that is smooth in time, and partly shared between neurons."""
    rng = np.random.default_rng(1)
    noise = gaussian_filter1d(rng.normal(size=rates.shape) + rng.normal(size=(*rates.shape[:2], 1)), 1.0, axis=1)
    return rates + size * rates.std(axis=(0, 1)) * noise / noise.std()


def of_phase(recording):
    """Neurons that each prefer a phase, some sharply, and fire more at higher speeds."""
    rng = np.random.default_rng(0)
    tuning = np.cos(2 * np.pi * (recording["phase"][..., None] - rng.random(12)))
    return noisy(np.exp(rng.uniform(1, 6, 12) * (tuning - 1)) * SPEEDS[:, None, None])


def read_out(activity):
    return noisy(activity @ np.random.default_rng(0).normal(size=(activity.shape[2], 12)))


def without(recording, *names):
    return replace(recording, info={name: array for name, array in recording.info.items() if name not in names})


@pytest.mark.parametrize("which", ["untrained", "failed"])
def test_a_network_that_does_not_do_the_task_does_not_beat_the_controls_on_neurons_of_phase(which, request):
    recording = request.getfixturevalue(which)
    found = compare_neurons(recording, of_phase(recording))
    assert not found.beats_controls and found.advantage.high < 0
    assert found.best_control == "basis" and found.scores["basis"].ridge > 0.95
    assert "The task was not learnt. The units do not beat the best control." in str(found)


def test_the_basis_finds_the_phase_in_the_targets_where_the_task_reports_none(untrained):
    found = compare_neurons(without(untrained, "phase", "still_error"), of_phase(untrained))
    assert not found.beats_controls and found.scores["basis"].ridge > 0.95


@pytest.mark.parametrize("exact", [False, True])
def test_a_planted_readout_of_the_networks_own_dynamics_beats_the_controls(failed, cycling, exact):
    state = torch.get_rng_state()
    policy = network(cycling, flails=True) if exact else None
    torch.set_rng_state(state)
    found = compare_neurons(failed, read_out(failed.hidden), policy=policy)
    assert found.beats_controls and found.advantage.low > 0.3 and "The units beat the best control." in found.verdict
    assert list(found.scores) == ["model", "kinematics", "basis", "observations", "untrained", "shuffled"]
    assert found.scores["untrained"].ridge > 0.5 and torch.equal(torch.get_rng_state(), state)
    for scores, count in ((found.by_condition["model"], 6), (found.by_neuron["model"], 12)):
        assert scores.value.shape == (count,) and (scores.value > 0.95).all()
        assert (scores.low < scores.value).all() and (scores.value < scores.high).all()
    assert pickle.loads(pickle.dumps(found)).verdict == found.verdict


def test_the_kinematic_control_is_the_targets_and_knows_nothing_of_the_hand(untrained, failed):
    rates = noisy(failed["target"][:, :, 0, :2])
    first, second = (compare_neurons(each, rates, held_out=["1.2"]).kinematics for each in (untrained, failed))
    assert first.ridge == pytest.approx(second.ridge, abs=1e-6) and first.ridge > 0.98


def test_neurons_that_copy_the_senses_are_caught_by_the_observations(failed):
    found = compare_neurons(failed, read_out(failed.observations), held_out=["1", "1.6"])
    assert found.best_control == "observations" and not found.beats_controls
    assert found.conditions == ("1", "1.6") and "holds for no others" in found.verdict


def test_the_basis_predicts_a_reach_that_it_has_not_seen():
    env = gym.make("tropism/Reach-v0", targets=6, duration=0.4)
    recording, rng = record(network(env, core="gru"), env), np.random.default_rng(0)
    directions = np.radians(np.arange(0, 360, 60))[:, None, None]
    bursts = np.exp(-(((np.arange(20)[:, None] - rng.uniform(3, 15, 12)) / 3) ** 2))
    found = compare_neurons(recording, noisy(bursts * (1 + np.cos(directions - rng.uniform(0, 7, 12)))))
    assert found.scores["basis"].ridge > 0.95 and not found.beats_controls


def test_muscles_are_compared_with_emg_in_the_same_way(failed):
    as_steps_begin = np.pad(failed["activation"], [(0, 0), (1, 0), (0, 0)])[:, :-1]  # the clock of a lab's EMG
    found = compare_neurons(failed, read_out(as_steps_begin), activity="activation", held_out=["1", "1.6"])
    assert found.beats_controls and "The muscles beat the best control." in found.verdict


def test_sessions_with_different_neurons_and_gaps_are_scored_on_what_was_recorded(failed):
    rates = read_out(failed.hidden)
    rates[:3, :, :4] = rates[3:, :, 4:8] = rates[1:, :, 8] = rates[2, 10:40, 9] = rates[0, ::3, 10] = np.nan
    found = compare_neurons(failed, rates)
    scores = found.by_neuron["model"].value
    assert np.isnan(scores[8]) and (np.delete(scores, 8) > 0.9).all()
    assert found.beats_controls and np.isfinite(found).all()


def test_units_that_were_fitted_to_rates_are_judged_only_in_other_conditions(failed):
    rates, names = read_out(failed.hidden), failed.conditions
    partly, wholly = (compare_neurons(replace(failed, fitted=fitted), rates) for fitted in (names[2:], names))
    assert set(partly.conditions) == set(names[:2]) and partly.beats_controls
    assert not wholly.beats_controls and "There is no verdict" in wholly.verdict


def test_rates_are_not_stretched_over_an_episode_that_was_cut(failed):
    cut = replace(failed, max_steps=int(failed.lengths.max()))
    with pytest.raises(UsageError, match="--max-steps"):
        compare_neurons(cut, read_out(failed.hidden), reading={"stretch": True})


def test_only_the_window_is_compared(failed):
    rates = read_out(failed.hidden)
    rates[:, :10] = 100 * np.random.default_rng(0).normal(size=(6, 10, 12))
    assert compare_neurons(failed, rates, held_out=["1.2"], window=(0.2, None)).model.ridge > 0.95
    assert compare_neurons(failed, rates, held_out=["1.2"], window=(0.18, None)).model.ridge < 0.5
    with pytest.raises(UsageError, match="Give the whole recording, and `window=`"):
        compare_neurons(failed.window(0.2), rates)


def test_one_cycle_of_rates_is_repeated_at_the_movements_phase(untrained):
    angles = 2 * np.pi * np.arange(40) / 40
    cycles = dict.fromkeys(untrained.conditions, np.column_stack([np.cos(angles), np.sin(2 * angles)]))
    found = compare_neurons(untrained, cycles, reading={"periodic": True, "stretch": True}, held_out=["1.2"])
    assert found.scores["basis"].ridge > 0.999 and found.by_neuron["kinematics"].value[0] > 0.99


def test_another_policy_than_the_recorded_one_is_refused(failed, cycling, policy_for):
    with pytest.raises(UsageError, match="other units or observations"):
        compare_neurons(failed, read_out(failed.hidden), policy=policy_for(cycling))
