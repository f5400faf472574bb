"""Ridge regression on to neurons that may have gaps, in conditions that neither the fit nor its settings have seen."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

_PENALTIES = np.logspace(-8, 4, 25)  # relative to the mean variance of the predictors
_INNER_FOLDS = 3
_MOST_SESSIONS = 3  # that have a say in the penalty


class Neurons:
    """Rates [S, M], NaN where unknown, and for each sample the number of its condition, [S]."""

    def __init__(self, rates: np.ndarray, conditions: np.ndarray) -> None:
        self.rates, self.conditions, self.known = rates, conditions, ~np.isnan(rates)
        self.alike = _groups(self.known)
        """The columns of neurons that have the same gaps, and so can share a fit."""
        present = np.array([self.known[conditions == k].any(axis=0) for k in np.unique(conditions)])
        sessions = [columns for columns in _groups(present) if present[:, columns[0]].sum() > 1]
        sessions.sort(key=lambda columns: -self.known[:, columns].sum())
        self.sessions = [self._filled(columns) for columns in sessions[:_MOST_SESSIONS]]
        """The largest sets of neurons that share their conditions: which samples they have, and rates with no gaps."""

    def _filled(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rates, known = self.rates[:, columns], self.known[:, columns]
        for neuron in np.flatnonzero(~known.all(axis=0)):
            times = np.flatnonzero(known[:, neuron])
            rates[:, neuron] = np.interp(np.arange(len(rates)), times, rates[times, neuron])
        return known.any(axis=1), rates


def _groups(known: np.ndarray) -> list[np.ndarray]:
    kinds = np.unique(np.packbits(known, axis=0), axis=1, return_inverse=True)[1].ravel()
    return [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]


def predict(candidates: Sequence[np.ndarray], neurons: Neurons, folds: Sequence[np.ndarray]) -> tuple[np.ndarray, int]:
    """The rates [S, M] in each fold, a bool [S], from a fit to the other samples; NaN where there can be none.

    Each fold chooses its penalty, and one of the `candidates` [S, N]. The one chosen most often is also returned.
    """
    candidates = [_standardised(x) for x in candidates]
    predictions, choices = np.full_like(neurons.rates, np.nan), []
    for held in folds:
        losses = np.array([_losses(x, neurons, ~held) for x in candidates])
        choice, penalty = np.unravel_index(losses.argmin(), losses.shape)
        predictions[held] = _ridge(candidates[choice], neurons, held, _PENALTIES[penalty])
        choices.append(choice)
    return predictions, int(np.bincount(choices).argmax())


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
