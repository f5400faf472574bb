"""Returns and advantages. Arrays are time-major, [T, B]. What PPO needs also takes tensors on a GPU."""

import math
from typing import Any

import numpy as np

from tropism.kernels import sums as kernels
from tropism.maths.arrays import as_array, as_float64
from tropism.rollout import Ends


def discounted_sums(terms: Any, discounts: Any, carry: np.ndarray | None, backward: bool) -> Any:
    """sums[t] = terms[t] + discounts[t] * the neighbouring sum, in float64. Any `carry` stands in beyond the edge.

    On a GPU, each round doubles the number of terms in every sum.
    """
    if isinstance(terms, np.ndarray):
        return kernels.discounted_sums(terms, discounts, np.zeros(terms.shape[1]) if carry is None else carry, backward)
    sums, span, edge = terms.clone(), 1, -1 if backward else 0
    if carry is not None:
        sums[edge] += discounts[edge] * sums.new_tensor(carry)
    while span < len(sums):
        own, other = (slice(-span), slice(span, None))[:: 1 if backward else -1]
        sums[own].add_(discounts[own] * sums[other])
        discounts, span = discounts * discounts.roll(-span if backward else span, 0), 2 * span
    return sums


def advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ends: Ends,
    gamma: float,
    lam: float,
    live: np.ndarray | None = None,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016).

    A time limit still bootstraps from `next_values`; only termination zeroes it. Either cuts the trace.
    Steps that are not `live` add nothing to those before them.
    """
    errors = as_float64(rewards + gamma * next_values * ~ends.terminated - values)
    if live is not None:
        errors[~live] = 0
    traces = gamma * lam * as_float64(~(ends.terminated | ends.truncated))
    return discounted_sums(errors, traces, None, True)


def standardize(x: np.ndarray, live: Any) -> np.ndarray:
    """Shift and scale `x` so that its live entries have mean 0 and variance 1. A lone entry is left alone."""
    sample = x[live]
    if math.prod(sample.shape) < 2:
        return x
    mean, variance = _mean_and_variance(sample)
    scale = variance**0.5 + 1e-8 * abs(mean)  # what is below that is rounding, in any unit
    return (x - mean) / (scale + (scale == 0))


def explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 for a perfect critic, 0 for one no better than a constant (or when the returns do not vary)."""
    if not len(returns):
        return 0.0
    spread, left = _mean_and_variance(returns)[1], _mean_and_variance(returns - values)[1]
    return (1 - left / (spread + (spread == 0))) * (spread > 0)


def _mean_and_variance(x: Any) -> tuple[float, float]:
    """On a short rollout, NumPy's own take four times as long."""
    if not isinstance(x, np.ndarray):
        return (x := x.double()).mean(), x.var(correction=0)
    x = x.astype(np.float64).ravel()
    mean = float(np.add.reduce(x)) / x.size
    x -= mean
    return mean, float(np.add.reduce(x * x)) / x.size


class RewardScale:
    """Divides rewards by the running root mean square of their discounted sum.

    The usual standard deviation nears 0 when returns are large but alike, and the clipping that then has to follow
    erases the differences between rewards. The root mean square needs no clipping.
    """

    def __init__(self, columns: int, gamma: float) -> None:
        self.gamma = gamma
        self.sums = np.zeros(columns)
        self.squares, self.count = 0.0, 0

    def update(self, rewards: np.ndarray, starts: np.ndarray) -> None:
        sums = discounted_sums(as_float64(rewards), self.gamma * as_float64(~starts), self.sums, False)
        self.sums = as_array(sums[-1]).copy()
        self.squares += float((sums * sums).sum())
        self.count += math.prod(sums.shape)

    def add_episode(self, rewards: np.ndarray) -> None:
        """Count a whole episode's rewards, [T, 1], that belongs to none of the columns."""
        alone = RewardScale(1, self.gamma)
        alone.update(rewards, np.zeros(rewards.shape, bool))
        self.squares, self.count = self.squares + alone.squares, self.count + alone.count

    def __call__(self, rewards: np.ndarray) -> np.ndarray:
        return rewards * (self.count / self.squares) ** 0.5 if self.squares > 0 else rewards

    def state(self) -> dict[str, Any]:
        return {"sums": self.sums, "squares": self.squares, "count": self.count}

    def restore(self, state: dict[str, Any]) -> None:
        self.sums, self.squares, self.count = state["sums"].copy(), state["squares"], state["count"]


class LargestReturn:
    """The largest size that a discounted sum of rewards has had: what a critic with bins must have room for.

    A value looks beyond a time limit, so there the sum counts as if its rewards had gone on for ever.
    """

    def __init__(self, columns: int, gamma: float) -> None:
        self.gamma, self.size = gamma, 0.0
        self.sums = np.zeros((2, columns))  # of each episode's rewards so far, and of as many ones

    def update(self, rewards: np.ndarray, starts: np.ndarray, truncated: np.ndarray) -> None:
        terms = np.ascontiguousarray(rewards, np.float64), np.ones(rewards.shape)
        sums, weights = (discounted_sums(x, self.gamma * ~starts, last, False) for x, last in zip(terms, self.sums))
        self.sums = np.stack([sums[-1], weights[-1]])
        if self.gamma < 1:
            sums[truncated] /= weights[truncated] * (1 - self.gamma)
        self.allow_for(float(np.abs(sums).max()))

    def allow_for(self, size: float) -> None:
        self.size = max(self.size, size)

    def state(self) -> dict[str, Any]:
        return {"sums": self.sums, "size": self.size}

    def restore(self, state: dict[str, Any]) -> None:
        self.sums, self.size = state["sums"].copy(), state["size"]


def n_step_returns(
    rewards: np.ndarray, valid: np.ndarray, terminated: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each step, look ahead over up to `n` valid steps. Each column's valid steps are one unbroken episode.

    Returns the discounted sum of their rewards, the discount of the value that follows them (0 after a termination),
    and how many they were.
    """
    rewards, factors = rewards * valid, np.where(valid, gamma * ~terminated, 1.0)
    returns, discounts, spans = rewards.copy(), factors.copy(), valid.astype(np.int64)
    for k in range(1, min(n, len(rewards))):
        returns[:-k] += discounts[:-k] * rewards[k:]
        discounts[:-k] *= factors[k:]
        spans[:-k] += valid[k:]
    return returns, discounts, spans
