"""From fitness to weights. Members that tie always get the same weight, so their order never matters."""

import numpy as np


def centred_ranks(fitness: np.ndarray) -> np.ndarray:
    """Ranks spread over [-0.5, 0.5], with ties averaged."""
    _, level, ties = np.unique(fitness, return_inverse=True, return_counts=True)
    ranks = np.cumsum(ties) - (ties + 1) / 2
    return ranks[level] / (len(fitness) - 1) - 0.5


def z_scores(fitness: np.ndarray) -> np.ndarray:
    """Fitness with mean 0 and standard deviation 1, or all zeros if it is flat."""
    if not np.ptp(fitness):
        return np.zeros_like(fitness)
    scaled = (fitness - fitness.min()) / np.ptp(fitness)  # so that squares neither overflow nor vanish
    return (scaled - scaled.mean()) / scaled.std()


def elite_weights(fitness: np.ndarray, elites: int) -> np.ndarray:
    """1 / elites for the fittest and 0 for the rest. Those who tie for the last places share them."""
    cut = np.sort(fitness)[-elites]
    above, tied = fitness > cut, fitness == cut
    return (above + tied * (elites - above.sum()) / tied.sum()) / elites
