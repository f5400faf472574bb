"""Frame stacks for the parts of an observation that are not images."""

from collections import deque
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tropism import headroom


class VectorFrames:
    """The latest values of one leaf, oldest first, joined on the last axis. A Discrete becomes a MultiDiscrete."""

    def __init__(self, space: Any, depth: int, fill: str, blank: np.ndarray | None = None) -> None:
        """`blank` is a frame to take the place of zeros."""
        needed = depth * int(np.prod(space.shape)) * (3 * space.dtype.itemsize + 2)  # with the space's bounds and masks
        headroom.ensure(needed, f"With frame_stack={depth}, one environment", "Lower frame_stack.")
        self._frames: deque[np.ndarray] = deque(maxlen=depth)
        self._depth = depth
        self._blank = None
        if fill == "zeros":  # of a category, its first value
            self._blank = np.zeros(space.shape or (1,), space.dtype) + getattr(space, "start", 0)
            self._blank = self._blank if blank is None else blank.astype(space.dtype).reshape(self._blank.shape)

        def repeated(values: Any) -> np.ndarray:
            return np.tile(np.atleast_1d(values), depth)

        self.space: Any
        if isinstance(space, Box):
            low, high = space.low, space.high
            if self._blank is not None:
                low, high = np.minimum(low, self._blank), np.maximum(high, self._blank)
            self.space = Box(repeated(low), repeated(high), dtype=space.dtype.type)
        elif isinstance(space, MultiBinary):
            self.space = MultiBinary([*space.shape[:-1], space.shape[-1] * depth])
        else:
            counts = space.n if isinstance(space, Discrete) else space.nvec
            self.space = MultiDiscrete(repeated(counts), dtype=space.dtype, start=repeated(space.start))

    def flatten(self) -> None:
        """Give the stack as one row."""
        self.space = Box(self.space.low.ravel(), self.space.high.ravel(), dtype=self.space.dtype.type)

    def push(self, value: np.ndarray, first: bool) -> np.ndarray:
        """Add a frame and return the stack."""
        frame = np.atleast_1d(value)
        if first:
            self._frames.extend([frame if self._blank is None else self._blank] * self._depth)
        self._frames.append(frame)
        return np.concatenate(self._frames, -1, dtype=self.space.dtype).reshape(self.space.shape)
