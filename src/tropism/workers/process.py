"""A worker process that holds one object and calls its methods on request.

It is a fresh interpreter, not a fork or a `multiprocessing` child: it inherits no threads, never imports the user's
script again, and loads only the modules that its object needs.
"""

import ctypes
import faulthandler
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, Any

import cloudpickle

from tropism.errors import RunError, UsageError
from tropism.workers.failures import Failure, without_our_frames

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
START_SECONDS = 120.0
"""The least time that a worker is given to import its modules and build its object."""
_SPIN_SECONDS = 2e-3  # covers a small policy's turn or a batch's step: waking a sleeper costs as much as a MuJoCo step
_LOST_SECONDS = 1e-3  # giving way for this long means that other work has taken the core
_REST_SECONDS = 0.5  # without spinning, once that keeps happening
_CLOSE_SECONDS = 3.0
_HEADER = 8  # bytes that give a message's length
_LAUNCH = "import sys; sys.path[:] = sys.argv[5:]; from tropism.workers.process import serve; serve(*sys.argv[1:5])"


def pack(build: object) -> bytes:
    """Pickle what a worker is to build, lambdas and classes from `__main__` included."""
    try:
        return cloudpickle.dumps(build)
    except Exception as error:
        raise UsageError(
            f"The environment cannot be sent to a worker ({error}). Open files, locks and connections inside the "
            "function that makes it, or use backend='sync'."
        ) from error


