"""Ridge regression, CCA and Procrustes on neurons that may have gaps, each scored on samples left out of its fit."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from tropism.analysis.comparison import STRETCHES

Folds = Sequence[np.ndarray]  # each is a bool [S] that marks the samples which its fit leaves out

_PENALTIES = np.logspace(-8, 4, 25)  # relative to the mean variance of the predictors
_INNER_FOLDS = 3
_MOST_SESSIONS = 3  # that have a say in the penalty


class Neurons:
    """Rates [S, M], NaN where unknown, and for each sample the number of its condition, [S].

    `bridged` is the rates with their short gaps filled, for the methods that need every neuron in every sample.
    """

    def __init__(self, rates: np.ndarray, conditions: np.ndarray, bridged: np.ndarray) -> None:
        self.rates, self.conditions, self.known = rates, conditions, ~np.isnan(rates)
        self.alike = _groups(self.known)
        """The columns of neurons that have the same gaps, and so can share a fit."""
        present = np.array([self.known[conditions == k].any(axis=0) for k in np.unique(conditions)])
        sessions = [columns for columns in _groups(present) if present[:, columns[0]].sum() > 1]
        sessions.sort(key=lambda columns: -self.known[:, columns].sum())
        self.sessions = [_complete(bridged[:, columns]) for columns in sessions[:_MOST_SESSIONS]]
        """The largest sets of neurons that share their conditions: which samples they have, and rates with no gaps."""


def _complete(rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As many of the rates as can be kept with no gap, by leaving out samples and the neurons that lack most."""
    order = np.argsort(np.isnan(rates).sum(axis=0), kind="stable")
    whole = np.logical_and.accumulate(~np.isnan(rates[:, order]), axis=1)
    last = np.argmax(whole.sum(axis=0) * np.arange(1, len(order) + 1))
    return whole[:, last], rates[:, np.sort(order[: last + 1])]


def _groups(known: np.ndarray) -> list[np.ndarray]:
    kinds = np.unique(np.packbits(known, axis=0), axis=1, return_inverse=True)[1].ravel()
    return [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]


def ridge_errors(candidates: Sequence[np.ndarray], neurons: Neurons, folds: Folds) -> tuple[np.ndarray, int]:
    """Squared errors [condition, stretch, neuron] in each fold, of a ridge regression fitted to the other samples.

    Each fold chooses its penalty, and one of the `candidates` [S, N]. The one chosen most often is also returned.
    """
    candidates = [_standardised(x) for x in candidates]
    predictions, choices = np.full_like(neurons.rates, np.nan), []
    for held in folds:
        losses = np.array([_losses(x, neurons, ~held) for x in candidates])
        choice, penalty = np.unravel_index(losses.argmin(), losses.shape)
        predictions[held] = _ridge(candidates[choice], neurons, held, _PENALTIES[penalty])
        choices.append(choice)
    squares = np.nan_to_num((neurons.rates - predictions) ** 2)
    blocks = [squares[neurons.conditions == k] for k in np.unique(neurons.conditions)]
    errors = np.array([[part.sum(axis=0) for part in np.array_split(block, STRETCHES)] for block in blocks])
    return errors, int(np.bincount(choices).argmax())


def _standardised(x: np.ndarray) -> np.ndarray:
    """With a mean of 0, and a mean square of 1 over all columns together."""
    x = x - x.mean(axis=0)
    return x / (np.sqrt(np.mean(x**2)) or 1.0)


def _ridge(x: np.ndarray, neurons: Neurons, held: np.ndarray, penalty: float) -> np.ndarray:
    x = np.column_stack([x, np.ones(len(x))])
    fit, known, rates = x[~held], neurons.known[~held], np.nan_to_num(neurons.rates[~held])
    gram, moments = fit.T @ fit, fit.T @ rates
    gram[np.diag_indices(x.shape[1] - 1)] += penalty * len(x)  # the last column, for the mean, is free
    weights = np.full_like(moments, np.nan)
    for columns in neurons.alike:
        gaps = fit[~known[:, columns[0]]]
        if len(gaps) < len(fit) and neurons.known[held, columns[0]].any():
            factor = linalg.cho_factor(gram - gaps.T @ gaps, check_finite=False)
            weights[:, columns] = linalg.cho_solve(factor, moments[:, columns], check_finite=False)
    return x[held] @ weights


