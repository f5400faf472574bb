"""Running means and variances, and a version of them that outliers cannot wreck."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

FLOAT64_NOISE = 1e-12
"""A deviation below this share of the mean is the noise of summing a constant."""

_MOST_ROWS, _FEWEST_ROWS, _MOST_NUMBERS = 512, 32, 1 << 18  # in the sample that goes with some moments
_GOLDEN = (5**0.5 - 1) / 2
_BULK, _FENCE = 0.98, 30.0  # an outlier is this many times as far from the median as that share of distinct values
_SUSPECT = 4.0  # a deviation this many times the bulk's is partly distrusted, and at its square wholly
_EXACT_IN_FLOAT32 = 2**24
_CROWD = (8, 24)  # sparse features, with which they begin to be quietened, and are wholly
_CHANCE = 3  # standard errors, within which a correlation counts as none
_SELDOM = 0.01  # a share of the rows
_GROWTH = 1.25  # of the count, between two looks at the sample


def sample_size(features: int) -> int:
    return min(max(_MOST_NUMBERS // max(features, 1), _FEWEST_ROWS), _MOST_ROWS)


def scattered(count: int, length: int, salt: float) -> np.ndarray:
    """Indices spread over a length with no period, so that they keep in step with no episode."""
    return ((np.arange(count) * _GOLDEN + salt * 2**0.5) % 1 * length).astype(np.int64)


class Moments(NamedTuple):
    """The number, mean and (population) variance of some rows, in float64, and an even sample of those rows."""

    n: float
    mean: np.ndarray  # [D]
    var: np.ndarray  # [D]
    sample: np.ndarray  # [at most sample_size(D), D]

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        """The moments of [N, D] along N."""
        n, size = len(rows), sample_size(rows.shape[1])
        columns = np.array(rows.T, np.float64, order="C")  # NumPy reduces the last axis much the fastest
        mean = columns.sum(-1) / n
        columns -= mean[:, None]
        sample = (rows if n <= size else rows.take(scattered(size, n, n), 0)).astype(np.float64)
        return cls(n, mean, np.einsum("dn,dn->d", columns, columns) / n, sample)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both together (Chan, Golub and LeVeque 1979)."""
        if self.n == 0 or other.n == 0:
            return self if other.n == 0 else other
        n = self.n + other.n
        share, shift = other.n / n, other.mean - self.mean
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * shift**2
        return Moments(n, self.mean + share * shift, var, self._sample_with(other))

    def _sample_with(self, other: "Moments") -> np.ndarray:
        """Reservoir sampling, a batch at a time. The count stands in for a random number, so that it repeats."""
        n, size = self.n + other.n, min(len(self.sample) + len(other.sample), sample_size(len(self.mean)))
        if n == size:
            return np.concatenate([self.sample, other.sample])
        taken = int(size * other.n / n + n * _GOLDEN % 1)
        if not taken:
            return self.sample
        kept = self.sample.take(np.arange(size - taken) + int(n * 3**0.5 % 1 * size), 0, mode="wrap")
        return np.concatenate([kept, other.sample.take(scattered(taken, len(other.sample), n), 0)])


NO_MOMENTS = Moments(0, np.zeros(0), np.zeros(0), np.zeros((0, 0)))


def merged(many: Iterable[dict[str, Moments]]) -> dict[str, Moments]:
    total: dict[str, Moments] = {}
    for moments in many:
        total |= {name: total.get(name, NO_MOMENTS).merge(fresh) for name, fresh in moments.items()}
    return total


