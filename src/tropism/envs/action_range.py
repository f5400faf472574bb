"""Where to explore, in an action space whose bounds do not say: found by a search for the best constant actions.

`Box(0, inf)` may want 0.001 or 3,000, and `Box(-1e9, 1e9)` may be in hertz or stand for no bounds at all. The range
is 2 wide and as near 0 as it can be, unless the best actions of a few episodes lie far from that, or in a speck of it.
"""

from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from tropism.actions import DOUBTFUL_BOUND, Actions
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.backends.trial import random_actions
from tropism.envs.backends.vector import VectorBatch
from tropism.envs.task import Task
from tropism.errors import TropismError
from tropism.seeding import stream

_EPISODES, _STEPS = 8, 16
_LEAST_BUDGET, _BUDGET_SHARE = 20_000, 0.1  # steps, and of the run's
_FACTOR = 3.0  # by which a stride grows or shrinks
_STRIDES = 1e-13, 1e13
_PRECISION = 0.05  # of the best actions, as a share of how far apart they are
_ROUNDING = 1e-6  # of a return
_NOTICED = 0.01  # a change in an observation, as a share of its size
_FAR, _SPECK = 3.0, 1 / 30  # as multiples of the plain range


def find_action_range(task: Task) -> tuple[float, ...]:
    """The value for `action_range`, which is empty where the space's own range will do."""
    actions = Actions(task.action_space)
    usual = np.stack([actions.offset - actions.scale, actions.offset + actions.scale], 1)
    huge = actions.bounded & (actions.low <= 0) & (actions.high >= 0) & (2 * actions.scale >= DOUBTFUL_BOUND)
    doubtful = np.flatnonzero(~actions.bounded | huge).tolist()
    if not doubtful:
        return ()
    middle = np.where(huge, np.clip(0, actions.low + 1, actions.high - 1), actions.offset)
    half = np.where(huge, 1, actions.scale)
    ranges = np.stack([middle - half, middle + half], 1)
    batch = (
        SyncBatch(task.recipe, 1, task.name)
        if task.vector is None
        else VectorBatch(task.vector, task.name, task.max_items)
    )
    with closing(batch), suppress(TropismError), np.errstate(all="ignore"):  # it may not take the actions tried
        search = _Search(batch, actions, middle, half)
        search.run(doubtful, budget=max(_LEAST_BUDGET, _BUDGET_SHARE * task.settings.steps))
        for dimension in doubtful:
            ranges[dimension] = low, high = search.range(dimension) or ranges[dimension]
            if huge[dimension] and (high - low) / 2 > _SPECK * actions.scale[dimension]:  # its bounds are meant
                ranges[dimension] = usual[dimension]
    return () if (ranges == usual).all() else tuple(ranges.ravel().tolist())


class _Outcomes(NamedTuple):
    returns: np.ndarray  # [episodes]
    last_obs: np.ndarray  # [episodes, numbers]


