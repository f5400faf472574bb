import numpy as np
import pytest
from scipy.stats import ortho_group

from tropism import UsageError
from tropism.analysis import jpca, pca


def rotating(frequencies, dt, noise, lengths=(60,) * 8):
    """Rotations with a phase and size of their own in each condition, mixed into 30 units."""
    rng = np.random.default_rng(0)
    mixing = ortho_group.rvs(30, random_state=rng)[: 2 * len(frequencies)]
    conditions = []
    for length in lengths:
        start = rng.normal(size=len(frequencies)) + 1j * rng.normal(size=len(frequencies))
        spiral = start * np.exp(2j * np.pi * np.outer(dt * np.arange(length), frequencies))
        conditions.append(spiral.view(np.float64) @ mixing + noise * rng.normal(size=(length, 30)))
    return conditions, mixing


def test_pca_finds_planted_axes_and_ignores_padding():
    rng = np.random.default_rng(0)
    activity = 7 + rng.normal(size=(4, 500, 5)) * [0.01, 3, 0.01, 1, 0.01]
    activity[0, 100:] = np.nan
    view = pca(activity, 2)
    np.testing.assert_allclose(view.axes, np.eye(5)[[1, 3]], atol=0.03)
    np.testing.assert_allclose(view.explained, [0.9, 0.1], atol=0.02)
    np.testing.assert_allclose(np.nanmean(view(activity), axis=(0, 1)), 0, atol=1e-9)


def test_pca_gives_no_more_components_than_the_activity_spans():
    assert len(pca(np.outer(np.arange(9), [1, 2, 3]), 3).axes) == 1
    assert len(pca(np.full((9, 3), 0.1), 3).axes) == 0


def test_jpca_recovers_planted_frequencies_and_planes():
    activity, mixing = rotating([0.9, 2.5], dt=0.02, noise=0.005)
    found = jpca(activity, dt=0.02, components=4)
    np.testing.assert_allclose(found.frequencies, [2.5, 0.9], rtol=0.01)
    assert np.linalg.norm(found.axes[:2] @ mixing[2:].T) ** 2 == pytest.approx(2, abs=0.01)
    np.testing.assert_allclose(found.axes @ found.axes.T, np.eye(4), atol=1e-9)
    assert 0.97 < found.r2 <= found.r2_linear
    x, y = found(activity[0]).T[:2]
    assert (x[:-1] * y[1:] - y[:-1] * x[1:]).mean() > 0  # anticlockwise


def test_jpca_is_exact_at_coarse_sampling_with_unequal_lengths():
    activity, _ = rotating([3.0], dt=0.1, noise=0, lengths=(10, 20, 30))
    assert jpca(activity, dt=0.1, subtract_mean=False).frequencies == pytest.approx([3.0])


def test_jpca_finds_no_rotation_in_pure_decay():
    rng = np.random.default_rng(0)
    activity = rng.normal(size=(40, 1, 6)) * np.exp(-0.1 * np.arange(30))[:, None]
    found = jpca(activity)
    assert found.r2 < 0.01 and found.r2_linear > 0.99


def test_activity_with_a_hole_in_it_is_refused():
    activity = np.ones((10, 3))
    activity[4, 1] = np.nan
    with pytest.raises(UsageError, match="NaN"):
        pca(activity)


def circles_on_a_ramp():
    angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)[:, None] + 0.2 * np.arange(30)
    return np.stack([np.cos(angles) + np.linspace(-4, 4, 30), np.sin(angles)], axis=-1)


def test_rotations_subtract_what_their_fit_subtracted():
    activity = circles_on_a_ramp()
    found = jpca(activity)
    padded = np.pad(activity, ((0, 0), (0, 5), (0, 0)), constant_values=np.nan)
    for coordinates in (found(activity), found(activity[3]), found(activity[:2, :10]), found(padded)[:, :30]):
        np.testing.assert_allclose(np.linalg.norm(coordinates, axis=-1), 1)


def test_rotations_warn_of_activity_that_does_not_line_up_with_their_times():
    activity = circles_on_a_ramp()
    for unaligned in (activity[0, 0], np.concatenate(activity)):
        with pytest.warns(UserWarning, match="does not line up"):
            assert jpca(activity)(unaligned).shape == unaligned.shape
