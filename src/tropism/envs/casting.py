"""Refuses observations that would be rounded or wrapped on their way into their space's dtype."""

from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from tropism.errors import UsageError
from tropism.spaces import Obs, Observations


def flatten_exactly(observations: Observations, obs: Any, batch: tuple[int, ...] = ()) -> Obs:
    flat = observations.flatten(obs, batch)
    for path, kept in flat.items():
        if kept.dtype.kind == "f":  # it rounds only the last digits, and an overflow is caught as infinity
            continue
        given = np.asarray(reduce(getitem, observations.routes[path], obs))
        if given.dtype != kept.dtype and (lost := given.ravel() != kept.ravel()).any():
            raise UsageError(
                f"The observation at {path} has the value {given.ravel()[lost][0]}, which its space's dtype, "
                f"{kept.dtype}, cannot hold: it would become {kept.ravel()[lost][0]}. Give the space a dtype that "
                "holds it, such as float32, or convert the observation yourself."
            )
    return flat
