"""Drawing from a replay for many updates at once, with the very numbers that one update at a time would draw."""

import numpy as np

from tropism.kernels.jit import exact


@exact
def draw_steps(rng: np.random.Generator, usable: np.ndarray, mark: int, found: np.ndarray, noise: np.ndarray) -> None:
    """For each update, fill found[update] with places where `usable` holds `mark`, then noise[update] with normals."""
    count = found.shape[1]
    for update in range(len(found)):
        filled = 0
        while filled < count:
            for place in rng.integers(0, len(usable), 2 * count):
                if filled < count and usable[place] == mark:
                    found[update, filled] = place
                    filled += 1
        for j in range(noise.shape[1]):
            noise[update, j] = rng.standard_normal(None, np.float32)
