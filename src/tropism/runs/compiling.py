"""How long each thread has spent on compiling kernels, or on loading them from disk."""

import threading
import time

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


_clock = _Clock()
event.register("numba:compiler_lock", _clock)


def working_time() -> float:
    """A clock like `time.perf_counter`, which stands still while this thread compiles."""
    return time.perf_counter() - _clock.seconds()
