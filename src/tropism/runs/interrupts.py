"""Putting off a signal until a run can save."""

import signal
import sys
import threading
import time
from typing import Any


class Interrupts:
    """While entered, SIGINT and SIGTERM only set `pending`. Ctrl-C a second time interrupts at once."""

    _SIGNALS = (signal.SIGINT, signal.SIGTERM)
    _ECHO_SECONDS = 0.5  # launchers often pass on a signal that the terminal has already sent to the whole group

    def __init__(self) -> None:
        self.pending = False
        self._since = 0.0
        self._outer: list[dict[int, Any]] = []

    def __enter__(self) -> None:
        ours = not self._outer and threading.current_thread() is threading.main_thread()
        self._outer.append({number: signal.signal(number, self._note) for number in self._SIGNALS} if ours else {})

    def __exit__(self, *_: object) -> None:
        for number, handler in self._outer.pop().items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def deliver(self) -> None:
        """Raise the interrupt that was put off, if there is one."""
        if self.pending:
            self.pending = False
            raise KeyboardInterrupt

    def _note(self, number: int, _: object) -> None:
        if not self.pending:
            self.pending, self._since = True, time.monotonic()
            if number == signal.SIGINT and sys.stderr.isatty():
                print("\nFinishing this iteration. Press Ctrl-C again to leave without saving.", file=sys.stderr)
        elif number == signal.SIGINT and time.monotonic() - self._since > self._ECHO_SECONDS:
            raise KeyboardInterrupt
