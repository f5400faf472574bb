"""The `tropism` command in a process of its own, forked so that it need not import PyTorch again."""

import ctypes
import gc
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryFile

import psutil

import tropism
from benchmarks.drills.tasks import FAULT
from tropism.cli.main import main

PATIENCE = 120.0
"""Seconds after which a drill gives up waiting, and fails."""


def adopt_orphans() -> None:
    """Have any process that outlives its parent become a child of this one, where it can be counted. Linux only."""
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1)


def leftovers() -> list[psutil.Process]:
    """The processes that a command left running for ten seconds after its end. They are then killed."""
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=10)
    for process in alive:
        process.kill()
    return alive


class Command:
    def __init__(self, *words: object, fault: str = "", largest_file: int | None = None, stdout: int = 0) -> None:
        """`stdout` is a descriptor to print to, in place of the log."""
        self.status: int | None = None
        self._log = TemporaryFile()  # noqa: SIM115 (lives as long as the command)
        sys.stdout.flush()
        self._began, self.pid = time.monotonic(), os.fork()
        if self.pid == 0:
            gc.freeze()  # the parent's garbage is the parent's to collect
            status = 70
            try:
                for stream in (1, 2):
                    os.dup2(self._log.fileno(), stream)
                if stdout:
                    os.dup2(stdout, 1)
                signal.signal(signal.SIGHUP, signal.SIG_DFL)  # or drills under `nohup` would ignore their hang-up
                os.environ[FAULT] = fault
                if largest_file:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
                status = main([str(word) for word in words])
                sys.stdout.flush()
            finally:
                os._exit(status)

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    @property
    def running(self) -> bool:
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status, self.seconds = os.waitstatus_to_exitcode(ended[1]), time.monotonic() - self._began
        return self.status is None

    def until(self, condition: Callable[[], object]) -> "Command":
        """Wait until something is true, or the command has ended."""
        while self.running and not condition():
            if time.monotonic() - self._began > PATIENCE:
                os.kill(self.pid, signal.SIGKILL)
                raise AssertionError(f"The command was still running after {PATIENCE:g} s:\n{self.output}")
            time.sleep(0.002)
        return self

    def wait(self) -> "Command":
        return self.until(lambda: False)

    def send(self, number: int) -> "Command":
        if self.running:
            os.kill(self.pid, number)
        return self.wait()

    def expect(self, status: int, *phrases: str) -> "Command":
        """Wait for the end, and check the exit status, the message, and that no frame of Tropism's is shown."""
        output = self.wait().output
        assert self.status == status, f"exit status {self.status}, not {status}:\n{output}"
        assert all(phrase in output for phrase in phrases), f"{phrases} not all in:\n{output}"
        assert f'File "{tropism.__path__[0]}' not in output, f"our own traceback:\n{output}"
        return self
