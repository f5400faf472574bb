"""Notices a script changing what its environment reads, when training's copies are compiled or in workers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from tropism.envs.outside import Named, snapshot, variable_of
from tropism.errors import UsageError

_MOST_NUMBERS = 1 << 20  # of an array, that a look reads
_REST = 50  # times as long as a look took, before the next
_WATCHING: "WeakSet[StaleCopies]" = WeakSet()


class StaleCopies:
    """Make it when the copies are made, and call `look` before each iteration."""

    def __init__(self, name: str, where: str, roots: list[Named]) -> None:
        self._name, self._where, self._roots = name, where, roots
        self._known, self._due = snapshot(roots, _MOST_NUMBERS), 0.0
        self.own: set[str] = set()  # variables that the environment itself changes, such as a counter
        _WATCHING.add(self)

    def look(self, at_once: bool) -> None:
        """Refuse to go on if anything has changed. Unless it must look `at_once`, it looks only now and then."""
        began = time.perf_counter()
        if began < self._due and not at_once:
            return
        changed = self.changed()
        self._due = began + _REST * (time.perf_counter() - began)
        if changed:
            raise UsageError(
                f"`{changed[0]}` has changed, but training would go on with its old value: its copies of {self._name} "
                f"are in {self._where}. To change an environment during a run, make that an attribute of it, or one "
                "of a compiled environment's params, and call run.set_env. The run has stopped, and lost nothing."
            )

    def changed(self) -> list[str]:
        now = snapshot(self._roots, _MOST_NUMBERS)
        return [name for name in now if self._known.get(name) != now[name] and variable_of(name) not in self.own]

    def close(self) -> None:
        _WATCHING.discard(self)


@contextmanager
def own_changes() -> Iterator[None]:
    """Surrounds Tropism's own use of environments in this process: what they count or cache is no change of plan."""
    before = {watcher: watcher.changed() for watcher in list(_WATCHING)}
    try:
        yield
    finally:
        for watcher, changed in before.items():
            watcher.own.update(variable_of(name) for name in watcher.changed() if name not in changed)
