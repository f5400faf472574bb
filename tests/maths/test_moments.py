import numpy as np
import pytest

from tropism.maths.moments import NO_MOMENTS, Moments, RobustMoments


@pytest.mark.parametrize(("contacts", "expected"), [(4, 1), (16, 8), (40, 64)])
def test_only_a_crowd_of_sparse_measurements_is_quietened(contacts, expected):
    rng, touching = np.random.default_rng(0), (np.arange(512) % 8 == 0)[:, None]
    rows = np.hstack([rng.normal(size=(512, 1)), touching, touching * rng.normal(size=(512, contacts))])
    var = RobustMoments(NO_MOMENTS, np.zeros(2 + contacts)).update(Moments.of(rows))[1]
    np.testing.assert_allclose(var / rows.var(0), [1, 1, *[expected] * contacts])


def test_balance_shares_one_features_loudness_among_those_that_repeat_it():
    joint, error = np.random.default_rng(0).normal(size=(2, 512, 1))
    rows = np.hstack([error, joint * [1, -2, 3, 4, 5], np.ones((512, 1))])
    var = RobustMoments(NO_MOMENTS, np.zeros(7)).update(Moments.of(rows), balance=True)[1]
    np.testing.assert_allclose(var, rows.var(0) * [1, 5, 5, 5, 5, 5, 1])
