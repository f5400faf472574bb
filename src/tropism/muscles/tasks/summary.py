"""What a task read from its kinematics, in words, for `tropism check`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tropism.muscles.recordings.conditions import joined
from tropism.muscles.recordings.gaps import runs
from tropism.muscles.recordings.kinematics import Trajectory

_MUCH_MISSING = 0.25


def summarise(paths: Mapping[str, Trajectory], options: Any, held_out: Sequence[str], dt: float) -> dict[str, str]:
    """`options` are the task's."""
    sources = [path.source for path in paths.values() if path.source]
    names = _once(name for source in sources for name in source.names)
    facts = {
        "markers": joined(options.markers) + (f", read from {names}" if any(s.names for s in sources) else ""),
        "conditions": joined(
            f"{name} ({dt * (len(path.targets) - 1):.3g} s{', held out' if name in held_out else ''})"
            for name, path in paths.items()
        ),
    }
    if sources:
        scale = f", times a `scale` of {joined(f'{factor:g}' for factor in options.scale)}" if options.scale else ""
        unstated = "not stated" if options.scale else "not stated, so taken as m"
        facts["rate"] = f"{_once(f'{source.rate:.4g}' for source in sources)} Hz, followed at {1 / dt:.4g} Hz"
        facts["unit"] = _once(unit or unstated for source in sources for unit in source.units) + scale
    lows, highs = ([extreme.reduce(path.targets) for path in paths.values()] for extreme in (np.fmin, np.fmax))
    spans = zip("xyz", np.fmin.reduce(np.concatenate(lows)), np.fmax.reduce(np.concatenate(highs)))
    facts["range"] = ", ".join(f"{x} free" if np.isnan(a) else f"{x} {a:.3f} to {b:.3f} m" for x, a, b in spans)
    return facts | {"missing": _gaps({name: _missing(path) for name, path in paths.items()}, dt)}


def warn_of_gaps(paths: Mapping[str, Trajectory]) -> None:
    for name, path in paths.items():
        if (share := _missing(path).mean()) > _MUCH_MISSING:
            warnings.warn(f"{share:.0%} of the targets of condition {name} are missing, and not scored.", stacklevel=1)
            return


def _once(words: Iterable[str]) -> str:
    return joined(dict.fromkeys(words))


def _missing(path: Trajectory) -> np.ndarray:
    """Where a marker lacks an axis that it has at other steps, [T + 1, M]."""
    unknown = np.isnan(path.targets)
    return (unknown & ~unknown.all(axis=0)).any(axis=2)


def _gaps(missing: Mapping[str, np.ndarray], dt: float) -> str:
    found = [
        (b - a, a, name) for name, block in missing.items() for marker in block.T for a, b in runs(marker).T.tolist()
    ]
    if not found:
        return "none"
    steps, start, where = max(found, key=lambda gap: gap[0])
    shares = joined(f"{block.mean():.1%} of {name}" for name, block in missing.items() if block.any())
    return f"{shares}; the longest gap is {dt * steps:.3g} s, from {dt * start:.4g} s of {where}"
