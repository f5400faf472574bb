"""A run's folder, and the one process at a time that writes to it.

The checkpoint is the only source of truth. It records how long the logs were and which policy was best, so that
whatever a killed run wrote after it can be undone.

A name can come to mean another folder, so a run knows its own by the lock file that it holds open there.

The folder holds one whole run whenever the process may die. A run that overwrites another grows in a folder inside it,
until it has a checkpoint. Renaming that folder is the moment at which it takes over. Its files are then moved up, by
the run or, if that has died, by whoever next opens the folder.
"""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from filelock import FileLock, Timeout

from tropism import storage
from tropism.errors import FormatError, RunError, UsageError
from tropism.runs.layout import BEST, CHECKPOINT, CONFIG, EVENTS, LOCK, METRICS, POLICY, SCORE, SNAPSHOTS
from tropism.runs.logs import Logs, users_lines_after, writing

RESCUED = "rescued"
"""The note of a policy that was saved as its run failed, and so is ahead of any checkpoint."""
_UNFINISHED = (".*.partial", ".tmp??????")  # what a kill in mid-write leaves: `storage`'s file, and safetensors' own
_INCOMING = ".incoming"  # the old run is still the folder's
_READY, _MOVING = ".ready", ".moving"  # the new one is: before and after the old one's files have been cleared
_PATIENCE = 10.0  # seconds that a reader waits for a live run to finish moving


@dataclass(frozen=True)
class Claim:
    """A locked folder, in a form that other processes can check too."""

    path: Path
    lock: os.stat_result

    def holds_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(self.lock, (path / LOCK).stat())
        except OSError:
            return False

    def check(self) -> None:
        if not self.holds_at(self.path):
            raise RunError(
                f"{self.path} was moved, deleted or replaced while in use, so nothing more is written under that "
                "name. If it was moved, go on from its new place."
            )