class _Channel:
    """Pickled messages over a socket. The two ends take turns, so only one is ever in flight."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._poll = end, select.poll()
        self._poll.register(end, select.POLLIN)
        self._losses, self._rest_until = 0.0, 0.0  # a fading count of the spins that lost the core

    def ready(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1000))

    def spin(self) -> bool:
        """Wait briefly for a message without sleeping, giving way to anything else that wants the core.

        On a busy machine, giving way costs a whole time slice, whereas a sleeper is woken at once. So there it rests.
        """
        began = now = time.perf_counter()
        if now < self._rest_until:
            return False
        self._losses *= 0.95
        while not self._poll.poll(0):
            if now > began + _SPIN_SECONDS:
                return False
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _LOST_SECONDS:
                self._losses += 1
                if self._losses > 2:
                    self._rest_until = now + _REST_SECONDS
                return False
        return True

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(len(body).to_bytes(_HEADER) + body)

    def receive(self) -> Any:
        data = bytearray()
        while len(data) < _HEADER + int.from_bytes(data[:_HEADER]):
            if not (part := self.socket.recv(1 << 16)):
                raise ConnectionError
            data += part
        return pickle.loads(data[_HEADER:])


class Worker:
    """Starts building at once. Call `started` before the first `send`, and `receive` after each."""

    def __init__(self, build: Callable[[], Any], name: str, timeout: float, files: Sequence[int] = ()) -> None:
        """`files` are descriptors that stay open in the worker, under the same numbers."""
        if os.name != "posix":
            raise UsageError("Worker processes need Linux or macOS. Use backend='sync'.")
        self.name, self.timeout = name, timeout
        self._report = tempfile.TemporaryFile()  # noqa: SIM115 (closed by _stop). It carries the request, then any crash
        self._report.write(pack(build))
        self._report.seek(0)
        ours, theirs = socket.socketpair()
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = theirs.fileno(), self._report.fileno(), os.getpid(), int(on_main_thread)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, *map(str, (*numbers, *sys.path))],
                stdin=subprocess.DEVNULL,
                env=os.environ | ONE_THREAD,
                pass_fds=(*numbers[:2], *files),
                process_group=0,  # out of Ctrl-C's reach, so that the run can finish its iteration and save
            )
        self._channel, self._busy = _Channel(ours), True
        self._stop = weakref.finalize(self, _stop, self.process, ours, self._report)

    def started(self) -> None:
        self.wait(max(self.timeout, START_SECONDS))

    def send(self, method: str, *args: Any) -> None:
        self._busy = True
        try:
            self._channel.send((method, args))
        except OSError:
            raise self._died() from None

    def receive(self) -> Any:
        return self.wait(self.timeout, spin=True)

    def fileno(self) -> int:
        """For `select`: it is readable once `receive` would not wait."""
        return self._channel.socket.fileno()

    def dismiss(self) -> None:
        """Have it leave, without waiting. An idle worker closes its object first."""
        if self._busy:
            self.process.kill()
        _hang_up(self._channel.socket)

    def close(self) -> None:
        self.dismiss()
        self._stop()

    def wait(self, timeout: float, spin: bool = False) -> Any:
        """As `receive`, for long work: it has its own time-out, and sleeps at once so as to leave the core free."""
        left = timeout  # counted in slices, so that a run that was suspended does not blame its workers
        while not ((spin and self._channel.spin()) or self._channel.ready(min(left, 1.0))):
            if self.process.poll() is not None:
                raise self._died()
            if (left := left - 1.0) <= 0:
                raise self._hung(timeout)
        try:
            reply = self._channel.receive()
        except OSError:
            raise self._died() from None
        self._busy = False
        if isinstance(reply, Failure):
            raise reply.error(self.name)
        return reply

    def _died(self) -> RunError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_CLOSE_SECONDS)
        status = self.process.returncode or 0
        fate = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
        hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        return RunError(f"{self.name} {fate or f'exited with status {status}'}.{hint}{self._stack()}")

    def _hung(self, timeout: float) -> RunError:
        self.process.send_signal(signal.SIGUSR1)  # it writes its stack, and then dies of the signal
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)
        return RunError(
            f"{self.name} has hung: it was silent for {timeout:g} s. If it is only slow, raise worker_timeout."
            + self._stack()
        )

    def _stack(self) -> str:
        lines = os.pread(self._report.fileno(), 1 << 16, 0).decode(errors="replace").splitlines()
        frames = without_our_frames([line for line in lines if line.startswith('  File "')])
        return "\nIts traceback, most recent call last:\n" + "\n".join(reversed(frames)) if frames else ""


def call_in_worker(function: Callable[[], Any], name: str, timeout: float) -> Any:
    """What `function` returns in a worker of its own."""
    with closing(Worker(partial(SimpleNamespace, call=function), name, timeout)) as worker:
        worker.started()
        worker.send("call")
        return worker.receive()


def _hang_up(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _stop(process: subprocess.Popen, end: socket.socket, report: IO[bytes]) -> None:
    _hang_up(end)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLOSE_SECONDS)
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)  # its own group, so any simulator that it launched goes too
    process.wait()
    end.close()
    report.close()


def serve(channel_fd: str, report_fd: str, parent: str, parent_on_main_thread: str) -> None:
    """The worker's whole life."""
    channel = _Channel(socket.socket(fileno=int(channel_fd)))
    with open(int(report_fd), "rb+", closefd=False) as report:
        request = report.read()
        report.seek(0)
        report.truncate()
    faulthandler.enable(int(report_fd), all_threads=False)
    faulthandler.register(signal.SIGUSR1, int(report_fd), all_threads=False, chain=True)
    # A scheduler or a closing terminal signals every process, and the run has yet to save.
    for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interrupt, lambda *_: None)
    _follow(int(parent), parent_on_main_thread == "1")
    warnings.filterwarnings("ignore", ".*Overriding environment")  # a recipe registers ids before their modules do
    held: Any = None
    reply: Any = None
    try:
        held = pickle.loads(request)()
    except BaseException as error:
        reply = Failure.of(error)
    with suppress(OSError):  # the other end has closed
        while True:
            channel.send(reply)
            channel.spin()
            method, args = channel.receive()
            try:
                reply = getattr(held, method)(*args)
            except BaseException as error:
                reply = Failure.of(error)
    if hasattr(held, "close"):
        held.close()


def _follow(parent: int, parent_on_main_thread: bool) -> None:
    """Die with the parent, even in the middle of a step that never ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux" and parent_on_main_thread:  # this needs no GIL, but fires when the starting thread ends
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, int(signal.SIGKILL))
