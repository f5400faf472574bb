"""What a policy saw, did and had in mind over some episodes, as aligned arrays."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from tropism import storage
from tropism.errors import FormatError, UsageError

_GROUPS = ("observations", "info")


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

    def __post_init__(self) -> None:
        for array in self._arrays().values():
            array.flags.writeable = False

    def __repr__(self) -> str:
        return f"Recording({len(self.lengths)} episodes, {self.lengths.sum()} steps, {self.hidden.shape[2]} units)"

    @property
    def returns(self) -> np.ndarray:
        return np.nansum(self.rewards, axis=1)

    def __getitem__(self, name: str) -> np.ndarray:
        """An array by its name, whether it is a field or in `info`."""
        known = {key: array for key, array in (self.info | self._arrays()).items() if array.ndim > 1}
        if name not in known:
            raise UsageError(f"The recording has no {name!r}. It has {', '.join(known)}.")
        return known[name]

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
            for name in {field.name for field in fields(cls)} & set(arrays):
                array = arrays[name]
                found[name] = (
                    tuple(array.tolist()) if array.dtype.kind == "U" else array if array.ndim else array.item()
                )
            return cls(**found)
        except FormatError:
            raise
        except (ValueError, OSError, EOFError, KeyError, TypeError, BadZipFile) as error:
            raise FormatError(f"{path} is cut short, damaged or not a Tropism recording.") from error
