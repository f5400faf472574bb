"""Reusable memory, so that a step allocates nothing large."""

import math

import numpy as np

from tropism.kernels.vectors import aligned


class Scratch:
    """Named float32 buffers that grow when they must. A name's contents last until it is asked for again."""

    def __init__(self) -> None:
        self._buffers: dict[str, np.ndarray] = {}

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = aligned(size)
        return self._buffers[name][:size].reshape(shape)
