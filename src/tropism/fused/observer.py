"""An `Observer` run by kernels."""

import math
from typing import Any

import numpy as np

from tropism.kernels.acting import Statistics
from tropism.kernels.player import ObsLayout
from tropism.nets.normalizer import KNEE
from tropism.nets.observer import VECTOR, Observer
from tropism.spaces import Obs


class FusedObserver:
    def __init__(self, module: Observer) -> None:
        ids = tuple(each[:] for each in module.ids)  # plain tuples, which unpickle without PyTorch
        self.layout = ObsLayout(module.numbers, module.bits, module.categories, ids)
        self.size, self._normalizer, self._rewards = module.vector_size, module.normalizer, module.reward_normalizer
        self._zeros, self._ones = np.zeros(len(module.normalizer.mean)), np.ones(len(module.normalizer.mean))
        self._ndims = {path: len(leaf.shape) for path, leaf in module.observations.leaves.items()}
        self._dtypes = dict.fromkeys([*module.numbers, *module.bits], np.float32) | dict.fromkeys(
            module.categories, np.int64
        )

    def statistics(self, raw: bool = False) -> Statistics:
        """A copy of the normalisers', as they are now. If `raw`, they leave the observations as they are."""
        reward: Any = (0.0, 1.0)
        if self._rewards is not None:
            reward = tuple(each.item() for each in self._rewards.mean_and_scale())
        if raw or not self._normalizer.enabled:
            return Statistics(self._zeros, self._ones, self._ones, KNEE, np.inf, reward)
        normalizer = self._normalizer
        tail = normalizer.tail.numpy(force=True).copy()
        return Statistics(*normalizer.mean_and_scale(), tail, normalizer.knee, normalizer.clip, reward)

    def prepared(self, obs: Obs, statistics: Statistics | None = None) -> Obs:
        """Leaves as a tape reads them best: of few dtypes, and with their vector, which needs float64, worked out."""
        found = {path: leaf.astype(self._dtypes.get(path, leaf.dtype), copy=False) for path, leaf in obs.items()}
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
