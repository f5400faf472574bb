"""Signs, in a record of random play, that a task needs a memory, or a longer or a shorter view."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

_MOST_ROWS, _MOST_PRODUCTS = 1500, 64  # that a regression takes
_SHORT_SPANS, _LONG_SPAN, _CANCELLED = (5, 20), 200, 0.6  # steps; and the share of their variance that is left
_HIDDEN, _REVEALED = 0.3, 0.1  # unexplained variance, by the present alone; and the share of that left by the past
_HINTED = 0.7  # the same share, for a doubt that a trial will settle
_MOST_LEVELS = 50  # of a number that is no measurement
_LAGS = (1, 2, 3, 4)  # steps
_LONG_WAIT = 60  # steps, over which the usual discount halves a reward


class Steps(NamedTuple):
    """Transitions, with each episode's in order."""

    obs: np.ndarray  # [N, F]
    actions: np.ndarray  # [N, A]: one-hot groups, and numbers in [-1, 1]
    next_obs: np.ndarray
    rewards: np.ndarray
    ages: np.ndarray
    terminated: np.ndarray

    def by_episode(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.flatnonzero(self.ages == 0)[1:])


def past_predicts(seen: Steps) -> bool:
    """Whether some number's next change is largely a mystery from the present, and plain from the step before.

    The present gets a flexible model and the past only a linear one, so that mere curvature does not pass for memory.
    """
    rows = np.flatnonzero((seen.ages > 0) & ~seen.terminated & ~_at_a_wall(seen.next_obs))[:_MOST_ROWS]
    if len(rows) < 50 + 8 * seen.obs.shape[1]:
        return False
    change = _standardized((seen.next_obs - seen.obs)[rows])
    present = np.hstack([_standardized(seen.obs[rows]), seen.actions[rows]])
    past = np.hstack([_standardized(seen.obs[rows] - seen.obs[rows - 1]), seen.actions[rows - 1]])
    by_present, by_both = _unexplained_by_curves(present, change), _unexplained(np.hstack([present, past]), change)
    return bool(((by_present > _HIDDEN) & (by_both < _REVEALED * by_present)).any())


def _at_a_wall(obs: np.ndarray) -> np.ndarray:
    """The rows in which a measurement is at its extreme. A regression cannot follow what a hard stop does."""
    measurements = obs[:, [len(np.unique(column)) > _MOST_LEVELS for column in obs.T]]
    return ((measurements == measurements.max(0)) | (measurements == measurements.min(0))).any(1)


def past_predicts_reward(seen: Steps) -> bool:
    """Whether the reward is largely a mystery from its own step, and much less so with one summary of the past."""
    is_paid = seen.rewards != 0  # where few steps are paid, those are what matters, and otherwise not a rare fall
    rows = np.flatnonzero((seen.ages > 0) & (~seen.terminated if is_paid.mean() > 0.25 else is_paid))[:_MOST_ROWS]
    if len(rows) < 50 + 8 * seen.obs.shape[1]:
        return False
    obs, actions, reward = _standardized(seen.obs), seen.actions[rows], _standardized(seen.rewards[:, None])
    target = _standardized(seen.rewards[rows, None])

    def with_actions(x: np.ndarray) -> np.ndarray:
        products = (x[:, :, None] * actions[:, None]).reshape(len(x), -1)
        return np.hstack([x, products]) if products.shape[1] <= _MOST_PRODUCTS else x

    present = np.hstack([with_actions(obs[rows]), _standardized(seen.next_obs[rows]), actions, actions**2])
    summaries = [
        obs[rows - seen.ages[rows]],
        np.vstack([each.cumsum(0) for each in seen.by_episode(obs)])[rows] / (seen.ages[rows, None] + 1),
        *(obs[rows - np.minimum(lag, seen.ages[rows])] for lag in _LAGS),
    ]
    by_present = min(_residual(present, target), _unexplained_by_curves(present, target)[0])
    by_both = min(_residual(np.hstack([present, with_actions(each)]), target) for each in summaries)
    # The last reward also helps wherever this one is too curved a function of the present, so it must help far more.
    by_last = _residual(np.hstack([present, with_actions(reward[rows - 1])]), target)
    return bool(by_present > _HIDDEN and (by_both < _HINTED * by_present or by_last < _REVEALED * by_present))


