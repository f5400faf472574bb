import numpy as np
import pytest
from scipy import stats

from tropism.experiments.estimates import bootstrap, interquartile_mean, probability_of_improvement


@pytest.mark.parametrize("count", range(1, 10))
def test_the_interquartile_mean_is_the_mean_trimmed_by_a_quarter(count):
    scores = np.random.default_rng(count).standard_cauchy((3, count))
    np.testing.assert_allclose(interquartile_mean(scores), stats.trim_mean(scores, 0.25, axis=-1))


def test_the_probability_of_improvement_is_mann_whitneys_u_over_the_pairs():
    first, second = np.array([1.0, 3, 3, 8]), np.array([0.0, 3, 9])
    assert probability_of_improvement(first, second) == pytest.approx(stats.mannwhitneyu(first, second)[0] / 12)
    assert probability_of_improvement(first, first) == 0.5
    assert probability_of_improvement(first + 10, first) == 1


@pytest.mark.parametrize("statistic", [interquartile_mean, probability_of_improvement])
def test_intervals_agree_with_scipys(statistic):
    rng = np.random.default_rng(0)
    samples = [rng.normal(size=20), rng.normal(size=15)][: 1 + (statistic is probability_of_improvement)]
    theirs = stats.bootstrap(samples, lambda *x, axis: statistic(*x), method="percentile", random_state=rng)
    assert bootstrap(statistic, *samples)[1:] == pytest.approx(theirs.confidence_interval, abs=0.02)


@pytest.mark.parametrize(("seeds", "coverage"), [(3, 0.75), (5, 0.89), (10, 0.93)])
def test_intervals_from_few_seeds_hold_the_truth_as_often_as_the_manual_says(seeds, coverage):
    _, low, high = bootstrap(interquartile_mean, np.random.default_rng(0).normal(size=(2000, seeds)), resamples=500)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(coverage, abs=0.01)


def test_one_run_has_no_interval():
    value, low, high = bootstrap(interquartile_mean, np.array([7.0]))
    assert value == 7 and np.isnan([low, high]).all()
