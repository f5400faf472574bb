"""An `Observer` run by kernels."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from tropism.kernels.acting import Statistics, normalize
from tropism.kernels.player import ObsLayout
from tropism.nets.normalizer import KNEE, Normalizer
from tropism.nets.observer import VECTOR, Observer
from tropism.spaces import Obs


class FusedObserver:
    def __init__(self, module: Observer) -> None:
        ids = tuple(each[:] for each in module.ids)  # plain tuples, which unpickle without PyTorch
        self.layout = ObsLayout(module.numbers, module.bits, module.categories, ids)
        self.size, self._normalizer, self._rewards = module.vector_size, module.normalizer, module.reward_normalizer
        self._observations, self._items = module.observations, [items for items in module.items if items.numbers]
        self._ndims = {path: len(leaf.shape) for path, leaf in module.observations.leaves.items()}
        self._dtypes = dict.fromkeys([*module.numbers, *module.bits], np.float32) | dict.fromkeys(
            module.categories, np.int64
        )
        for table in module.observations.tables:
            for path, (_, space) in table.columns.items():
                self._dtypes[path] = np.float32 if isinstance(space, Box | MultiBinary) else np.int64

    def statistics(self, raw: bool = False) -> Statistics:
        """A copy of the normalisers', as they are now. If `raw`, they leave the observations as they are."""
        reward: Any = (0.0, 1.0)
        if self._rewards is not None:
            reward = tuple(each.item() for each in self._rewards.mean_and_scale())
        return statistics_of(self._normalizer, raw, reward)

    def prepared(self, obs: Obs, statistics: Statistics | None = None) -> Obs:
        """Leaves as a tape reads them best: of few dtypes, trimmed, and with what needs float64 worked out."""
        obs = self._observations.trimmed(obs)
        found = {path: leaf.astype(self._dtypes.get(path, leaf.dtype), copy=False) for path, leaf in obs.items()}
        for items in self._items:
            raw = items.raw_numbers(obs)
            rows = np.ascontiguousarray(raw.reshape(-1, raw.shape[-1]), None if raw.dtype == np.float32 else np.float64)
            found[items.normalized_key] = out = np.empty(raw.shape, np.float32)
            normalize(statistics_of(items.normalizer), rows, out.reshape(rows.shape))
        if self.size:
            path, dimensions = next(iter(self._ndims.items()))
            batch = obs[path].shape[: obs[path].ndim - dimensions]
            found[VECTOR] = self.vector(obs, math.prod(batch), statistics).reshape(*batch, self.size)
        return found

    def vector(self, obs: Obs, rows: int, statistics: Statistics | None = None) -> np.ndarray:
        """What `Observer.vector` gives, for leaves whose leading dimensions hold `rows` observations."""
        out = np.empty((rows, self.size), np.float32)
        self.layout.read(obs, statistics or self.statistics(), out)
        return out


def statistics_of(normalizer: Normalizer, raw: bool = False, reward: Any = (0.0, 1.0)) -> Statistics:
    if raw or not normalizer.enabled:
        size = len(normalizer.mean)
        return Statistics(np.zeros(size), np.ones(size), np.ones(size), KNEE, np.inf, reward)
    mean, scale = normalizer.mean_and_scale()
    return Statistics(mean, scale, normalizer.tail.numpy(force=True).copy(), normalizer.knee, normalizer.clip, reward)