def actions_change_nothing(seen: Steps) -> bool:
    """Whether what is seen next owes nothing to the action, so that each step is a choice of its own."""
    rows = np.flatnonzero(~seen.terminated)[:_MOST_ROWS]
    if len(rows) < 50 + 8 * seen.obs.shape[1] or len(set(seen.ages[seen.terminated])) > 1:
        return False
    obs, change = _standardized(seen.obs[rows]), _standardized((seen.next_obs - seen.obs)[rows])
    informed = _unexplained_by_curves(np.hstack([obs, seen.actions[rows]]), change)
    return bool((informed > 0.95 * _unexplained_by_curves(obs, change) - 1e-3).all())


def _standardized(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num((x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1))


def _unexplained_by_curves(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The lesser of that by x alone, and that with random Fourier features of it."""
    rng = np.random.default_rng(0)
    curves = np.cos(x @ rng.normal(0, 1.5 / math.sqrt(x.shape[1]), (x.shape[1], 128)) + rng.uniform(0, 7, 128))
    return np.minimum(_unexplained(x, y), _unexplained(np.hstack([x, curves]), y))


def _unexplained(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean squared error of a ridge regression for each column of y, on rows that it was not fitted to."""
    x, is_held_out = np.hstack([x, np.ones((len(x), 1))]), np.arange(len(x)) // 20 % 4 == 0
    fitted = x[~is_held_out]
    weights = np.linalg.solve(fitted.T @ fitted + 1e-3 * np.eye(x.shape[1]), fitted.T @ y[~is_held_out])
    return ((x[is_held_out] @ weights - y[is_held_out]) ** 2).mean(0)


def _residual(x: np.ndarray, y: np.ndarray) -> float:
    """The variance that least squares leaves, with no credit for the number of its terms."""
    x = np.hstack([x, np.ones((len(x), 1))])
    weights, _, rank, _ = np.linalg.lstsq(x, y, rcond=1e-8)
    return float(((x @ weights - y) ** 2).sum() / (len(x) - rank)) if len(x) > 2 * rank else math.inf


def is_ambiguous(seen: Steps) -> bool:
    """Chance does this too, so it only raises a doubt."""
    rewards: dict[bytes, set[float]] = defaultdict(set)
    is_discrete = np.isin(seen.actions, (0, 1)).all()  # other actions never recur, and are told apart by their signs
    results = seen.rewards if is_discrete else np.sign(seen.rewards - np.median(seen.rewards))
    for obs, action, result in zip(seen.obs, seen.actions, results):
        rewards[obs.tobytes() + np.sign(action).tobytes()].add(float(result))
    return any(len(each) > 1 for each in rewards.values())


def pays_at_the_end(seen: Steps) -> bool:
    """Whether episodes all take the same long time, and their last step outweighs the usual one many times."""
    episodes = seen.by_episode(np.abs(seen.rewards))[:-1]
    if len({len(each) for each in episodes}) != 1 or len(episodes[0]) < _LONG_WAIT:
        return False
    return bool(sum(each[-1] for each in episodes) > 0.3 * np.sum(episodes))


def rewards_cancel(seen: Steps) -> bool:
    """A variance ratio: sums of independent rewards vary in proportion to their length, and these by much less.

    Swimmer's ratio is 0.2 to 0.4, and that of a body that runs or balances about 2.
    """
    centred = [each - each.mean() for each in seen.by_episode(seen.rewards) if len(each) >= 2 * _LONG_SPAN]
    if seen.terminated.any() or not centred:
        return False

    def variance_per_step(span: int) -> float:
        return float(np.mean(np.hstack([np.convolve(each, np.ones(span), "valid") for each in centred]) ** 2)) / span

    return variance_per_step(_LONG_SPAN) < _CANCELLED * max(map(variance_per_step, _SHORT_SPANS))