def _losses(x: np.ndarray, neurons: Neurons, allowed: np.ndarray) -> np.ndarray:
    """The squared error of each penalty, less a constant, when some of the `allowed` samples are left out in turn."""
    losses = np.zeros(len(_PENALTIES))
    for present, rates in neurons.sessions:
        rows = np.flatnonzero(present & allowed)
        for left_out in _inner_folds(neurons.conditions[rows]):
            fit, test = rows[~left_out], rows[left_out]
            x_mean, y_mean = x[fit].mean(axis=0), rates[fit].mean(axis=0)
            x_fit = x[fit] - x_mean
            variances, axes = linalg.eigh(x_fit.T @ x_fit, driver="evd", check_finite=False)
            moments, x_test = axes.T @ (x_fit.T @ (rates[fit] - y_mean)), (x[test] - x_mean) @ axes
            # The prediction is x_test diag(gains) moments. Its error is a quadratic in the gains, so all cost as one.
            gains = 1 / (variances + len(x) * _PENALTIES[:, None])
            square = (x_test.T @ x_test) * (moments @ moments.T)
            linear = np.sum((x_test.T @ (rates[test] - y_mean)) * moments, axis=1)
            losses += np.sum((gains @ square) * gains, axis=1) - 2 * gains @ linear
    return losses


def _inner_folds(conditions: np.ndarray) -> list[np.ndarray]:
    """Whole conditions, as in the test. Of a lone one, whole stretches: neighbours in time are not independent."""
    places = np.unique(conditions, return_inverse=True)[1]
    if not places.any():
        places = np.arange(len(places)) * _INNER_FOLDS // max(len(places), 1)
    folds = [places % _INNER_FOLDS == k for k in range(_INNER_FOLDS)]
    return [fold for fold in folds if fold.any() and not fold.all()]


def alignment(x: np.ndarray, neurons: Neurons, folds: Folds, components: int) -> tuple[float, float]:
    """CCA and Procrustes R^2 of `x` [S, N]. They need neurons recorded together, so they take the largest such set."""
    for present, rates in neurons.sessions:
        if usable := [fold[present] for fold in folds if fold[present].any() and not fold[present].all()]:
            return _alignment(x[present], rates[present], usable, components)
    return np.nan, np.nan


def _alignment(x: np.ndarray, y: np.ndarray, folds: Folds, components: int) -> tuple[float, float]:
    error, total, correlations = 0.0, 0.0, []
    for held in folds:
        (a, a_test), (b, b_test) = _components(x, held, components), _components(y, held, components)
        error, total = error + np.sum((b_test - a_test @ _procrustes(a, b)) ** 2), total + np.sum(b_test**2)
        correlations.append(_cca(a, b, a_test, b_test))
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


def _procrustes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The scaled orthogonal map that takes `a` nearest to `b`. The narrower one is padded with zeros."""
    if not a.size or not b.size:
        return np.zeros((a.shape[1], b.shape[1]))
    width = max(a.shape[1], b.shape[1])
    rotation, overlap = linalg.orthogonal_procrustes(*(np.pad(m, ((0, 0), (0, width - m.shape[1]))) for m in (a, b)))
    return rotation[: a.shape[1], : b.shape[1]] * overlap / np.sum(a**2)


def _cca(a: np.ndarray, b: np.ndarray, a_test: np.ndarray, b_test: np.ndarray) -> float:
    """CCA of principal components, which need only scaling to be white. Directions that `a` lacks count as 0."""
    if not a.size or not b.size:
        return 0.0
    a_spread, b_spread = linalg.norm(a, axis=0), linalg.norm(b, axis=0)
    left, _, right = linalg.svd((a / a_spread).T @ (b / b_spread), full_matrices=False)
    u, v = (a_test / a_spread) @ left, (b_test / b_spread) @ right.T
    correlations = np.sum(u * v, axis=0) / (linalg.norm(u, axis=0) * linalg.norm(v, axis=0) + 1e-300)
    return float(correlations @ (right**2 @ b_spread**2) / np.sum(b_spread**2))
