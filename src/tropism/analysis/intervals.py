"""95% intervals from a few independent pieces of evidence, such as conditions."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A number, or an array of them, with its 95% interval."""

    value: Any
    low: Any
    high: Any


def explained(errors: np.ndarray, totals: np.ndarray) -> Estimate:
    """R^2 = 1 - sum(errors) / sum(totals) over the pieces on axis 0, with the interval of the jackknife.

    A piece with a total of 0 holds no data. Without data the value is NaN, and with one piece the interval is.
    """
    present = totals > 0
    count = present.sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = np.where(count > 0, 1 - errors.sum(axis=0) / totals.sum(axis=0), np.nan)
        without = np.where(present, (errors.sum(axis=0) - errors) / (totals.sum(axis=0) - totals), 0)
        scatter = np.where(present, without - without.sum(axis=0) / count, 0)
        reach = stdtrit(count - 1, 0.975) * np.sqrt((count - 1) / count * np.sum(scatter**2, axis=0))
    return Estimate(value[()], value - reach, np.minimum(value + reach, 1))


def typical(values: np.ndarray) -> Estimate:
    """The Hodges-Lehmann median of `values`, with the interval of Wilcoxon's signed-rank test.

    Unlike a mean's, it is not widened by one condition in which a predictor fails badly. Under six values it is
    unbounded, since five can all fall on one side by chance.
    """
    means = np.sort(((values[:, None] + values) / 2)[np.triu_indices(len(values))])
    chances = np.zeros(len(means) + 1)  # of each sum of the positive ranks, if every sign is a coin's toss
    chances[0] = 1
    for rank in range(1, len(values) + 1):
        chances = (chances + np.roll(chances, rank)) / 2
    outside = int(np.sum(chances.cumsum() <= 0.025))
    low, high = (means[outside - 1], means[-outside]) if outside else (-np.inf, np.inf)
    return Estimate(float(np.median(means)), float(low), float(high))


def least_likely(values: np.ndarray) -> float:
    """What one more draw of a positive quantity falls below once in twenty, if its logarithm is normal."""
    logs, count = np.log(np.maximum(values, np.finfo(float).tiny)), len(values)
    return float(np.exp(logs.mean() - stdtrit(count - 1, 0.95) * logs.std(ddof=1) * np.sqrt(1 + 1 / count)))
