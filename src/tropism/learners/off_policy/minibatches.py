"""A minibatch as it is sampled, and as the off-policy losses take it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from tropism.experience.windows import Windows, round_size
from tropism.policy import Inputs
from tropism.spaces import Obs


class Preparer(Protocol):
    def prepared(self, obs: Obs) -> dict[str, Any]:
        """A replay's leaves as an update takes them."""


class Minibatch(NamedTuple):
    """The M trained steps of some windows. A step's target is `returns + discounts * (the value at bootstrap_t)`.

    `t` and `bootstrap_t` index the windows' rows, with time and window merged.
    """

    windows: Windows
    t: np.ndarray  # [M]: where each step begins
    bootstrap_t: np.ndarray  # [M]: where its n-step return bootstraps
    actions: np.ndarray  # [M, D]
    returns: np.ndarray  # [M]
    discounts: np.ndarray  # [M]: 0 after a termination


class Experience(NamedTuple):
    """M steps. A target is `returns + discounts * (the value at bootstrap_t)`. A loss gets tensors."""

    inputs: Inputs
    state: Any  # the policy's, before the inputs
    t: Any  # the rows of the inputs where the steps begin, with time and window merged
    bootstrap_t: Any  # and those where their returns bootstrap
    actions: Any  # [M, D]
    returns: Any  # [M]
    discounts: Any  # [M]


def transitions(batch: Minibatch, count: int, preparer: Preparer) -> Experience:
    """Without a core: `count` minibatches that were drawn as one, stacked. Each keeps only the rows that it uses."""
    rows = np.stack([batch.t.reshape(count, -1), batch.bootstrap_t.reshape(count, -1)], 1)
    obs = {path: leaf.reshape(-1, *leaf.shape[2:]).take(rows, 0) for path, leaf in batch.windows.inputs.obs.items()}
    inputs, size = Inputs(preparer.prepared(obs), np.zeros(rows.shape, bool), None, None), rows.shape[2]
    fields = (field.reshape(count, size, *field.shape[1:]) for field in batch[3:])
    return Experience(inputs, None, slice(size), slice(size, None), *fields)


def sequences(batch: Minibatch, preparer: Preparer, offset: float) -> Experience:
    """With a core: a stack of one. A few steps are left out or taken twice, so that minibatches come in few sizes.

    With an `offset` that is uniform in [0, 1), every step counts alike on average.
    """
    windows, size = batch.windows.padded(), round_size(len(batch.t))
    steps = (np.arange(size)[None] * len(batch.t) + int(offset * len(batch.t))) // size
    inputs = windows.inputs.select(None)
    inputs = inputs._replace(obs=preparer.prepared(inputs.obs))
    return Experience(inputs, windows.state[None], *(field[steps] for field in batch[1:]))
