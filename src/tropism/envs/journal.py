"""Exact resume for environments that cannot be copied: record each episode's seed and actions, and play them again.

Copying a MuJoCo or Box2D environment silently loses the episode, whereas a replay can be checked.
"""

import zlib
from typing import Any, Protocol, cast

import numpy as np

from tropism.envs.batch import Batch, Step
from tropism.spaces import Obs

LONGEST_EPISODE = 100_000
"""Steps recorded in one episode. Past it, memory stays flat and that episode cannot be resumed."""
_UNSTARTED = -1


class Resumable(Batch, Protocol):
    def state(self) -> dict[str, Any]:
        """A tree for `storage.save`."""

    def restore(self, state: dict[str, Any]) -> bool:
        """Go back to a saved state. False if that cannot be done exactly: then reset every slot."""


def resumable(batch: Batch) -> Resumable:
    """The batch itself if it can save its state, and otherwise a journal of it."""
    return cast(Resumable, batch) if hasattr(batch, "restore") else Journal(batch)


class Journal:
    """A batch that remembers how each slot's current episode has gone."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.size, self.independent = batch, batch.size, batch.independent
        self._all = np.arange(self.size)
        self._seeds = np.full(self.size, _UNSTARTED)
        self._lengths = np.zeros(self.size, np.int64)
        self._returns = np.zeros(self.size)
        self._latest: Obs = {}  # [size, ...]
        self._actions = np.zeros((self.size, 0))  # [size, room, *shape], grown as episodes need it

    def reset(self, slots: np.ndarray, seeds: np.ndarray) -> Obs:
        obs = self.batch.reset(slots, seeds)
        if self.independent:
            self._seeds[slots], self._lengths[slots], self._returns[slots] = seeds, 0, 0.0
            self._latest = self._latest or {k: np.zeros((self.size, *v.shape[1:]), v.dtype) for k, v in obs.items()}
            self._see(slots, obs)
        return obs

    def step(self, actions: np.ndarray, slots: np.ndarray | None = None) -> Step:
        step = self.batch.step(actions, slots)
        if self.independent and len(actions):
            rows = slice(None) if slots is None else slots
            times = np.minimum(self._lengths[rows], LONGEST_EPISODE - 1)
            if times.max() >= self._actions.shape[1]:
                self._grow(actions)
            self._actions[self._all[rows], times] = actions
            self._lengths[rows] += 1
            self._returns[rows] += step.reward
            self._see(rows, step.obs)
        return step

    def catch_up(
        self, actions: np.ndarray, seeds: np.ndarray, lengths: np.ndarray, returns: np.ndarray, obs: Obs
    ) -> None:
        """Record `actions` [T, size, *shape] that workers took by themselves. The rest is where that left each slot."""
        while self._actions.shape[1] < min(max(lengths.max(), 1), LONGEST_EPISODE):
            self._grow(actions[0])
        times = lengths + np.arange(-len(actions), 0)[:, None]  # [T, size]; negative in an episode that is over
        steps, slots = np.nonzero((times >= 0) & (times < LONGEST_EPISODE))
        self._actions[slots, times[steps, slots]] = actions[steps, slots]
        self._seeds[:], self._lengths[:], self._returns[:] = seeds, lengths, returns
        self._see(slice(None), obs)

    def state(self, slots: np.ndarray | None = None) -> dict[str, Any]:
        """The record of every slot, or of some, which a smaller batch can then restore."""
        slots = self._all if slots is None else slots
        lengths = self._lengths[slots]
        if not self.independent or lengths.max() > LONGEST_EPISODE:
            return {}
        actions = self._actions[slots, : lengths.max()]
        actions[np.arange(actions.shape[1]) >= lengths[:, None]] = 0  # left by earlier episodes
        return {"seeds": self._seeds[slots], "lengths": lengths, "actions": actions, "hash": self._hash(slots)}

    def restore(self, state: dict[str, Any]) -> bool:
        if not self.independent or len(state.get("seeds", ())) != self.size:
            return False
        seeds, lengths = state["seeds"], state["lengths"]
        started = np.flatnonzero(seeds != _UNSTARTED)
        if len(started):
            self.reset(started, seeds[started])
        for time in range(lengths.max()):
            slots = np.flatnonzero(lengths > time)
            step = self.step(state["actions"][slots, time], slots)
            if ((step.terminated | step.truncated) & (lengths[slots] > time + 1)).any():
                return False
        return self._hash(self._all) == state["hash"]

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

    def _hash(self, slots: np.ndarray) -> int:
        """A checksum of each episode's return so far and its latest observation."""
        started = slots[self._seeds[slots] != _UNSTARTED]
        total = zlib.crc32(self._returns[started].tobytes())
        for _, value in sorted(self._latest.items()):
            total = zlib.crc32(value[started].tobytes(), total)
        return total
