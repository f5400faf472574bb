"""An `Observer` run by kernels."""

import numpy as np

from tropism.kernels.acting import Statistics
from tropism.kernels.player import Senses
from tropism.nets.normalizer import CLIP, steadied
from tropism.nets.observer import Observer
from tropism.spaces import Obs


class FusedObserver:
    def __init__(self, module: Observer) -> None:
        ids = tuple(each[:] for each in module.ids)  # plain tuples, which unpickle without PyTorch
        self.senses = Senses(module.numbers, module.bits, module.categories, ids)
        self.size, self._normalizer = module.vector_size, module.normalizer

    def statistics(self) -> Statistics:
        """A copy of the normaliser's, as they are now."""
        normalizer = self._normalizer
        mean, var = normalizer.mean.numpy().copy(), normalizer.var.numpy()
        if not normalizer.enabled:
            return Statistics(mean, np.ones(len(mean)), np.inf)
        return Statistics(mean, 1 / np.sqrt(steadied(mean, var, normalizer.version)), CLIP)

    def vector(self, obs: Obs, rows: int, statistics: Statistics | None = None) -> np.ndarray:
        """What `Observer.vector` gives, for leaves whose leading dimensions hold `rows` observations."""
        out = np.empty((rows, self.size), np.float32)
        self.senses.read(obs, statistics or self.statistics(), out)
        return out
