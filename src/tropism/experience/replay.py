"""One replay for every off-policy need. It holds sequences, and a single transition is a sequence of length 1."""

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tropism import fused, headroom, storage
from tropism.errors import RunError, UsageError
from tropism.experience.windows import Windows
from tropism.policy import Inputs, Policy
from tropism.rollout import Rollout
from tropism.spaces import MASK, Obs

# What comes after a row: a stored step; nothing known (a time limit, or the present); or nothing at all.
_UNKNOWN, _STEP, _TERMINAL = range(3)
# Fields that are added when a row first has anything but zero for them: its illegal actions, and its `BeyondRules`.
_FORBIDDEN, _BEYOND = "forbidden", ("extra_reward", "other_ending")
PLACE = "(place)"
"""A leaf that stands for a whole observation, by where it lies in a replay."""


class Finished(NamedTuple):
    """An episode's rewards, and its first and last inputs, [1, 1], each marked as a start."""

    first: Inputs
    last: Inputs
    rewards: np.ndarray
    terminated: bool


class BeyondRules(NamedTuple):
    """For hindsight: what an environment's rules for goals do not explain of some steps, [T, N]."""

    reward: np.ndarray  # float32: what a step earned beyond the rule's answer
    ending: np.ndarray  # bool: it terminated for some other reason than its goal, such as a fall