def bulk_moments(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column of [N, D], without its outliers.

    A value counts once in finding them, however often it occurs. So a marker for "no reading" is an outlier even if it
    is common, and the rare values of a feature that is mostly 0 are not.
    """
    values = np.sort(sample.T)
    distinct = np.diff(values, prepend=-np.inf) > 0
    count, rows = distinct.sum(1), np.arange(len(values))
    median = values[rows, (distinct.cumsum(1) > count[:, None] // 2).argmax(1)][:, None]
    distances = np.abs(values - median)
    reach = np.sort(np.where(distinct, distances, np.inf))[rows, (_BULK * (count - 1)).astype(np.int64)]
    inside = distances <= np.where(count > 2, _FENCE * reach, np.inf)[:, None]
    centred = values - median
    return median[:, 0] + centred.mean(1, where=inside), centred.var(1, where=inside)


def sparse_gain(sample: np.ndarray, is_whole: np.ndarray) -> np.ndarray:
    """The factor on each column's variance that quietens a crowd of features which mostly rest at one value.

    Standardised, contact forces are loud whenever they occur, and a critic overfits them. So each deviation is divided
    by the share of rows in which that feature is away from rest. Flags, counts and a few lone cues stay as they are.
    """
    away = (sample != np.median(sample, 0)).mean(0)
    crowd = np.count_nonzero((away < 0.5) & ~is_whole)
    away = np.where(is_whole & (away > _SELDOM), 1, np.maximum(away, 1 / len(sample)))
    return away ** -np.interp(crowd, _CROWD, (0, 2))


def redundancy(sample: np.ndarray) -> np.ndarray:
    """How many columns say what each one says: the sum of its squared correlations, over the least such sum.

    A limb's few joints set the lengths of all its muscles, which would otherwise drown the two numbers of its error.
    """
    centred = sample - sample.mean(0)
    varies = np.ptp(sample, axis=0) > 0
    scores = centred / np.where(varies, centred.std(0), np.inf)
    shared = (scores.T @ scores / len(sample)) ** 2
    counts = np.maximum(shared.sum(1, where=shared > _CHANCE**2 / len(sample)), 1)
    return np.maximum(counts / counts.min(where=varies, initial=np.inf), 1)


class RobustMoments:
    """Running moments, except in a feature whose variance comes from a few far values: there, those of its bulk.

    A feature that varies by no more than its `rounding`, as a share of its mean, gets a variance of 0. Whole numbers
    are taken to be exact.
    """

    def __init__(self, start: Moments, rounding: np.ndarray) -> None:
        self.seen, self._rounding = start, rounding
        self._bulk = np.zeros((4, len(rounding)))  # each feature's mean, variance, rounding squared and quietening
        self._due = 0.0

    @classmethod
    def from_summary(cls, n: float, mean: np.ndarray, var: np.ndarray, rounding: np.ndarray) -> "RobustMoments":
        """Go on from moments whose rows are lost. Evenly spaced ones with that mean and variance stand in for them."""
        rows = min(max(int(n), 2), sample_size(len(mean)))
        spread = np.linspace(-1, 1, rows)[:, None]
        return cls(Moments(n, mean.copy(), var.copy(), mean + np.sqrt(var) * spread / spread.std()), rounding)

    @np.errstate(all="ignore")  # an outlier's square may overflow
    def update(self, fresh: Moments, balance: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Add some moments. Gives the mean and variance to go by, and the factor that brings far values within reach.

        They may be rare cues, whose size matters, and so should not simply be clipped. With `balance`, each variance
        is multiplied by its `redundancy`.
        """
        self.seen = seen = self.seen.merge(fresh)
        if seen.n >= self._due:
            self._look_at_sample(balance)
        mean, var, (bulk_mean, bulk_var, rounding, quietening) = seen.mean, seen.var, self._bulk
        tail = np.ones(len(mean))
        if not (trusted := var <= _SUSPECT**2 * bulk_var).all():
            # The change is gradual, so that a feature near the limit does not jump between two scales.
            gain = np.fmax(_SUSPECT**4 * bulk_var / var, 1)
            shift = np.nan_to_num((mean - bulk_mean) * (gain - 1) / (_SUSPECT**2 - 1))
            mean, var = np.where(trusted, mean, bulk_mean + shift), np.where(trusted, var, gain * bulk_var)
            kept = np.where(trusted, 1, np.nan_to_num(np.sqrt(var / seen.var)))  # of the whole deviation
            tail = kept / (_SUSPECT - (_SUSPECT - 1) * kept)
        return mean, quietening * var * (var > rounding * mean**2), tail

    def _look_at_sample(self, balance: bool) -> None:
        sample = self.seen.sample
        mean, var = bulk_moments(sample)
        was_float32 = (sample.astype(np.float32) == sample).all(0)  # whatever its space says
        is_whole = ((sample == np.rint(sample)) & (np.abs(sample) <= _EXACT_IN_FLOAT32)).all(0)
        rounding = (self._rounding * (was_float32 & ~is_whole)) ** 2
        varies = var > np.maximum(rounding, FLOAT64_NOISE**2) * mean**2  # if not, its outliers are all that it says
        quietening = sparse_gain(sample, is_whole) * (redundancy(sample) if balance else 1)
        self._bulk = np.stack([mean, np.where(varies, var, np.inf), rounding, quietening])
        self._due = _GROWTH * self.seen.n

    def state(self) -> dict[str, Any]:
        return {"seen": tuple(self.seen), "bulk": self._bulk, "due": self._due}

    def restore(self, state: dict[str, Any]) -> None:
        self.seen, self._bulk, self._due = Moments(*state["seen"]), state["bulk"], state["due"]
