"""What a policy saw, did and had in mind over some episodes, as aligned arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tropism import storage
from tropism.errors import FormatError, UsageError

Window = tuple[float, float | None]
"""A start and a stop, in seconds from the start of an episode (in steps, where a task has no `dt`). None: its end."""

_GROUPS = ("observations", "info", "taps")
_BY_STEP = (*_GROUPS, "inputs", "recurrent", "states", "hidden", "actions", "rewards")


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """Read-only arrays [episode, step, ...], padded past each episode's length with NaN (integers: with 0).

    A step holds an observation, the activity that it caused, the action, and the reward and info that followed.
    """

    conditions: tuple[str, ...]
    """Each episode's condition; where the task has none, the episode's number."""
    seeds: np.ndarray
    lengths: np.ndarray
    observations: Any
    """As the policy got them. For a Dict or Tuple space, a dict of arrays."""
    inputs: np.ndarray
    """The input layer's output, which drives the core."""
    recurrent: np.ndarray
    """W_hh h: what the last state fed each unit; for a GRU or LSTM, each gate in turn."""
    states: np.ndarray
    """The carried state after the step: h, or an LSTM's h and then c."""
    hidden: np.ndarray
    """h as the readout saw it."""
    actions: np.ndarray
    rewards: np.ndarray
    info: dict[str, np.ndarray]
    """Whatever numbers the environment gave at every step. The muscle tasks: position, target, error, activation."""
    dt: float | None
    """Seconds a step, where the environment says."""
    held_out: tuple[str, ...]
    """The conditions that training never drew."""
    greedy: bool
    max_steps: int
    first_step: Any = 0
    """The step of the episodes at which the arrays begin. It is 0 except in a `window`."""
    fitted: tuple[str, ...] = ()
    """The conditions in which training fitted the units to recorded rates."""
    taps: dict[str, np.ndarray] = field(default_factory=dict)
    """What submodules of your own gave, flattened, by their names."""

    def __post_init__(self) -> None:
        for array in self._arrays().values():
            array.flags.writeable = False

    def __repr__(self) -> str:
        return f"Recording({len(self.lengths)} episodes, {self.lengths.sum()} steps, {self.hidden.shape[2]} units)"

    @property
    def returns(self) -> np.ndarray:
        return np.nansum(self.rewards, axis=1)

    def __getitem__(self, name: str) -> np.ndarray:
        """An array by its name, whether it is a field, a tap or in `info`."""
        known = {key: array for key, array in (self.info | self.taps | self._arrays()).items() if array.ndim > 1}
        if name not in known:
            raise UsageError(f"The recording has no {name!r}. It has {', '.join(known)}.")
        return known[name]

    def window(self, start: float, stop: float | None = None) -> "Recording":
        """The steps from `start` up to `stop`, in seconds of the episode (in steps, where there is no `dt`)."""
        return part_of(self, range(len(self.lengths)), steps_in(self, (start, stop)))

    def by_phase(self, name: str, bins: int = 50) -> np.ndarray:
        """An array's mean cycle in each episode, [episode, bin, ...], at the phases 0, 1 / bins, 2 / bins and so on.

        It is NaN at a phase that the episode never reaches.
        """
        if "phase" not in self.info:
            raise UsageError(
                "This movement has no phase. A periodic task reports its cycles completed as info['phase']."
            )
        if not isinstance(bins, int | np.integer) or bins < 1:
            raise UsageError(f"`bins` must be a whole number of at least 1, not {bins!r}.")
        array = self[name]
        cycles = np.full((len(array), bins, math.prod(array.shape[2:])), np.nan)
        for cycle, values, phases, length in zip(cycles, array, self.info["phase"], self.lengths):
            order = np.argsort(phases[:length], kind="stable")
            passed = np.arange(np.ceil(bins * phases[order[0]]), np.floor(bins * phases[order[-1]]) + 1).astype(int)
            visits = np.bincount(passed % bins, minlength=bins)
            for k, column in enumerate(values[order].reshape(length, -1).T):
                sums = np.bincount(passed % bins, np.interp(passed / bins, phases[order], column), minlength=bins)
                cycle[visits > 0, k] = sums[visits > 0] / visits[visits > 0]
        return cycles.reshape(len(array), bins, *array.shape[2:])

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for name, value in vars(self).items():
            if isinstance(value, Mapping):
                arrays |= {f"{name}.{key}": array for key, array in value.items()}
            elif value is not None:
                arrays[name] = np.asarray(value, str if isinstance(value, tuple) else None)
        return arrays

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .npz file that NumPy reads with no pickling. Entries of `info` are named like "info.position"."""
        with storage.replacing(Path(path)) as partial, partial.open("wb") as file:
            np.savez_compressed(file, format=storage.FORMAT, **self._arrays())  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recording":
        if not Path(path).is_file():
            raise UsageError(f"There is no recording at {path}.")
        try:
            with Path(path).open("rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))
            storage.check_format(Path(path), int(arrays["format"]))
            found: dict[str, Any] = {"dt": None}
            for group in _GROUPS:
                found[group] = {key.partition(".")[2]: a for key, a in arrays.items() if key.startswith(f"{group}.")}
            for name in {each.name for each in fields(cls)} & set(arrays):
                array = arrays[name]
                if array.dtype.kind == "U":
                    found[name] = tuple(array.tolist())
                else:
                    found[name] = array if array.ndim else array.item()
            return cls(**found)
        except FormatError:
            raise
        except (ValueError, OSError, EOFError, KeyError, TypeError, BadZipFile) as error:
            raise FormatError(f"{path} is cut short, damaged or not a Tropism recording.") from error


def steps_in(recording: Recording, window: Window) -> slice:
    """Where a window lies along the recording's arrays. Every episode must last into it."""
    dt, unit, first_step = recording.dt or 1, "s" if recording.dt else "steps", recording.first_step or 0
    start, stop = window if isinstance(window, Sequence) and len(window) == 2 else (None, None)
    stop = math.inf if stop is None else stop
    if not (isinstance(start, Real) and isinstance(stop, Real) and 0 <= float(start) < float(stop)):
        raise UsageError(f"A window is (start, stop) in {unit}, with 0 <= start < stop or stop=None, not {window!r}.")
    # The tolerance keeps the step at a time such as 0.14 s, which divides by 0.02 to a little over 7.
    edges = np.ceil(np.array([start, stop], np.float64) / dt - 1e-6) - first_step
    first, last = np.clip(edges, 0, recording.lengths.max()).astype(int).tolist()
    if first >= min(last, recording.lengths.min()):
        raise UsageError(
            f"The window {window!r} holds no step of the shortest episode, which runs from {first_step * dt:g} to "
            f"{(first_step + recording.lengths.min()) * dt:g} {unit}. Give a window within that."
        )
    return slice(first, last)