def least_rows(capacity: int, columns: int, horizon: int) -> int:
    """The rows that `horizon` steps are sure to fill in a replay of `capacity` steps."""
    return -(-min(capacity, horizon) // columns) + 2


class Replay:
    """A ring of rows for each environment. A row is one input to the policy, so each observation is stored once.

    An episode of n steps takes n + 1 rows: the last holds its true final observation. Only the rows that the run
    can reach are allocated. The others would hold zeros, so how many there are changes no result.
    """

    def __init__(self, policy: Policy, capacity: int, columns: int, horizon: int, by_place: bool = False) -> None:
        """`horizon` is the most steps that are expected. `by_place`, its windows have only the leaf `PLACE`."""
        self.by_place = by_place
        capacity = min(capacity, 2**62)  # rows are counted in int64
        self.rows, self.columns = least_rows(capacity, columns, capacity), columns
        leaves = policy.observer.observations.leaves
        self._paths = list(leaves)
        self._masks = {path: table.mask for table in policy.observer.observations.tables for path in table.paths}
        self._optional: dict[str, tuple[tuple[int, ...], type]] = {
            _FORBIDDEN: ((policy.actions.logits,), bool),
            _BEYOND[0]: ((), np.float32),
            _BEYOND[1]: ((), bool),
        }
        fields = {path: (leaf.shape, leaf.dtype) for path, leaf in leaves.items()} | {
            "action": ((policy.actions.size,), np.float32),
            "reward": ((), np.float32),
            "state": ((policy.memory.state_size,), np.float32),
            "age": ((), np.int32),
            "next": ((), np.int8),
        }
        step = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in fields.values())
        self.step_bytes, self._row_bytes = step, columns * step
        self._data = {name: np.zeros((0, columns, *shape), dtype) for name, (shape, dtype) in fields.items()}
        self._cursor = np.zeros(columns, np.int64)  # each column's newest row, counted without wrapping
        self._steps, self._episodes, self._longest = 0, 0, 0  # ever added
        self._reserve(least_rows(capacity, columns, horizon))

    @property
    def _allocated(self) -> int:
        return len(self._data["next"])

    @property
    def size(self) -> int:
        """How many places there are, with rows and columns merged."""
        return self._allocated * self.columns

    @property
    def has_masks(self) -> bool:
        return _FORBIDDEN in self._data

    def _reserve(self, newest: int) -> None:
        """Make room up to the row `newest`, and for one after it, which stays blank and stands for all the rest."""
        needed = min(int(newest) + 2, self.rows)
        if needed <= self._allocated:
            return
        # Episodes of one step take twice the rows. Those never written take only addresses, but growing takes a copy.
        room = headroom.available() // self._row_bytes
        rows = min(self.rows, needed + min(needed, max(room - needed, 0) // 2))
        for name, old in self._data.items():
            try:
                self._data[name] = np.zeros((rows, *old.shape[1:]), old.dtype)
            except MemoryError as error:
                raise RunError(
                    f"There is no memory for a replay of {rows * self._row_bytes / 1e9:,.1f} GB. Any checkpoint is "
                    "intact: free some memory and resume, or start again with a lower replay_size."
                ) from error
            written = old[: self._cursor.max() + 1]
            self._data[name][: len(written)] = written

    @property
    def empty(self) -> bool:
        return not (self._data["next"][: self._cursor.max()] == _STEP).any()

    @property
    def mean_episode_length(self) -> float:
        return self._steps / max(self._episodes, 1)

    def add(self, rollout: Rollout, beyond: BeyondRules | None = None) -> None:
        """Append a rollout. Its first row is the newest one here, which was waiting for its step."""
        live, ended, inputs = rollout.live, rollout.ended, rollout.inputs
        steps = np.arange(len(inputs.starts))[:, None]
        at = self._cursor + np.cumsum(np.pad(live * (1 + ended), ((1, 0), (0, 0))), 0)
        self._reserve(int(at.max()))
        column = np.broadcast_to(np.arange(self.columns), at.shape)
        waiting_age = self._data["age"][self._cursor % self.rows, column[0]]
        ages = steps - np.maximum.accumulate(np.where(inputs.starts, steps, -waiting_age), 0)
        # A rollout may be longer than the ring, and then only its end is kept.
        kept = (np.pad(live, ((0, 1), (0, 0))) | (steps == rollout.last_rows)) & (at > at[-1] - self.rows)
        follows = np.where(steps < rollout.last_rows, _STEP, _UNKNOWN)
        self._write(at[kept], column[kept], inputs.select(kept), rollout.states[kept], ages[kept], follows[kept])
        for name, values in zip(_BEYOND, beyond or ()):  # at the row that each step leads from
            self._write_optional(name, at[:-1][kept[:-1]], column[:-1][kept[:-1]], values[kept[:-1]])

        last = ended & live & (at[:-1] + 1 > at[-1] - self.rows)
        follows = np.where(rollout.ends.terminated[last], _TERMINAL, _UNKNOWN)
        finals = rollout.final_inputs().select(last[ended])
        self._write(at[:-1][last] + 1, column[:-1][last], finals, 0.0, ages[:-1][last] + 1, follows)
        self._cursor = at[-1]
        self._steps += rollout.steps
        self._episodes += int(np.count_nonzero(rollout.starts & live))
        self._longest = max(self._longest, int(ages[:-1].max()) + 1)

    def _write(self, at: np.ndarray, column: np.ndarray, inputs: Inputs, state: Any, age: Any, follows: Any) -> None:
        row = {"action": inputs.last_action, "reward": inputs.last_reward, "state": state, "age": age, "next": follows}
        if MASK in inputs.obs:
            self._write_optional(_FORBIDDEN, at, column, ~inputs.obs[MASK])
        for name, values in (row | {path: inputs.obs[path] for path in self._paths}).items():
            self._data[name][at % self.rows, column] = values

    def _write_optional(self, name: str, at: np.ndarray, column: np.ndarray, values: np.ndarray) -> None:
        if name in self._data or values.any():
            self._field(name)[at % self.rows, column] = values

    def _field(self, name: str) -> np.ndarray:
        """Its array, which is made if it is an optional one that has not been needed before."""
        if name not in self._data:
            shape, dtype = self._optional[name]
            self._data[name] = np.zeros((self._allocated, self.columns, *shape), dtype)
        return self._data[name]

    def abandon_episodes(self) -> None:
        """End the episodes under way as a time limit would, because their environments were lost."""
        self._reserve(int(self._cursor.max()) + 1)
        self._cursor = self._cursor + 1
        self._data["next"][self._cursor % self.rows, np.arange(self.columns)] = _UNKNOWN

    def transitions(self, rng: np.random.Generator, count: int, lookahead: int) -> Windows:
        """Steps drawn uniformly, each followed by up to `lookahead` - 1 more that only lengthen its return."""
        windows = self._windows(*self._draw(rng, count), lookahead)
        windows.trained[1:] = False
        return windows

    def many_transitions(self, rng: np.random.Generator, count: int, lookahead: int, noise: np.ndarray) -> Windows:
        """What `transitions` would give for each of K updates, side by side. After each, noise[k] gets normals."""
        found, follows = np.empty((len(noise), count), np.int64), self._data["next"].reshape(-1)
        fused.draw_steps(rng, follows[: self._span()], _STEP, found, noise.reshape(len(noise), -1))
        windows = self._windows(*self._located(found.ravel()), lookahead)
        windows.trained[1:] = False
        return windows

    def sequences(self, rng: np.random.Generator, count: int, length: int | None, burn_in: int) -> Windows:
        """Windows of `length` steps around steps drawn uniformly, or whole episodes if `length` is None.

        A window that opens in mid-episode has a stale state, so `burn_in` untrained steps come first.
        """
        drawn, column = self._draw(rng, count)
        burn_in = min(burn_in, self._longest)
        earliest = np.maximum(drawn - self._data["age"][drawn % self.rows, column], self._oldest()[column])
        if length is None:
            first, length = earliest, self._longest
        else:
            first = np.maximum(drawn - rng.integers(min(length, 2**62), size=count) - burn_in, earliest)
        windows = self._windows(first, column, burn_in + length)
        warm_up = np.where(windows.inputs.starts[0], 0, np.minimum(burn_in, drawn - first))
        windows.trained[np.arange(len(windows.trained))[:, None] < warm_up] = False
        return windows

    def later(self, rng: np.random.Generator, windows: Windows, paths: Iterable[str]) -> Obs:
        """For each window, leaves of an observation drawn evenly from the rest of its first trained step's episode."""
        row, column = self._located(windows.places)
        row = row + windows.trained.argmax(0)
        ages = self._data["age"]
        # Bisect for the episode's last row. Each row until then is one step older, and no row beyond it is.
        age, known = ages[row % self.rows, column], np.ones(len(row), np.int64)
        most = np.minimum(self._cursor[column] - row, self._longest)
        while (known < most).any():
            middle = (known + most + 1) // 2
            within = ages[(row + middle) % self.rows, column] == age + middle
            known, most = np.where(within, middle, known), np.where(within, most, middle - 1)
        drawn = (row + rng.integers(1, known + 1)) % self.rows
        return {path: self._data[path][drawn, column] for path in paths}

    def beyond_rules(self, windows: Windows) -> BeyondRules:
        """What was added with the windows' steps, and zeros for their padding."""
        (t, n), (row, column) = np.nonzero(windows.valid), self._located(windows.places)
        beyond = BeyondRules(np.zeros(windows.valid.shape, np.float32), np.zeros_like(windows.valid))
        for name, values in zip(_BEYOND, beyond):
            if name in self._data:
                values[t, n] = self._data[name][(row[n] + t) % self.rows, column[n]]
        return beyond

    def last_episodes(self, columns: np.ndarray) -> Iterator[Finished]:
        """Each column's latest episode that has ended, where the replay still holds all of it."""
        ages = self._data["age"]
        for column in columns:
            last = int(self._cursor[column] - ages[self._cursor[column] % self.rows, column]) - 1
            first = last - int(ages[last % self.rows, column])
            if self._oldest()[column] <= first < last:
                places = np.array([[first], [last]]) % self.rows * self.columns + column
                ends = self._inputs(self.observations(places), places, np.ones((2, 1), bool))
                rewards = self._data["reward"][np.arange(first + 1, last + 1) % self.rows, column]
                terminated = self._data["next"][last % self.rows, column] == _TERMINAL
                yield Finished(ends.select(np.s_[:1]), ends.select(np.s_[1:]), rewards, terminated)

    def observations(self, places: np.ndarray) -> Obs:
        obs = {path: self._gather(path, places) for path in self._paths}
        return obs | {MASK: ~self._gather(_FORBIDDEN, places)} if self.has_masks else obs

    def observed(self, windows: Windows) -> Windows:
        """With their observations, if they have only the places of those."""
        if not self.by_place:
            return windows
        return windows._replace(inputs=windows.inputs._replace(obs=self.observations(windows.inputs.obs[PLACE])))

    def written_since(self, cursor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places that may have changed since an earlier cursor, each once, and the present cursor."""
        first = np.maximum(cursor, self._oldest())
        counts = self._cursor - first + 1
        rows = np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)
        return rows % self.rows * self.columns + np.repeat(np.arange(self.columns), counts), self._cursor.copy()

    def _oldest(self) -> np.ndarray:
        return np.maximum(self._cursor - self.rows + 1, 0)

    def _draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns that a stored step follows. About half of all rows are such, at the least."""
        follows, found = self._data["next"].reshape(-1), np.zeros(0, np.int64)
        while len(found) < count:
            tried = rng.integers(self._span(), size=2 * count)
            found = np.concatenate([found, tried[follows[tried] == _STEP]])
        return self._located(found[:count])

    def _span(self) -> int:
        """How many places have been written, with rows and columns merged."""
        return min(int(self._cursor.max()), self.rows) * self.columns

    def _located(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their rows, counted without wrapping, and their columns."""
        row, column = np.divmod(places, self.columns)
        return self._cursor[column] - (self._cursor[column] - row) % self.rows, column

    def _gather(self, name: str, places: np.ndarray) -> np.ndarray:
        array = self._data[name]
        return array.reshape(len(array) * self.columns, *array.shape[2:]).take(places, 0)

    def _inputs(self, obs: Obs, places: np.ndarray, starts: np.ndarray) -> Inputs:
        return Inputs(obs, starts, self._gather("action", places), self._gather("reward", places))

    def _windows(self, first: np.ndarray, column: np.ndarray, steps: int) -> Windows:
        rows = first + np.arange(min(steps, self._longest) + 1)[:, None]  # no window outlasts its episode
        places = np.minimum(rows % self.rows, self._allocated - 1) * self.columns + column
        follows = self._gather("next", places)
        valid = np.logical_and.accumulate(follows[:-1] == _STEP, 0)
        steps = int(np.count_nonzero(valid.any(1)))
        places, valid, terminated = places[: steps + 1], valid[:steps], follows[1 : steps + 1] == _TERMINAL
        for t in range(steps):  # padding repeats the last real row, since a blank one may be outside the space
            np.copyto(places[t + 1], places[t], where=~valid[t])
        ages, state = self._gather("age", places), self._gather("state", places[0])
        starts = np.zeros(ages.shape, bool)
        starts[0] = ages[0] == 0
        inputs = self._inputs({PLACE: places} if self.by_place else self.observations(places), places, starts)
        return Windows(inputs, state, ages, valid, valid.copy(), terminated & valid, places[0])

    def checksum(self) -> int:
        """Of all that it holds. Demonstrations are not saved with a run, and are known again by this."""
        total, filled = 0, self._cursor.max()
        for name in sorted(self._data.keys() - {"state", *_BEYOND}):
            values = self._data[name][:filled]
            if name in self._masks:  # without the padding, which may grow
                values = values[self._data[self._masks[name]][:filled]]
            total = zlib.crc32(values.data, total)
        return total

    def refuse_other(self, checksum: int) -> None:
        if checksum != self.checksum():
            raise UsageError("These are not the demonstrations that the run was started with. Give it the same again.")

    def state(self) -> dict[str, Any]:
        data = {name: array[: self._cursor.max() + 1] for name, array in self._data.items()}
        counts = self._steps, self._episodes, self._longest
        return {"rows": self.rows, "data": data, "cursor": self._cursor, "counts": counts}

    def restore(self, state: dict[str, Any]) -> None:
        if (state["rows"], len(state["cursor"])) != (self.rows, self.columns):
            raise UsageError("replay_size and num_envs cannot change when a run is resumed.")
        if min(state["cursor"].max() + 2, self.rows) > self._allocated:  # let go first, or both would be held
            self._data = {name: array[:0].copy() for name, array in self._data.items()}
            self._reserve(state["cursor"].max())
        for name, saved in state["data"].items():
            target = self._field(name)[: len(saved)]
            if name in self._masks and saved.shape[2] < target.shape[2]:  # `max_items` has grown
                storage.fill(narrower := np.empty(saved.shape, target.dtype), saved)
                target[:, :, : saved.shape[2]] = narrower
            else:
                storage.fill(target, saved)
        self._cursor = state["cursor"].copy()
        self._steps, self._episodes, self._longest = state["counts"]
