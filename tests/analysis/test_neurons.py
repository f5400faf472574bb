from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.stats import ortho_group

from tropism import UsageError
from tropism.analysis import compare_neurons, record


def smooth_noise(seed, width):
    return gaussian_filter1d(np.random.default_rng(seed).normal(size=(4, 100, width)), 1.0, axis=1)


@pytest.fixture
def recording(policy_for, reach):
    """Four conditions of 2 s, whose activity is unrelated to their movement."""
    real = record(policy_for(reach), reach, max_steps=1)
    return replace(real, lengths=np.full(4, 100), hidden=smooth_noise(0, 8), info={"position": smooth_noise(1, 2)})


def test_a_planted_mixture_scores_near_one_and_its_controls_near_zero(recording):
    rates = 20 + recording.hidden @ np.random.default_rng(2).normal(size=(8, 25)) + 0.03 * smooth_noise(3, 25)
    model, shuffled, kinematics = compare_neurons(recording, rates)
    assert model.ridge > 0.99 and model.cca > 0.99 and model.procrustes > 0.85
    assert np.abs([shuffled, kinematics]).max() < 0.15


def test_procrustes_forgives_a_rotation_and_not_a_stretch(recording):
    turned = compare_neurons(recording, 5 * recording.hidden @ ortho_group.rvs(8, random_state=0)).model
    stretched = compare_neurons(recording, recording.hidden * 3.0 ** np.arange(8)).model
    np.testing.assert_allclose(turned, 1, atol=1e-6)
    assert stretched.ridge > 0.999 and stretched.procrustes < 0.4


def test_noise_scores_near_zero_even_with_units_enough_to_memorise_it(recording):
    scores = compare_neurons(replace(recording, hidden=smooth_noise(4, 300)), smooth_noise(5, 20)).model
    assert np.abs(scores).max() < 0.15


def test_neurons_that_only_follow_movement_are_caught_by_the_baseline(recording):
    comparison = compare_neurons(recording, np.gradient(recording.info["position"], axis=1), held_out=["90"])
    assert comparison.kinematics.ridge > 0.99 and comparison.model.ridge < 0.1


def test_rates_are_matched_by_name_and_resampled(recording):
    steps, samples = 0.02 * np.arange(100), np.arange(200) / 100
    rates = {
        name: np.stack([np.interp(samples, steps, unit) for unit in recording.hidden[k].T], axis=1)
        for k, name in [(3, "270"), (0, "0"), (1, "90")]
    }
    assert compare_neurons(recording, rates, rate=100).model.ridge > 0.999


@pytest.mark.parametrize(
    ("rates", "rate", "message"),
    [
        (np.ones((4, 70, 3)), None, "100 steps, but its rates have 70 samples"),
        (np.ones((4, 100, 3)), 100, "lasts 2 s, but its rates last 0.99 s"),
        (np.ones((4, 30, 100)), None, "transpose"),
        (np.ones((3, 100, 3)), None, "3 conditions .* the task has 4"),
        (np.ones((4, 100, 3)), None, "constant"),
        ({"90": np.ones((100, 3))}, None, "fitted on some conditions"),
    ],
)
def test_a_mismatch_is_named(recording, rates, rate, message):
    with pytest.raises(UsageError, match=message):
        compare_neurons(recording, rates, rate=rate)
