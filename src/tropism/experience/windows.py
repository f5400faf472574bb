"""Stretches of episodes as a replay gives them, and their padding to the few shapes that tapes are made for."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from tropism.policy import Inputs
from tropism.rollout import Transitions

_FEWEST_ROWS = 4  # between two lengths of padded windows


def round_size(n: float) -> int:
    """The nearest of 1, 2, 3, 4, 6, 8, 12 and so on. Each size of a minibatch needs a tape, so there are few."""
    step = _spacing(math.ceil(n), sizes_in_a_doubling=2)
    return max(round(n / step), 1) * step


def _spacing(n: int, sizes_in_a_doubling: int) -> int:
    return max((1 << max(n - 1, 1).bit_length() - 1) // sizes_in_a_doubling, 1)


class Windows(NamedTuple):
    """N stretches of up to T steps, time-major, each from one episode and padded at its end."""

    inputs: Inputs  # [T + 1, N]: step t leads from row t to row t + 1, which holds its action and reward
    state: np.ndarray  # [N, S]: the policy's state when it met row 0
    ages: np.ndarray  # [T + 1, N]: how far into its episode each row is
    valid: np.ndarray  # bool [T, N]: false for padding
    trained: np.ndarray  # bool [T, N]: valid, and not there only to warm up a state or to lengthen a return
    terminated: np.ndarray  # bool [T, N]
    places: np.ndarray  # [N]: where row 0 lies in its replay

    def transitions(self) -> Transitions:
        before, after = self.inputs.select(np.s_[:-1]), self.inputs.select(np.s_[1:])
        return Transitions(before.obs, after.last_action, after.obs, before.starts, self.valid)

    def padded(self) -> "Windows":
        """With more padding, so that windows come in few lengths, and few tapes serve them all."""
        step = max(_spacing(len(self.valid), sizes_in_a_doubling=4), _FEWEST_ROWS)
        more = -len(self.valid) % step
        if not more:
            return self

        def rows(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x, x[[-1] * more]])

        flags = self.valid, self.trained, self.terminated
        valid, trained, terminated = (np.concatenate([x, np.zeros((more, x.shape[1]), bool)]) for x in flags)
        return Windows(self.inputs.map(rows), self.state, rows(self.ages), valid, trained, terminated, self.places)

    def beside(self, other: "Windows", groups: int = 1) -> "Windows":
        """Both sets of windows, padded to one length. Each is in `groups` equal runs, which then take turns."""
        steps = max(len(self.valid), len(other.valid))
        mine, theirs = len(self.state), len(other.state)
        order = np.hstack([np.arange(mine).reshape(groups, -1), mine + np.arange(theirs).reshape(groups, -1)]).ravel()

        def joined(first: np.ndarray, second: np.ndarray, mode: Any = "constant") -> np.ndarray:
            lacking = steps - len(self.valid), steps - len(other.valid)
            parts = [np.pad(x, [(0, n), *[(0, 0)] * (x.ndim - 1)], mode) for x, n in zip((first, second), lacking)]
            return np.concatenate(parts, 1).take(order, 1)

        def leaf(windows: "Windows", path: str) -> np.ndarray:
            """Only a mask can be lacking, and then every action is legal."""
            obs, like = windows.inputs.obs, (self.inputs.obs | other.inputs.obs)[path]
            return obs[path] if path in obs else np.ones((*windows.ages.shape, *like.shape[2:]), bool)

        obs = {path: joined(leaf(self, path), leaf(other, path), "edge") for path in self.inputs.obs | other.inputs.obs}
        inputs = Inputs(obs, *map(joined, self.inputs[1:], other.inputs[1:]))
        state = np.concatenate([self.state, other.state])[order]
        fields = ("ages", "valid", "trained", "terminated")
        ages, valid, trained, terminated = (joined(getattr(self, name), getattr(other, name)) for name in fields)
        return Windows(inputs, state, ages, valid, trained, terminated, np.append(self.places, other.places)[order])


class ExtraLoss(Protocol):
    """A loss on the policy that is no part of an algorithm, such as a penalty on its activity."""

    every: int
    """The actor's updates for each one that it joins."""

    def backward(self, windows: Windows, weight: float = 1.0) -> dict[str, float]:
        """Add the gradient of the loss, times `weight`, to the policy's, and return metrics."""
