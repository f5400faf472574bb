"""Runs as read back from their folders, finished or not, and grouped where they differ only by seed."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tropism import storage
from tropism.errors import FormatError, UsageError
from tropism.runs.config import Config
from tropism.runs.folder import settled
from tropism.runs.layout import CONFIG, METRICS, SCORE
from tropism.runs.logs import read_metrics
from tropism.runs.plan import MOVABLE
from tropism.runs.saved import refuse_lone_policy


@dataclass(frozen=True)
class Score:
    """A finished run's mean return on episodes that training never saw."""

    mean_return: float
    episodes: int
    steps: int

    def write(self, folder: Path) -> None:
        storage.write_text(folder / SCORE, json.dumps({"format": storage.FORMAT, **asdict(self)}) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Score | None":
        path = folder / SCORE
        if not path.is_file():
            return None
        try:
            found = json.loads(path.read_bytes())
            version = found["format"]
            score = cls(float(found["mean_return"]), int(found["episodes"]), int(found["steps"]))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise FormatError(f"{path} is not a score that Tropism wrote. Delete it to score the run again.") from error
        storage.check_format(path, version)
        return score


def recipe(config: Config) -> dict[str, Any]:
    """What a run was asked to learn and how: all but its seed, and the settings that belong to a machine."""
    settings = {name: value for name, value in config.settings if name not in ("seed", *MOVABLE)}
    backend = "envpool" if config.settings.backend == "envpool" else "auto"  # the others all give the same task
    return {"algo": config.algo, "env": config.env, **settings, "backend": backend}


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The names that two recipes both have, with other values, as a phrase. Empty if there are none."""
    changed = [name for name in before if name in now and before[name] != now[name]]
    return ", ".join(f"{name}={before[name]!r} (now {now[name]!r})" for name in changed)


class Result:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, Config.read(folder / CONFIG)
        rows = read_metrics(folder)
        names = dict.fromkeys(["steps", "train_seconds", *(name for row in rows for name in row)])
        try:  # a column for each metric, with NaN where a report lacks it
            self.columns = {name: np.array([float(row.get(name, np.nan)) for row in rows]) for name in names}
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"{folder / METRICS} holds something that is not a number: {error}.") from error
        self.steps, self.seconds = int(self.latest("steps") or 0), self.latest("train_seconds") or 0.0
        score = Score.read(folder)
        self.score = score if score and score.steps == self.steps else None  # not if it has trained on since

    def series(self, metric: str, against: str) -> np.ndarray:
        """The reports that have both, as [2, N]: `against`, then `metric`."""
        if metric not in self.columns:
            return np.zeros((2, 0))
        points = np.stack([self.columns[against], self.columns[metric]])
        return points[:, np.isfinite(points).all(0)]

    def latest(self, metric: str) -> float | None:
        values = self.series(metric, "steps")[1]
        return float(values[-1]) if len(values) else None

    @property
    def finished(self) -> bool:
        settings, evaluated = self.config.settings, self.latest("eval_return")
        reached = settings.stop_at is not None and evaluated is not None and evaluated >= settings.stop_at
        return reached or self.steps >= settings.steps


@dataclass(frozen=True)
class RunGroup:
    """Runs with one recipe."""

    name: str
    runs: list[Result]

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @cached_property
    def scores(self) -> np.ndarray:
        return np.array([run.score.mean_return for run in self.runs if run.score])


def gather(paths: Iterable[Path]) -> list[RunGroup]:
    """The runs in or under some folders. A run that repeats a seed is no new sample, so it starts another group."""
    folders: dict[Path, None] = {}
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"There is no folder at {path}.")
        if not (found := list(_runs_under(path.resolve()))):
            refuse_lone_policy(path)
            raise UsageError(f"There is no run in or under {path}: a run's folder has {CONFIG} and {METRICS}.")
        folders |= dict.fromkeys(found)
    kinds: dict[str, list[list[Result]]] = defaultdict(list)
    for run in map(Result, folders):
        alike, seed = kinds[repr((recipe(run.config), run.config.objects))], run.config.settings.seed
        home = next((runs for runs in alike if all(other.config.settings.seed != seed for other in runs)), None)
        alike.append([run]) if home is None else home.append(run)
    groups = [runs for alike in kinds.values() for runs in alike]
    return [RunGroup(name, runs) for name, runs in zip(_names(groups), groups)]


def _runs_under(path: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(path):
        if CONFIG in files and METRICS in files:
            inner.clear()
            yield settled(Path(folder))
        inner[:] = sorted((name for name in inner if not name.startswith(".")), key=_naturally)


def _naturally(name: str) -> str:
    """A key that sorts seed-2 before seed-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _names(groups: Sequence[list[Result]]) -> list[str]:
    """A group is called after the folder that holds it and nothing else, with as much of the path as tells it apart."""
    places = []
    for runs in groups:
        first, others = runs[0].folder, [run.folder for group in groups if group is not runs for run in group]
        common = Path(os.path.commonpath([run.folder.parent for run in runs]))
        seeded = len(runs) > 1 or re.fullmatch(r"seed-\d+", first.name)
        if seeded and not any(other.is_relative_to(common) for other in others):
            places.append(common.parts)
        else:
            places.append((*first.parent.parts, first.name + (f" and {len(runs) - 1} more" if runs[1:] else "")))
    depth = next(n for n in range(1, max(map(len, places)) + 1) if len({p[-n:] for p in places}) == len(set(places)))
    return ["/".join(place[-depth:]) for place in places]
