"""The one interface that every backend implements.

A batch has numbered environments, and never resets by itself: `step` returns an episode's true last
observation, and the caller then resets it with a seed of its choosing. Every array returned is the caller's own.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, Protocol

import numpy as np

from tropism.errors import UsageError
from tropism.spaces import Obs, Observations

EPISODE_METRICS = "episode_metrics"
"""A task may put a dict of numbers under this key of an episode's last `info`, and the run logs their means."""
SUCCESS_KEYS = ("is_success", "success", "solved")


class Step(NamedTuple):
    """What N stepped environments gave back."""

    obs: Obs  # [N, ...]
    reward: np.ndarray  # float64 [N]
    terminated: np.ndarray  # bool [N]
    truncated: np.ndarray  # bool [N]; false wherever `terminated` is true
    metrics: dict[int, dict[str, float]]  # for rows whose episode ended with metrics to report
    idle: np.ndarray | None = None
    """bool [N], for vector environments that spend a whole step on resetting. Such a row is no transition: it is
    marked truncated, with no reward, and the `reset` that follows gives the new episode's first observation."""

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


class Batch(Protocol):
    size: int
    independent: bool
    """Whether environments honour their seeds and can be stepped apart, as exact resume and evolution need."""

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        """Start an episode in each of `env_indices` (ascending, int64 [N]) and give its observation, [N, ...]."""

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None) -> Step:
        """Step `env_indices` (ascending; None for all) with members of the action space, [N, *shape]."""

    def close(self) -> None: ...


class SideBySide(Batch, Protocol):
    """A batch that other processes or threads step."""

    side_by_side: int
    """How many environments can be stepping at once."""

    def step(
        self, actions: np.ndarray, env_indices: np.ndarray | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Step:
        """It calls `meanwhile` while they step."""


class Changeable(Batch, Protocol):
    def set_env(self, values: Mapping[str, Any], env_indices: np.ndarray | None = None) -> None:
        """Set their attributes. Only a journal names `env_indices`, and only of an `independent` batch."""


Watch = Callable[[Callable[[], dict[str, str]]], Callable[[], None]]
"""Given a way to look at the state that a batch's copies could share, gives what the batch calls before each step."""


def unwatched(look: Callable[[], dict[str, str]]) -> Callable[[], None]:
    return lambda: None


def episode_metrics(info: Mapping[str, Any]) -> dict[str, float]:
    """What an episode's last `info` reports: the task's own metrics, and any of the usual flags of success."""
    found = {key: info[key] for key in SUCCESS_KEYS if key in info} | dict(info.get(EPISODE_METRICS, {}))
    numbers = {str(name): np.asarray(value) for name, value in found.items()}
    return {name: float(x.item()) for name, x in numbers.items() if x.size == 1 and x.dtype.kind in "biuf"}


def flatten_exactly(observations: Observations, obs: Any, batch: tuple[int, ...] = (), with_sets: bool = True) -> Obs:
    """Refuses an observation that would be rounded or wrapped on its way into its space's dtype."""
    flat = observations.flatten(obs, batch) if with_sets else observations.flatten_plain(obs, batch)
    for path, kept in flat.items():
        if kept.dtype.kind == "f":  # it rounds only the last digits, and an overflow is caught as infinity
            continue
        if path not in observations.plain:  # padding has checked it
            continue
        given = np.asarray(reduce(getitem, observations.routes[path], obs))
        if given.dtype != kept.dtype and (lost := given.ravel() != kept.ravel()).any():
            raise UsageError(
                f"The observation at {path} has the value {given.ravel()[lost][0]}, which its space's dtype, "
                f"{kept.dtype}, cannot hold: it would become {kept.ravel()[lost][0]}. Give the space a dtype that "
                "holds it, such as float32, or convert the observation yourself."
            )
    return flat
