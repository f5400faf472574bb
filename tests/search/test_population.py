import tracemalloc

import numpy as np
import pytest
from scipy import stats

from tropism.kernels.noise import gaussian_rows
from tropism.search import CEM, ES
from tropism.search.population import Noise


def test_noise_is_standard_normal_and_uncorrelated():
    noise = gaussian_rows(0, np.arange(400), 401)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    for matrix in (noise, noise.T, np.concatenate([noise, gaussian_rows(1, np.arange(400), 401)])):
        assert np.abs(np.corrcoef(matrix) - np.eye(len(matrix))).max() < 0.28  # 5.6 standard errors


@pytest.mark.parametrize(
    "searcher", [ES(np.ones(23)), ES(np.ones(23), noise_rank=2, shapes=[(4, 5), (3,)]), CEM(np.ones(23))]
)
def test_a_member_is_the_same_however_it_is_asked_for(searcher):
    everyone = np.asarray(searcher.ask())
    np.testing.assert_array_equal(list(searcher.ask()), everyone)
    for index in (5, -1, slice(3, 8), [9, 2, 2], slice(0, 0)):
        np.testing.assert_array_equal(searcher.ask()[index], everyone[index])


def test_pairs_mirror_each_other_about_the_mean():
    members = ES(np.arange(5.0)).ask()
    np.testing.assert_allclose(members[0::2] + members[1::2] - 2 * np.arange(5.0), 0, atol=1e-12)


def test_low_rank_noise_has_that_rank_and_unit_variance():
    rows = Noise([(6, 7), (6,), (2, 6)], rank=2).rows(0, np.arange(4000))
    assert np.linalg.matrix_rank(rows[0, :42].reshape(6, 7), tol=1e-4) == 2
    np.testing.assert_allclose(rows.var(axis=0), 1, atol=0.15)


def test_a_generation_never_holds_population_times_parameters():
    searcher = ES(np.zeros(100_000, np.float32), population=1000)  # 400 MB in full
    searcher.ask()[0]
    tracemalloc.start()
    searcher.tell([member[0] for member in searcher.ask()])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6
