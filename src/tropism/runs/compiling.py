"""When a thread compiles kernels, and how long it has spent on that or on loading them from disk."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba.core import event


class _Clock(event.Listener):
    """Numba tells every listener of every thread's events, so each thread keeps its own count here."""

    def __init__(self) -> None:
        self._thread = threading.local()

    def seconds(self) -> float:
        return getattr(self._thread, "seconds", 0.0)

    def on_start(self, _: event.Event) -> None:
        self._thread.starts = [*getattr(self._thread, "starts", ()), time.perf_counter()]

    def on_end(self, _: event.Event) -> None:
        if starts := getattr(self._thread, "starts", None):
            began = starts.pop()
            if not starts:  # the lock is re-entered for each kernel that a kernel calls
                self._thread.seconds = self.seconds() + time.perf_counter() - began


class _Notice(event.Listener):
    def __init__(self) -> None:
        self.thread = threading.local()

    def on_start(self, found: event.Event) -> None:
        say = getattr(self.thread, "say", None)
        if say and found.data["dispatcher"].py_func.__module__.startswith("tropism."):
            self.thread.say = None
            say()

    def on_end(self, _: event.Event) -> None:
        """There is nothing to add."""


_clock, _notice = _Clock(), _Notice()
event.register("numba:compile", _notice)
event.register("numba:compiler_lock", _clock)


def working_time() -> float:
    """A clock like `time.perf_counter`, which stands still while this thread compiles."""
    return time.perf_counter() - _clock.seconds()


@contextmanager
def announced(say: Callable[[], None]) -> Iterator[None]:
    """Call `say` when this thread first has to compile one of Tropism's kernels, and not merely load it."""
    _notice.thread.say = say
    try:
        yield
    finally:
        _notice.thread.say = None
