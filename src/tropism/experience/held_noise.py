"""Action noise that lasts for more than a step."""

from typing import Any

import numpy as np

_STEPS = np.arange(1, 17)
_CHANCES = _STEPS**-2.0 / np.sum(_STEPS**-2.0)


class HeldNoise:
    """Each environment keeps a draw for n steps, up to 16, by a chance that falls as 1 / n^2 (Dabney et al. 2021).

    A heavy limb or a slow muscle averages fresh noise away, and hardly moves. A step's own distribution is unchanged.
    """

    def __init__(self, columns: int, size: int) -> None:
        self._held, self._steps_left = np.zeros((columns, size), np.float32), np.zeros(columns, np.int64)

    def __call__(self, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The noise for the next steps, from an independent draw for each, [T, N, size]."""
        noise, lengths = np.empty_like(fresh), rng.choice(_STEPS, fresh.shape[:2], p=_CHANCES)
        for t in range(len(fresh)):
            due = self._steps_left == 0
            noise[t] = self._held = np.where(due[:, None], fresh[t], self._held)
            self._steps_left = np.where(due, lengths[t], self._steps_left) - 1
        return noise

    def state(self) -> dict[str, Any]:
        return {"held": self._held, "steps_left": self._steps_left}

    def restore(self, state: dict[str, Any]) -> None:
        self._held, self._steps_left = state["held"], state["steps_left"]
