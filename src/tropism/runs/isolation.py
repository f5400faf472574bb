"""Keeping a run and the program around it from affecting one another: random state, threads and signals."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tropism.errors import UsageError
from tropism.threads import limited


def find_device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device={name!r} is not available here: {str(error).splitlines()[0]}") from error


class Sandbox:
    """A private copy of PyTorch's global generators, which initialisation and dropout draw from."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        kinds = dict.fromkeys(["cpu", device.type])
        self.states = {kind: torch.Generator(kind).manual_seed(seed).get_state() for kind in kinds}

    @contextmanager
    def entered(self, threads: int) -> Iterator[None]:
        outside = self._swap(self.states)
        try:
            with limited(threads), torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            self.states = self._swap(outside)

    def _swap(self, states: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        before = {"cpu": torch.get_rng_state()}
        torch.set_rng_state(states["cpu"])
        if (kind := self._device.type) != "cpu":
            module = torch.get_device_module(self._device)
            before[kind] = module.get_rng_state(self._device)
            module.set_rng_state(states[kind], self._device)
        return before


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
