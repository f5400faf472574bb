"""An `Observer` run by kernels."""

import numpy as np

from tropism.kernels.acting import Statistics, normalize
from tropism.nets.normalizer import CLIP, steadied
from tropism.nets.observer import Observer
from tropism.spaces import Obs


class FusedObserver:
    def __init__(self, module: Observer) -> None:
        self.module = module
        self._normalizer, self._allocate = module.normalizer, np.zeros if module.categories else np.empty

    def statistics(self) -> Statistics:
        """A copy of the normaliser's, as they are now."""
        normalizer = self._normalizer
        mean, var = normalizer.mean.numpy().copy(), normalizer.var.numpy()
        if not normalizer.enabled:
            return Statistics(mean, np.ones(len(mean)), np.inf)
        return Statistics(mean, steadied(mean, var, normalizer.version), CLIP)

    def vector(self, obs: Obs, rows: int) -> np.ndarray:
        """What `Observer.vector` gives, for leaves whose leading dimensions hold `rows` observations."""
        module, column = self.module, 0
        out = self._allocate((rows, module.vector_size), np.float32)
        if module.numbers:
            raw = module.raw_numbers(obs)
            normalize(self.statistics(), np.ascontiguousarray(raw, None if raw.dtype == np.float32 else float), out)
            column = raw.shape[1]
        for path, size in module.bits.items():
            out[:, column : column + size] = obs[path].reshape(rows, size)
            column += size
        for path, entries in module.categories.items():
            for values, (start, n) in zip(obs[path].reshape(rows, len(entries)).T, entries):
                out[np.arange(rows), values.astype(np.int64) + (column - start)] = 1
                column += n
        return out
