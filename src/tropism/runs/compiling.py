"""When a thread compiles kernels, and how long it has spent on that or on loading them from disk."""

import sys
import threading
import time
from contextlib import AbstractContextManager, nullcontext

from numba.core import event

from tropism.runs.console import Forgiving


class _Clock(event.Listener, threading.local):
    """Numba tells every listener of every thread's events, so each thread keeps its own count here."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._starts: list[float] = []  # the lock is re-entered for each kernel that a kernel calls

    def on_start(self, _: event.Event) -> None:
        self._starts.append(time.perf_counter())

    def on_end(self, _: event.Event) -> None:
        if self._starts:
            began = self._starts.pop()
            if not self._starts:
                self.seconds += time.perf_counter() - began


_clock = _Clock()
event.register("numba:compiler_lock", _clock)


def working_time() -> float:
    """A clock like `time.perf_counter`, which stands still while this thread compiles."""
    return time.perf_counter() - _clock.seconds


class CompilingNotice(event.Listener):
    """Says once, if it is `wanted`, that one of Tropism's kernels has to be compiled, and not merely loaded."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted

    def listening(self) -> AbstractContextManager:
        """A block in which the calling thread's compiling is noticed."""
        self._thread = threading.get_ident()
        return event.install_listener("numba:compile", self) if self._wanted else nullcontext()

    def on_start(self, found: event.Event) -> None:
        is_awaited = self._wanted and threading.get_ident() == self._thread
        if is_awaited and found.data["dispatcher"].py_func.__module__.startswith("tropism."):
            self._wanted = False
            text = "Compiling kernels for this machine. Later runs will reuse them."
            print(text, file=Forgiving(sys.stdout), flush=True)

    def on_end(self, _: event.Event) -> None:
        """There is nothing to add."""
