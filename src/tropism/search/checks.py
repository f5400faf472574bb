"""The checks of their arguments that the searchers share."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tropism import headroom
from tropism.errors import RunError, UsageError
from tropism.search.population import Noise


def as_start(x0: ArrayLike) -> np.ndarray:
    """A copy of the starting vector: float32 if it was, otherwise float64."""
    try:
        start = np.asarray(x0)
        start = start.astype(np.float32 if start.dtype == np.float32 else np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"x0 should be a vector of numbers: {error}") from error
    if start.ndim != 1 or not start.size:
        raise UsageError(f"x0 should be a vector with at least one entry, but its shape is {start.shape}.")
    if not np.isfinite(start).all():
        raise UsageError("x0 holds NaN or infinity.")
    return start


def as_fitness(fitness: ArrayLike, population: int, generation: int) -> np.ndarray:
    """One finite float64 for each member, or an error that names the first member without one."""
    scores = np.asarray(fitness, np.float64)
    if scores.shape != (population,):
        raise UsageError(f"Expected one fitness for each of {population} members, but got the shape {scores.shape}.")
    if not np.isfinite(scores).all():
        member = int(np.argmin(np.isfinite(scores)))
        raise RunError(
            f"The fitness of member {member} in generation {generation} is {scores[member]}. "
            "Give a member that fails a low, finite score."
        )
    return scores


def as_noise(size: int, shapes: Sequence[tuple[int, ...]] | None, rank: int | None) -> Noise:
    if rank is not None and shapes is None:
        raise UsageError("Low-rank noise needs `shapes`, the shapes of the arrays that make up the vector.")
    noise = Noise([(size,)] if shapes is None else shapes, 0 if rank is None else whole("noise_rank", rank, 1))
    if noise.size != size:
        raise UsageError(f"shapes add up to {noise.size} numbers, but x0 has {size}.")
    return noise


def whole(name: str, value: Any, least: int) -> int:
    integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not integral or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} should be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive(name: str, value: Any, or_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (value == 0 and not or_zero):
        raise UsageError(f"{name} should be a number {'of at least' if or_zero else 'above'} 0, not {value!r}.")
    return float(value)


def as_population(population: Any, least: int, numbers: int = 0) -> int:
    """A size whose fitness can be ranked in the memory that there is. A searcher keeps `numbers` more for a member."""
    size = whole("population", population, least)
    headroom.ensure(size * (3 + numbers) * 8, f"With population={size:,}, the search", "Lower population.")
    return size


def paired(population: Any) -> int:
    size = as_population(population, 2)
    if size % 2:
        raise UsageError(f"population should be even, because members come in mirrored pairs: try {size + 1}.")
    return size


def count_elites(elite_fraction: Any, candidates: int, noun: str) -> int:
    if positive("elite_fraction", elite_fraction) > 1:
        raise UsageError(f"elite_fraction should be at most 1, not {elite_fraction!r}.")
    elites = math.floor(elite_fraction * candidates + 1e-9)
    if elites < 1:
        raise UsageError(
            f"elite_fraction={elite_fraction} of {candidates} {noun} leaves no elites. Raise it or the population."
        )
    return elites