class _Search:
    """A compass search in each episode. Its stride grows while that pays or nothing changes, and otherwise shrinks.

    An episode is compared only with itself, so luck and any offset in its rewards cancel out.
    """

    def __init__(self, batch: SyncBatch | VectorBatch, actions: Actions, middle: np.ndarray, half: np.ndarray) -> None:
        self._batch, self._actions, self._middle, self._half = batch, actions, middle, half
        self._steps = self._longest = 0
        self._best, self._strides = np.tile(middle, (_EPISODES, 1)), np.tile(half, (_EPISODES, 1))
        self._settled, self._mattered = np.zeros((2, *self._best.shape), bool)
        self._outcomes = self._play(self._best)
        self._noise = 3 * np.abs(self._play(self._best).returns - self._outcomes.returns).max()  # if seeds do not tell

    def run(self, dimensions: list[int], budget: float) -> None:
        while self._steps < budget and (unsure := [each for each in dimensions if not self._is_found(each)]):
            for dimension in unsure:
                self._try_a_stride(dimension)

    def range(self, dimension: int) -> tuple[float, float] | None:
        """None if the plain range will do."""
        best = self._best[self._mattered[:, dimension], dimension]
        if not len(best):
            return None
        low, high = self._actions.low[dimension], self._actions.high[dimension]
        middle, half = (best.max() + best.min()) / 2, (best.max() - best.min()) / 2
        distance = min(abs(middle), middle - low, high - middle)  # from 0 or a bound
        # A constant action serves many steps only on average, and so tells less of what each of them wants.
        doubt = self._longest**0.5
        half = max(half, min(half * doubt, distance)) or distance
        is_far = np.abs(best - self._middle[dimension]).max() > _FAR * doubt * self._half[dimension]
        is_speck = 0 < half < _SPECK / doubt**2 * self._half[dimension] and self._is_found(dimension)
        return (middle - half, middle + half) if half and (is_far or is_speck) else None

    def _is_found(self, dimension: int) -> bool:
        is_fine = self._strides[:, dimension] < _PRECISION * np.ptp(self._best[:, dimension])
        return bool((self._settled[:, dimension] | is_fine).all())

    def _try_a_stride(self, dimension: int) -> None:
        start, before, strides = self._best.copy(), self._outcomes, self._strides[:, dimension]
        margin = self._noise + _ROUNDING * np.abs(before.returns)
        gained, lost, seen = np.zeros((3, _EPISODES), bool)
        for sign in (-1, 1):
            tried = start.copy()
            tried[:, dimension] += sign * strides * ~self._settled[:, dimension]
            tried = np.clip(tried, self._actions.low, self._actions.high)
            returns, last_obs = self._play(tried)
            better = returns > self._outcomes.returns + margin
            self._best[better] = tried[better]
            self._outcomes = _Outcomes(
                np.where(better, returns, self._outcomes.returns),
                np.where(better[:, None], last_obs, self._outcomes.last_obs),
            )
            gained |= better
            lost |= ~(returns >= before.returns - margin)
            seen |= (np.abs(last_obs - before.last_obs) > _NOTICED * np.abs(before.last_obs).max(0)).any(1)
        flat = ~gained & ~lost
        settled = flat & (seen | self._mattered[:, dimension]) | (strides < _STRIDES[0]) | (strides > _STRIDES[1])
        self._settled[:, dimension] |= settled
        self._mattered[:, dimension] |= ~flat
        strides *= np.where(self._settled[:, dimension], 1, np.where(gained | flat, _FACTOR, 1 / _FACTOR))

    def _play(self, held: np.ndarray) -> _Outcomes:
        """The start of each episode, with its own row of `held` as the continuous actions."""
        size = self._batch.size
        parts = []
        for first in range(0, _EPISODES, size):
            episodes = (first + np.arange(size)) % _EPISODES
            parts.append(self._play_together(episodes, held[episodes]))
        return _Outcomes(*(np.concatenate(each)[:_EPISODES] for each in zip(*parts)))

    def _play_together(self, seeds: np.ndarray, held: np.ndarray) -> _Outcomes:
        batch, actions, rng = self._batch, self._actions, stream(int(seeds[0]))
        obs = batch.restart(seeds) if isinstance(batch, VectorBatch) else batch.reset(np.arange(1), seeds)
        numbers = actions.raw_numbers(held)
        returns, last_obs, going = np.zeros(len(seeds)), np.zeros(1), np.ones(len(seeds), bool)
        for age in range(1, _STEPS + 1):
            obs, rewards, terminated, truncated, *_ = batch.step(random_actions(actions, obs, rng, numbers))
            returns += np.where(going, rewards, 0)
            shown = np.concatenate([leaf.reshape(len(seeds), -1) for leaf in obs.values()], 1, dtype=np.float64)
            last_obs, going = np.where(going[:, None], shown, last_obs), going & ~(terminated | truncated)
            self._steps, self._longest = self._steps + min(len(seeds), _EPISODES), max(self._longest, age)
            if not going.any():
                break
            if (over := terminated | truncated).any():
                for path, leaf in batch.reset(np.flatnonzero(over), seeds[over]).items():
                    obs[path][over] = leaf
        return _Outcomes(returns, last_obs)