class Folder:
    def __init__(self, path: Path) -> None:
        self._given = Path(os.path.abspath(path.expanduser()))  # noqa: PTH100 (the user's loop may change directory)
        self._path = Path(os.path.realpath(self._given))  # and a link may be pointed elsewhere
        self._lock: FileLock | None = None
        self.claim: Claim | None = None  # while it is locked
        self._left: tuple[int, int] | None = None  # the checkpoint's stamp at the last `release`
        self._logs: Logs | None = None
        self._sizes = (0, 0)  # of the logs, at the last checkpoint
        self._made: list[Path] | None = None  # the directories that `create` made, innermost first
        self.incoming = False  # whether this run has yet to take the place of one that it overwrites

    @property
    def path(self) -> Path:
        """Where to write. A locked folder is followed if it is renamed, and it is an error if it has gone."""
        self._follow()
        if self.claim:
            self.claim.check()
        return self._path / _INCOMING if self.incoming else self._path

    @property
    def name(self) -> Path:
        """What to call it: the name that it was given, for as long as that leads to it."""
        self._follow()
        return self._given if Path(os.path.realpath(self._given)) == self._path else self._path

    def _follow(self) -> None:
        if self.claim and not self.claim.holds_at(self._path):
            for file in psutil.Process().open_files():  # the system knows their present names
                if self.claim.holds_at(place := Path(file.path).parent):
                    self._path, self.claim = place, Claim(place, self.claim.lock)

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            found = (self._path / CHECKPOINT).stat()
            return found.st_size, found.st_mtime_ns
        return None

    def refuse_if_used(self) -> None:
        with self._refusing():
            if self.path.exists() and not self.path.is_dir():
                raise UsageError(f"{self.path} is a file, and a run needs a folder.")
            if found := [name for name in (CONFIG, CHECKPOINT, POLICY, BEST, METRICS) if (self.path / name).exists()]:
                raise UsageError(
                    f"{self.path} already holds a run (it has {found[0]}), and a run is never overwritten "
                    f"unasked. Choose another folder, go on with `tropism resume {self.path}`, or give --overwrite "
                    "(in Python, overwrite=True)."
                )

    def make(self) -> list[Path]:
        """Make the directory if need be, and give those that were missing."""
        with self._refusing():
            missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
        return missing

    def create(self, config: str, overwrite: bool = False) -> None:
        """With `overwrite`, an earlier run that is not live stays until `take_over`. Other files stay for good."""
        missing = self.make()
        self.lock()
        if overwrite and (found := {path.name for path in _run_files(self.path)}):
            if found == {CONFIG}:  # a run has logs from its first moment
                raise UsageError(
                    f"{self.path / CONFIG} is not a run's, so it is not overwritten. Choose another folder."
                )
            shutil.rmtree(self.path / _INCOMING, ignore_errors=True)
            self.incoming = True
            missing = self.make()
        self.refuse_if_used()  # again, now that nobody else can be starting one
        self._made = missing
        storage.write_text(self.path / CONFIG, config)
        self._logs = Logs(self.path, hidden=self.incoming)

    def take_over(self) -> None:
        """Take the overwritten run's place, now that this one has a checkpoint."""
        assert self._logs
        with writing(f"to {self.path}"):
            self._logs.reveal()
            self.incoming, self._made = False, None
            folder = self.path
            for events in folder.glob(f"{EVENTS}*"):  # emptied, since TensorBoard would wait for ever for a deleted one
                (folder / _INCOMING / events.name).touch()
            (folder / _INCOMING).replace(folder / _READY)
            _finish_taking_over(folder)
        self._logs = Logs(self.path, self._sizes)

    def adopt(self, inner: "Folder") -> None:
        """Move a run up from a folder inside this one, in the place of any other. Only this one may be locked."""
        inner.release()
        with writing(f"to {self.path}"):
            inner.path.replace(self.path / _READY)
            _finish_taking_over(self.path)
        inner._given, inner._path, inner._made = self._given, self._path, None

    def discard(self, made: list[Path] | None = None) -> None:
        """Undo `create`, or a `make` that gave `made`, for a run that failed before it had anything to keep."""
        self._made = self._made if made is None else made
        self._follow()
        ours = self.claim and self.claim.holds_at(self._path)
        self.release()
        if ours and self.incoming:
            shutil.rmtree(self.path, ignore_errors=True)
        elif ours and self._made is not None:
            with suppress(OSError):
                for name in (CONFIG, METRICS, EVENTS, LOCK):
                    (self.path / name).unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()

    def lock(self) -> Claim:
        """Take the folder. The system lets go of it when this process ends, however that happens."""
        with self._refusing():
            self._lock = self._lock or FileLock(self._path / LOCK, timeout=0, thread_local=False)
            try:
                self._lock.acquire()
            except Timeout:
                raise UsageError(f"Another run is using {self.path}. Wait for it to end, or stop it.") from None
            self.claim = Claim(self._path, (self._path / LOCK).stat())
            _finish_taking_over(self._path)
        return self.claim

    def release(self) -> None:
        if self._logs:
            self._logs.close()
        if self.claim:
            self._follow()
            self._left = self._stamp()
        if self._lock:
            self._lock.release(force=True)
        self._logs = self._lock = self.claim = None

    def reclaim(self) -> None:
        """Take the folder again after `release`, provided that nobody has trained in it since."""
        if self._logs is None:
            left = self._left
            if not (self.path / CONFIG).is_file():
                raise UsageError(f"The run in {self.path} has been moved or deleted. Use `resume` on its new place.")
            self.lock()
            logged = (self.path / METRICS).stat().st_size if (self.path / METRICS).is_file() else 0
            if self._stamp() != left or logged > self._sizes[0]:
                self.release()
                self._left = left
                raise UsageError(
                    f"The run in {self.path} has gone on elsewhere since, or another has taken its place. "
                    "Continue it with `resume`, from wherever it is now."
                )
            self._logs = Logs(self.path, self._sizes, hidden=self.incoming)

    def log(self, values: Mapping[str, float]) -> None:
        assert self._logs and self.claim
        self._follow()
        self.claim.check()  # now, and not at the next checkpoint
        self._logs.write(values)

    def log_at_checkpoint(self, values: Mapping[str, float]) -> None:
        """Log at the step of the last checkpoint."""
        with self.held():
            assert self._logs
            self.log(values)
            self._sizes = self._logs.sync()

    @contextmanager
    def held(self) -> Iterator[None]:
        """If the folder has been let go of, take it for just this block."""
        released = self._logs is None
        self.reclaim()
        yield
        if released:
            self.release()

    def snapshot(self, steps: int) -> Path:
        with writing(f"to {self.path}"):
            (self.path / SNAPSHOTS).mkdir(exist_ok=True)
        return self.path / SNAPSHOTS / f"{steps:012d}.safetensors"

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        assert self._logs
        sizes, best = self._logs.sync(), self.path / BEST
        kept = {"logs": sizes, "best": np.fromfile(best, np.uint8) if best.is_file() else None}
        storage.save(self.path / CHECKPOINT, "checkpoint", state | {"folder": kept})
        self._sizes = sizes

    def load_checkpoint(self, deferred: str | None) -> dict[str, Any] | None:
        if (self.path / CHECKPOINT).exists():
            return storage.load(self.path / CHECKPOINT, "checkpoint", deferred)
        if (self.path / POLICY).exists() and not self.notes_of(POLICY).get(RESCUED):
            raise UsageError(
                f"{self.path} has a trained policy but no {CHECKPOINT}, so it cannot be resumed. "
                "To train on from that policy, start a new run with init_from."
            )
        return None

    def notes_of(self, name: str) -> dict[str, Any]:
        """Those of one of the folder's policies. Empty if it is missing or damaged."""
        try:
            return storage.load(self.path / name, "policy")["notes"]
        except (FormatError, UsageError):
            return {}

    def rewind(self, checkpoint: dict[str, Any] | None, steps: int, keep_best: bool) -> None:
        """Put the logs, the best policy and the snapshots back as they were at a checkpoint, or at the start."""
        shutil.rmtree(self.path / _INCOMING, ignore_errors=True)
        kept: dict[str, Any] = checkpoint["folder"] if checkpoint else {"logs": (0, 0), "best": None}
        self._sizes = kept["logs"]
        users_own = users_lines_after(self.path, self._sizes[0], steps) if checkpoint else []
        self._logs = Logs(self.path, self._sizes)
        for row in users_own:
            self.log_at_checkpoint(row)
        with writing(f"to {self.path}"):
            if kept["best"] is not None and not keep_best:
                with storage.replacing(self.path / BEST) as partial:
                    partial.write_bytes(kept["best"].tobytes())
            for path in (self.path / SNAPSHOTS).glob("*.safetensors"):
                if path.stem.isdecimal() and int(path.stem) > steps:
                    path.unlink()
            for pattern in _UNFINISHED:
                for path in (*self.path.glob(pattern), *(self.path / SNAPSHOTS).glob(pattern)):
                    path.unlink()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot keep a run in {self.path}: {error.strerror or error}.") from error


def _run_files(folder: Path) -> list[Path]:
    named = [folder / name for name in (CHECKPOINT, POLICY, BEST, METRICS, SCORE, CONFIG)]
    return [*(folder / SNAPSHOTS).glob("*.safetensors"), *folder.glob(f"{EVENTS}*"), *filter(Path.exists, named)]


def _finish_taking_over(folder: Path) -> None:
    """Any part of this can be done again. The caller holds the lock."""
    ready, moving = folder / _READY, folder / _MOVING
    if ready.is_dir():
        for path in _run_files(folder):
            if not (ready / path.relative_to(folder)).exists():
                path.unlink()
        ready.replace(moving)
    if moving.is_dir():
        for path in _run_files(moving):
            (place := folder / path.relative_to(moving)).parent.mkdir(exist_ok=True)
            path.replace(place)
        shutil.rmtree(moving)


def settled(folder: Path) -> Path:
    """For a reader: the same folder, with no run half in it."""
    deadline = time.monotonic() + _PATIENCE
    while any((folder / name).is_dir() for name in (_READY, _MOVING)) and time.monotonic() < deadline:
        with suppress(Timeout), FileLock(folder / LOCK, timeout=0.05):
            _finish_taking_over(folder)
    return folder
