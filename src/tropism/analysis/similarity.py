"""How alike two populations are in shape. Each measure is fitted on some samples, and scored on others."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg


def alignment(x: np.ndarray, y: np.ndarray, folds: Sequence[np.ndarray], components: int) -> tuple[float, float]:
    """CCA and Procrustes R^2 of `x` [S, N] and `y` [S, M]. A fold is a bool [S] that marks what its fit leaves out."""
    error, total, correlations = 0.0, 0.0, []
    for held in folds:
        (a, a_test), (b, b_test) = _components(x, held, components), _components(y, held, components)
        error, total = error + np.sum((b_test - a_test @ _turn(a, b)) ** 2), total + np.sum(b_test**2)
        correlations.append(_canonical(a, b, a_test, b_test))
    if not total:
        return np.nan, np.nan
    return float(np.average(correlations, weights=np.sum(folds, axis=1))), float(1 - error / total)


def _components(x: np.ndarray, held: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The fitted samples and the held ones on the former's top principal components, or on as many as they span."""
    rounding = len(x) * (1e-12 * np.abs(x).max()) ** 2
    x = x - x[~held].mean(axis=0)
    fit, width = x[~held], x.shape[1]
    variances, axes = linalg.eigh(fit.T @ fit, subset_by_index=(max(width - count, 0), width - 1))
    axes = axes[:, variances > 1e-12 * variances[-1] + rounding]
    return fit @ axes, x[held] @ axes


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
