"""Three measures of how well one population accounts for another. Each is fitted on some samples, scored on others."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
from threadpoolctl import threadpool_limits

from tropism.analysis.projections import pca

_PENALTIES = np.logspace(-8, 4, 25)  # relative to the mean variance of the predictors
_INNER_FOLDS = 4


class Scores(NamedTuple):
    """Held-out scores: 1 is a perfect account, and about 0 or less is none."""

    ridge: float
    """R^2 of the best linear readout."""
    cca: float
    """Canonical correlation, averaged with each direction weighted by its share of the neurons' variance."""
    procrustes: float
    """R^2 when the only freedom is to rotate, reflect and scale the whole."""


@threadpool_limits.wrap(1)  # hundreds of small decompositions: on a busy machine, BLAS threads slow them a hundredfold
def cross_validate(x: np.ndarray, y: np.ndarray, folds: list[np.ndarray], components: int) -> Scores:
    """Score `x` [S, N] against `y` [S, M]. Each fold is a bool [S] that marks the samples held out from its fit."""
    errors, totals, correlations = np.zeros(2), np.zeros(2), []
    for held in folds:
        x_fit, x_test = x[~held] - x[~held].mean(axis=0), x[held] - x[~held].mean(axis=0)
        y_fit, y_test = y[~held] - y[~held].mean(axis=0), y[held] - y[~held].mean(axis=0)
        x_view, y_view = pca(x_fit, components), pca(y_fit, components)
        a, b, a_test, b_test = x_view(x_fit), y_view(y_fit), x_view(x_test), y_view(y_test)
        errors += np.sum((y_test - x_test @ _ridge(x_fit, y_fit)) ** 2), np.sum((b_test - a_test @ _turn(a, b)) ** 2)
        totals += np.sum(y_test**2), np.sum(b_test**2)
        correlations.append(_canonical(a, b, a_test, b_test))
    ridge, procrustes = 1 - errors / totals
    return Scores(float(ridge), float(np.average(correlations, weights=np.sum(folds, axis=1))), float(procrustes))


def _ridge_path(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Weights [P, N, M] for each penalty, from one decomposition."""
    u, s, vt = linalg.svd(x, full_matrices=False)
    shrunk = s / (s**2 + penalties[:, None] * (np.mean(s**2) or 1.0))
    return (vt.T * shrunk[:, None, :]) @ (u.T @ y)


def _ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The penalty is chosen on whole stretches of the fitted samples, since neighbours in time are not independent."""
    losses = np.zeros(len(_PENALTIES))
    for stretch in np.array_split(np.arange(len(x)), _INNER_FOLDS):
        path = _ridge_path(np.delete(x, stretch, axis=0), np.delete(y, stretch, axis=0), _PENALTIES)
        losses += [np.sum((y[stretch] - x[stretch] @ weights) ** 2) for weights in path]
    return _ridge_path(x, y, _PENALTIES[[losses.argmin()]])[0]


def _turn(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The scaled orthogonal map that takes `a` nearest to `b`. The narrower one is padded with zeros."""
    if not a.size or not b.size:
        return np.zeros((a.shape[1], b.shape[1]))
    width = max(a.shape[1], b.shape[1])
    rotation, overlap = linalg.orthogonal_procrustes(*(np.pad(m, ((0, 0), (0, width - m.shape[1]))) for m in (a, b)))
    return rotation[: a.shape[1], : b.shape[1]] * overlap / np.sum(a**2)


def _canonical(a: np.ndarray, b: np.ndarray, a_test: np.ndarray, b_test: np.ndarray) -> float:
    """CCA of principal components, which need only scaling to be white. Directions that `a` lacks count as 0."""
    if not a.size or not b.size:
        return 0.0
    a_spread, b_spread = linalg.norm(a, axis=0), linalg.norm(b, axis=0)
    left, _, right = linalg.svd((a / a_spread).T @ (b / b_spread), full_matrices=False)
    u, v = (a_test / a_spread) @ left, (b_test / b_spread) @ right.T
    correlations = np.sum(u * v, axis=0) / (linalg.norm(u, axis=0) * linalg.norm(v, axis=0) + 1e-300)
    return float(correlations @ (right**2 @ b_spread**2) / np.sum(b_spread**2))
