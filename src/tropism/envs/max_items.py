"""The default `max_items`, found by a little random play."""

from collections.abc import Callable
from contextlib import closing

import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.trial import random_actions
from tropism.envs.batch import Batch
from tropism.errors import TooManyItemsError, TropismError
from tropism.padding import EDGES_PER_ITEM, USUAL_ITEMS
from tropism.spaces import Obs, Observations

_STEPS, _RESETS = 256, 16
_MARGIN = 4  # times the most that was seen, since a policy that has learnt may meet more
_MOST_TRIED = 2**18


def find_max_items(open_batch: Callable[[int], Batch], observations: Observations, actions: Actions) -> int:
    """`open_batch` gives environments whose observations are padded to a given `max_items`."""
    # A short Sequence often grows with skill, as a snake does, and room for it costs less than for a Graph.
    least = USUAL_ITEMS if any(each.is_graph for each in observations.sets.values()) else 2 * USUAL_ITEMS
    room = 256
    while True:
        try:
            with closing(open_batch(room)) as batch:
                wanted = _MARGIN * _most_seen(batch, observations, actions)
            return max(wanted + -wanted % USUAL_ITEMS, least)
        except TooManyItemsError:
            if (room := room * 4) > _MOST_TRIED:
                raise
        except TropismError:  # training will meet the same fault, and say where
            return room


def _most_seen(batch: Batch, observations: Observations, actions: Actions) -> int:
    """The least `max_items` that would have held some random steps, and the starts of some more episodes."""
    rng, most = np.random.default_rng(0), 0

    def seen(obs: Obs) -> Obs:
        nonlocal most
        for table in observations.tables:
            count = int(obs[table.mask].sum(1).max())
            most = max(most, -(-count // EDGES_PER_ITEM) if table.links else count)
        return obs

    def reset(env_indices: np.ndarray) -> Obs:
        return seen(batch.reset(env_indices, rng.integers(2**31, size=len(env_indices))))

    for _ in range(_RESETS):
        obs = reset(np.arange(batch.size))
    for _ in range(max(_STEPS // batch.size, _RESETS)):
        step = batch.step(random_actions(actions, obs, rng))
        obs = seen(step.obs)
        if step.ended.any():
            for path, leaf in reset(np.flatnonzero(step.ended)).items():
                obs[path][step.ended] = leaf
    return most
