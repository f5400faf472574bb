import numpy as np
import pytest
from scipy import stats

from tropism.analysis.comparison import hodges_lehmann, jackknife_r2, lower_prediction_bound


@pytest.mark.parametrize("count", [6, 7, 12])
def test_the_typical_values_interval_is_what_the_signed_rank_test_does_not_reject(count):
    values = np.random.default_rng(count).normal(size=count)
    _, low, high = hodges_lehmann(values)
    for edge, outwards in ((low, -1e-9), (high, 1e-9)):
        assert stats.wilcoxon(values - edge - outwards).pvalue <= 0.05 < stats.wilcoxon(values - edge + outwards).pvalue


def test_five_values_bound_nothing():
    assert hodges_lehmann(np.ones(5)) == (1, -np.inf, np.inf)


def test_pieces_of_equal_weight_get_students_interval_and_empty_ones_do_not_count():
    errors = np.array([0.3, 0.5, 0.4, 0.6, 0.0])
    found = jackknife_r2(errors, np.array([1, 1, 1, 1, 0]))
    assert found == pytest.approx((0.55, *stats.ttest_1samp(1 - errors[:4], 0).confidence_interval()))


def test_one_draw_in_twenty_is_luckier_than_is_allowed_for():
    draws = np.random.default_rng(0).lognormal(size=(4000, 5))
    assert np.mean([row[4] < lower_prediction_bound(row[:4]) for row in draws]) == pytest.approx(0.05, abs=0.01)
