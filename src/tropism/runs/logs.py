"""A run's reports: a line of `metrics.jsonl` and a TensorBoard event for each, or in memory if it has no folder."""

import json
import math
import os
import time
import warnings
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tropism.errors import FormatError, RunError
from tropism.runs.layout import EVENTS, METRICS

_HIDDEN = "events"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A run's reports so far. A last line that is still being written, or that a kill cut short, is left out."""
    path, rows = folder / METRICS, []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else (), 1):
        try:
            rows.append(json.loads(line))
            whole = isinstance(rows[-1]["steps"], int)
        except (ValueError, KeyError, TypeError, RecursionError):
            whole = False
        if not whole:
            raise FormatError(f"{path}, line {number}: this is not a report that Tropism wrote.")
    return _merged(rows)


def _merged(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The reports, each with whatever the user logged at its step. Such a line has no count of episodes."""
    reports: list[dict[str, Any]] = []
    for row in rows:
        if reports and "episodes" not in row and row["steps"] == reports[-1]["steps"]:
            reports[-1] |= row
        else:
            reports.append(row)
    return reports


def users_lines_after(folder: Path, size: int, steps: int) -> list[dict[str, Any]]:
    """What the user logged at a checkpoint's step, after it was saved. A resumed loop would not log that again."""
    found = []
    with suppress(OSError, ValueError, TypeError, KeyError), (folder / METRICS).open("rb") as file:
        file.seek(size)
        for row in map(json.loads, file):
            if "episodes" in row or row["steps"] != steps:
                break
            found.append(row)
    return found


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {what}: {error}. Any earlier checkpoint is intact.") from error


class Logs:
    """Both logs, cut back to `sizes` (what `sync` gave at the checkpoint), so that no report is there twice."""

    def __init__(self, folder: Path, sizes: tuple[int, int] = (0, 0), hidden: bool = False) -> None:
        """While they are `hidden`, TensorBoard does not find the events."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder, self._called, self._event = folder, f"the logs in {folder}", Event
        with writing(self._called):
            path = folder / _HIDDEN if hidden else max(folder.glob(f"{EVENTS}*"), default=folder / EVENTS)
            found = [each.stat().st_size if each.exists() else 0 for each in (folder / METRICS, path)]
            if found[0] < sizes[0]:
                warnings.warn(f"{folder / METRICS} was cut short, and will have a gap.", stacklevel=2)
                sizes = (folder / METRICS).read_bytes().rfind(b"\n") + 1 if found[0] else 0, 0
            if found[1] < sizes[1]:
                sizes = sizes[0], 0
            self._files = self._metrics, self._events = [each.open("ab") for each in (folder / METRICS, path)]
            self._records = RecordWriter(self._events)
            for file, size in zip(self._files, sizes):
                file.truncate(size)
                file.seek(size)
            if sizes[1] == 0:  # the events can always be made again from the metrics
                self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
                start = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
                for _ in range(2):  # at any start but the first that it sees, TensorBoard drops what it had
                    self._records.write(start.SerializeToString())
                for row in read_metrics(folder):
                    self._add_event(row)

    def reveal(self) -> None:
        """Close hidden logs, and name the events so that TensorBoard finds them.

        One that is open reads on from where it was in a file. It starts afresh only in a file with a later name.
        """
        self.close()
        (self._folder / _HIDDEN).replace(self._folder / f"{EVENTS}.{time.time_ns()}")

    def write(self, values: Mapping[str, float]) -> None:
        row = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no NaN
        with writing(self._called):
            self._metrics.write(json.dumps(row).encode() + b"\n")
            self._add_event(row)
            for file in self._files:
                file.flush()

    def _add_event(self, row: Mapping[str, Any]) -> None:
        event = self._event(wall_time=time.time(), step=row["steps"])
        for name, value in row.items():
            if name != "steps":
                event.summary.value.add(tag=name, simple_value=value)
        self._records.write(event.SerializeToString())

    def sync(self) -> tuple[int, int]:
        """Put everything on the disk itself, and give the two files' sizes."""
        with writing(self._called):
            for file in self._files:
                file.flush()
                os.fsync(file.fileno())
        return self._metrics.tell(), self._events.tell()

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # a write has already reported it
                file.close()


class History:
    """Reports in memory. A long run has a million, so each is packed numbers beside a shared tuple of names."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._rows: list[tuple[str, ...]] = []
        self._values = array("d")

    def log(self, values: Mapping[str, float]) -> None:
        names = tuple(values)
        self._rows.append(self._names.setdefault(names, names))
        self._values.extend(values.values())

    def read(self) -> list[dict[str, Any]]:
        """What `read_metrics` would give."""
        values, rows = iter(self._values), []
        for names in self._rows:
            row = {name: value for name, value in zip(names, values) if math.isfinite(value)}
            rows.append(row | {name: int(row[name]) for name in ("steps", "episodes") if name in row})
        return _merged(rows)
