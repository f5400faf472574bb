"""Statistics that hold up with few runs (Agarwal et al. 2021). Runs lie along the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A statistic and its 95% interval, which is NaN where there is only one run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean of what is left without the lowest and the highest quarter of the runs, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def probability_of_improvement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How often a run of `first` scores more than a run of `second`. A tie counts as half."""
    wins = sum(np.sign(first - second[..., [run]]).mean(-1) for run in range(second.shape[-1]))
    return np.asarray(0.5 + 0.5 * wins / second.shape[-1])


def bootstrap(statistic: Callable[..., np.ndarray], *samples: np.ndarray, resamples: int = 10_000) -> Estimate:
    """The percentile bootstrap. Each sample's runs are drawn again on their own, and the same way on every call."""
    value, counts = statistic(*samples), [sample.shape[-1] for sample in samples]
    if min(counts) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    rng = np.random.default_rng(0)
    drawn = [sample[..., rng.integers(count, size=(resamples, count))] for sample, count in zip(samples, counts)]
    return Estimate(value, *np.percentile(statistic(*drawn), [2.5, 97.5], axis=-1))
