"""Where demonstrations come from: a Minari dataset or its id, a recording or its file, or a list of episodes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tropism.analysis.recording import Recording
from tropism.errors import UsageError, require
from tropism.experience.demonstrations import Demonstration

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


def read_demonstrations(source: Any) -> list[Demonstration]:
    if isinstance(source, str | os.PathLike):
        source = _named(os.fspath(source))
    if isinstance(source, Recording):
        return [_recorded(source, number, length) for number, length in enumerate(source.lengths)]
    if hasattr(source, "iterate_episodes"):
        source = source.iterate_episodes()
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise UsageError(
            "demonstrations must be a Minari dataset or its id, a Recording or its file, or a list of episodes, each a "
            f"dict with `observations` and `actions`. This is a {type(source).__name__}."
        )
    return [
        {name: getattr(episode, name, None) for name in _FIELDS} if hasattr(episode, "actions") else episode
        for episode in source
    ]


def _named(name: str) -> Any:
    path = Path(name).expanduser()
    if path.suffix.lower() == ".npz" or path.is_file():
        return Recording.load(path)
    minari = require("minari", "minari")
    try:
        return minari.MinariDataset(path / "data") if (path / "data").is_dir() else minari.load_dataset(name)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"demonstrations={name!r} is neither a recording's file nor a Minari dataset on this machine: {error}"
        ) from error


def _recorded(recording: Recording, number: int, length: int) -> Demonstration:
    """A recording does not say how an episode ended, nor what it saw last."""
    seen, steps = recording.observations, (number, slice(length))
    observations = {name: leaf[steps] for name, leaf in seen.items()} if isinstance(seen, dict) else seen[steps]
    return {"observations": observations, "actions": recording.actions[steps], "rewards": recording.rewards[steps]}
