"""Notices a script changing what its environment reads, when training's copies are in workers and cannot follow."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from tropism.envs.outside import Named, first_change, snapshot

_REST = 50  # times as long as a look took, before the next


class StaleCopies:
    """Make it when the workers start, and call `look` once an iteration."""

    def __init__(self, name: str, backend: str, roots: list[Named]) -> None:
        self._name, self._backend, self._roots = name, backend, roots
        self._known, self._due = snapshot(roots), 0.0
        _WATCHING.add(self)

    def look(self, at_once: bool = False) -> None:
        began = time.perf_counter()
        if self not in _WATCHING or (began < self._due and not at_once):
            return
        changed = first_change(self._known, snapshot(self._roots))
        self._due = began + _REST * (time.perf_counter() - began)
        if changed:
            self.close()
            warnings.warn(
                f"`{changed}` has changed, but training does not follow it: its copies of {self._name} are in other "
                f'processes (backend="{self._backend}"), and only evaluation\'s are in this one. To change an '
                'environment from your script during a run, call run.set_env, or pass backend="sync".',
                stacklevel=1,
            )

    def accept(self) -> None:
        self._known = snapshot(self._roots)

    def close(self) -> None:
        _WATCHING.discard(self)


_WATCHING: WeakSet[StaleCopies] = WeakSet()


@contextmanager
def own_changes() -> Iterator[None]:
    """Surrounds Tropism's own use of environments in this process: what they count or cache is no change of plan."""
    for watcher in list(_WATCHING):
        watcher.look(at_once=True)
    try:
        yield
    finally:
        for watcher in list(_WATCHING):
            watcher.accept()
