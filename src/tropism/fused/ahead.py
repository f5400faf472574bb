"""On a machine's first run, a second process compiles what learning needs while this one compiles what acting needs."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from numba.core import event

from tropism.errors import TropismError
from tropism.threads import cores
from tropism.workers.process import START_SECONDS, Worker


class Ahead:
    """Starts `rehearse` unless `kernel` is compiled already. If that fails, this process compiles it all as usual."""

    def __init__(self, kernel: Any, rehearse: Callable[[], None], threads: int | None) -> None:
        self._worker: Worker | None = None
        folder = kernel.stats.cache_path
        if kernel.signatures or not folder or (threads or cores()) < 2:
            return
        if not any(Path(folder).glob(f"*.{kernel.py_func.__qualname__}-*.nbi")):
            with suppress(TropismError):
                self._worker = Worker(rehearse, "The compiling worker", START_SECONDS)

    def wait(self) -> None:
        """The wait counts as time spent on compiling."""
        if worker := self._worker:
            self._worker = None
            with event.trigger_event("numba:compiler_lock"), suppress(TropismError), closing(worker):
                worker.started()
