"""Running means and variances."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """The size, mean and (population) variance of a sample, in float64."""

    n: float
    mean: np.ndarray
    var: np.ndarray

    @classmethod
    def of(cls, sample: np.ndarray) -> "Moments":
        """The moments of [N, D] along N."""
        columns = np.array(sample.T, np.float64, order="C")  # NumPy reduces the last axis much the fastest
        mean = columns.sum(-1) / len(sample)
        columns -= mean[:, None]
        return cls(len(sample), mean, np.einsum("dn,dn->d", columns, columns) / len(sample))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both samples together (Chan, Golub and LeVeque 1979)."""
        if other.n == 0:
            return self
        n = self.n + other.n
        share, shift = other.n / n, other.mean - self.mean
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * shift**2
        return Moments(n, self.mean + share * shift, var)
