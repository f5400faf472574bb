"""Discounted sums along time, the one part of a return that cannot be vectorised."""

import numpy as np

from tropism.kernels.jit import exact


@exact
def discounted_sums(terms: np.ndarray, discounts: np.ndarray, carry: np.ndarray, backward: bool) -> np.ndarray:
    """sums[t] = terms[t] + discounts[t] * the neighbouring sum, for float64 [T, B].

    The neighbour is t + 1 if `backward`, else t - 1. `carry` [B] stands in beyond the edge.
    """
    steps, columns = terms.shape
    sums = np.empty((steps, columns))
    for i in range(steps):
        t = steps - 1 - i if backward else i
        for b in range(columns):
            neighbour = carry[b] if i == 0 else sums[t + 1 if backward else t - 1, b]
            sums[t, b] = terms[t, b] + discounts[t, b] * neighbour
    return sums