def part_of(recording: Recording, episodes: Sequence[int], steps: slice) -> Recording:
    """Some steps of some episodes. A part that begins at step 0 can be replayed, and then ends where the part does."""
    rows = list(episodes)
    lengths = np.minimum(recording.lengths[rows], steps.stop) - steps.start

    def cut(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(array) for key, array in value.items()}
        return value[rows, steps.start : steps.start + lengths.max()]

    is_cut_short = steps.stop < recording.lengths[rows].max()
    return replace(
        recording,
        conditions=tuple(recording.conditions[row] for row in rows),
        seeds=recording.seeds[rows],
        lengths=lengths,
        max_steps=recording.first_step + steps.stop if is_cut_short else recording.max_steps,
        first_step=recording.first_step + steps.start,
        **{name: cut(getattr(recording, name)) for name in _BY_STEP},
    )


def by_condition(recording: Recording, array: np.ndarray) -> dict[str, np.ndarray]:
    """The mean of `array` over each condition's episodes, [T, N], for as long as they all last."""
    means = {}
    for name in dict.fromkeys(recording.conditions):
        rows = np.array(recording.conditions) == name
        block = array[rows, : recording.lengths[rows].min()].mean(axis=0, dtype=np.float64)
        means[name] = block.reshape(len(block), math.prod(block.shape[1:]))
    return means
