"""Exact resume for environments that cannot be copied: record each episode's seed and actions, and play them again.

Copying a MuJoCo or Box2D environment silently loses the episode, whereas a replay can be checked.
"""

import zlib
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tropism.envs.batch import Batch, Changeable, Step
from tropism.envs.changes import Attributes, Values
from tropism.spaces import Obs

LONGEST_EPISODE = 100_000
"""Steps recorded in one episode. Past it, memory stays flat and that episode cannot be resumed."""
_UNSTARTED = _EARLIER = -1


class _Change(NamedTuple):
    """A call of `set_env`."""

    values: dict[str, Any]
    times: np.ndarray  # [size]: the step of each environment's present episode, or `_EARLIER` than its reset


class Resumable(Changeable, Protocol):
    def state(self) -> dict[str, Any]:
        """A tree for `storage.save`."""

    def restore(self, state: dict[str, Any]) -> bool:
        """Go back to a saved state. False if that cannot be done exactly: then reset every environment."""


def resumable(batch: Batch) -> Resumable:
    """The batch itself if it can save its state, and otherwise a journal of it."""
    return cast(Resumable, batch) if hasattr(batch, "restore") else Journal(batch)


class Journal:
    """A batch that remembers how each environment's current episode has gone."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.size, self.independent = batch, batch.size, batch.independent
        self._all = np.arange(self.size)
        self._seeds = np.full(self.size, _UNSTARTED)
        self._lengths = np.zeros(self.size, np.int64)
        self._returns = np.zeros(self.size)
        self._latest: Obs = {}  # [size, ...]
        self._actions = np.zeros((self.size, 0))  # [size, room, *shape], grown as episodes need it
        self._changes: list[_Change] = []

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Obs:
        obs = self.batch.reset(env_indices, seeds)
        if self.independent:
            self._seeds[env_indices], self._lengths[env_indices], self._returns[env_indices] = seeds, 0, 0.0
            self._begun(env_indices)
            self._latest = self._latest or {k: np.zeros((self.size, *v.shape[1:]), v.dtype) for k, v in obs.items()}
            self._see(env_indices, obs)
        return obs

    def step(self, actions: np.ndarray, env_indices: np.ndarray | None = None, *meanwhile: Any) -> Step:
        step = self.batch.step(actions, env_indices, *meanwhile)
        if self.independent and len(actions):
            rows = slice(None) if env_indices is None else env_indices
            times = np.minimum(self._lengths[rows], LONGEST_EPISODE - 1)
            if times.max() >= self._actions.shape[1]:
                self._grow(actions)
            self._actions[self._all[rows], times] = actions
            self._lengths[rows] += 1
            self._returns[rows] += step.reward
            self._see(rows, step.obs)
        return step

    def set_env(self, values: Values, env_indices: np.ndarray | None = None) -> None:
        """Of every environment. A replay must make the change at the same step of each episode."""
        cast(Changeable, self.batch).set_env(values)
        if self.independent:
            self._changes.append(_Change(dict(values), np.where(self._seeds == _UNSTARTED, _EARLIER, self._lengths)))

    def get_env(self, names: Collection[str], with_plain: bool = False) -> list[Attributes]:
        return cast(Any, self.batch).get_env(names, with_plain)

    def _begun(self, env_indices: np.ndarray) -> None:
        """Note new episodes. Changes that came before every present episode need only their latest values."""
        changes = self._changes
        for change in changes:
            change.times[env_indices] = _EARLIER
        while len(changes) > 1 and changes[1].times.max() == _EARLIER:
            changes[:2] = [_Change(changes[0].values | changes[1].values, changes[1].times)]

    def catch_up(
        self, actions: np.ndarray, seeds: np.ndarray, lengths: np.ndarray, returns: np.ndarray, obs: Obs
    ) -> None:
        """Record `actions` [T, size, *shape] that workers took alone. The rest is where that left each environment."""
        while self._actions.shape[1] < min(max(lengths.max(), 1), LONGEST_EPISODE):
            self._grow(actions[0])
        times = lengths + np.arange(-len(actions), 0)[:, None]  # [T, size]; negative in an episode that is over
        steps, env_indices = np.nonzero((times >= 0) & (times < LONGEST_EPISODE))
        self._actions[env_indices, times[steps, env_indices]] = actions[steps, env_indices]
        self._seeds[:], self._lengths[:], self._returns[:] = seeds, lengths, returns
        self._begun(lengths < len(actions))
        self._see(slice(None), obs)

    def state(self, env_indices: np.ndarray | None = None) -> dict[str, Any]:
        """The record of every environment, or of some, which a smaller batch can then restore."""
        env_indices = self._all if env_indices is None else env_indices
        lengths = self._lengths[env_indices]
        if not self.independent or lengths.max() > LONGEST_EPISODE:
            return {}
        actions = self._actions[env_indices, : lengths.max()]
        actions[np.arange(actions.shape[1]) >= lengths[:, None]] = 0  # left by earlier episodes
        return {
            "seeds": self._seeds[env_indices],
            "lengths": lengths,
            "actions": actions,
            "hash": self._hash(env_indices),
            "changes": [(change.values, change.times[env_indices]) for change in self._changes],
        }

    def restore(self, state: dict[str, Any]) -> bool:
        if not self.independent or len(state.get("seeds", ())) != self.size:
            return False
        seeds, lengths = state["seeds"], state["lengths"]
        changes = [_Change(values, times.copy()) for values, times in state["changes"]]
        started = np.flatnonzero(seeds != _UNSTARTED)
        self._repeat(changes, _EARLIER)
        if len(started):
            self.reset(started, seeds[started])
        for time in range(lengths.max()):
            self._repeat(changes, time)
            env_indices = np.flatnonzero(lengths > time)
            step = self.step(state["actions"][env_indices, time], env_indices)
            if (step.ended & (lengths[env_indices] > time + 1)).any():
                return False
        self._repeat(changes, lengths.max())
        self._changes = changes
        return self._hash(self._all) == state["hash"]

    def _repeat(self, changes: list[_Change], time: int) -> None:
        for values, times in changes:
            if len(env_indices := np.flatnonzero(times == time)):
                cast(Changeable, self.batch).set_env(values, env_indices)

    def close(self) -> None:
        self.batch.close()

    def _see(self, rows: np.ndarray | slice, obs: Obs) -> None:
        for key, value in obs.items():
            self._latest[key][rows] = value

    def _grow(self, like: np.ndarray) -> None:
        room = self._actions.shape[1]
        grown = np.zeros((self.size, min(max(2 * room, 64), LONGEST_EPISODE), *like.shape[1:]), like.dtype)
        if room:
            grown[:, :room] = self._actions
        self._actions = grown

    def _hash(self, env_indices: np.ndarray) -> int:
        """A checksum of each episode's return so far and its latest observation."""
        started = env_indices[self._seeds[env_indices] != _UNSTARTED]
        total = zlib.crc32(self._returns[started].tobytes())
        for _, value in sorted(self._latest.items()):
            total = zlib.crc32(value[started].tobytes(), total)
        return total
