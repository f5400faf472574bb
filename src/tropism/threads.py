"""Thread counts that suit the network and the machine, and never leak into the user's process."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from threadpoolctl import ThreadpoolController

from tropism.headroom import cgroups

if TYPE_CHECKING:
    from torch import nn

A = TypeVar("A")
B = TypeVar("B")

_LARGE = 200_000  # parameters; below this a second PyTorch thread costs more than it gives
_WORTH_A_THREAD = 4_000_000  # rows times parameters; below this, waking a thread takes longer than it saves


def cores() -> int:
    """The cores that this process may use: no more than a container's quota pays for."""
    return max(1, math.floor(min(_visible_cores(), _quota()) + 0.5))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _quota() -> float:
    """The tightest CPU quota, in cores, of this process's control group and those around it."""
    least = math.inf
    for version, group in cgroups("cpu"):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such group, or no limit
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            least = min(least, quota / period) if quota > 0 else least
    return least


def choose_threads(policy: "nn.Module") -> int:
    """PyTorch threads: one for a small network, and up to eight for a large or convolutional one."""
    large = sum(p.numel() for p in policy.parameters()) > _LARGE or any(p.ndim > 3 for p in policy.parameters())
    return min(cores(), 8) if large else 1


def worth_a_thread(threads: int | None, rows: int, network: "nn.Module") -> bool:
    """Whether a minibatch through a network takes long enough to hand half of it to a second thread."""
    # A lookup's table is left out, since a row reads little of it.
    parameters = sum(p.numel() for name, p in network.named_parameters() if not name.endswith(".table"))
    return (threads or cores()) > 1 and rows * parameters > _WORTH_A_THREAD


@cache
def _libraries(**kind: str) -> list[Any]:
    return ThreadpoolController().select(**kind).lib_controllers


class _OneBlasThread:
    """NumPy's BLAS has one count for the whole process. The first run to enter sets it, and the last puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._before = threading.Lock(), 0, list[int]()

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside == 1:
                self._before = [library.get_num_threads() for library in _libraries(internal_api="openblas")]
                self._set([1] * len(self._before))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._inside == 0:
                self._set(self._before)

    def _set(self, counts: list[int]) -> None:
        for library, count in zip(_libraries(internal_api="openblas"), counts):
            library.set_num_threads(count)


_one_blas_thread = _OneBlasThread()


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Give PyTorch `threads` threads here, and NumPy's BLAS one, so that its idle threads do not spin beside ours."""
    import torch  # not above, because environment workers use this module and never load PyTorch

    with ExitStack() as stack:
        if (before := torch.get_num_threads()) != threads:
            torch.set_num_threads(threads)
            stack.callback(torch.set_num_threads, before)
        stack.enter_context(_one_blas_thread)
        if threads > 1:
            _stop_spinning(stack)
        yield


def _stop_spinning(stack: ExitStack) -> None:
    """Until `stack` closes, have PyTorch's threads sleep while they wait for work or for one another.

    A spinning thread burns the very time slice that its partner or an environment's worker needs. Beside other work,
    training is then ten times slower.
    """
    # GNU OpenMP reads its wait policy only as it loads, but stops spinning when it has more threads than cores. So an
    # idle team of that many is kept, which lasts as long as the thread that leads it.
    leader = stack.enter_context(ThreadPoolExecutor(1, "tropism"))
    for runtime in _gnu_openmp():
        nothing = ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p)
        leader.submit(runtime.GOMP_parallel, nothing, None, _visible_cores() + 1, 0).result()
    # LLVM's and Intel's, which conda's builds use, spin for a "block time" of 200 ms unless told otherwise.
    for runtime in _llvm_openmp():
        stack.callback(runtime.kmp_set_blocktime, runtime.kmp_get_blocktime())
        runtime.kmp_set_blocktime(0)


@cache
def _llvm_openmp() -> list[ctypes.CDLL]:
    return [ctypes.CDLL(library.filepath) for prefix in ("libomp", "libiomp") for library in _libraries(prefix=prefix)]


@cache
def _gnu_openmp() -> list[ctypes.CDLL]:
    """Also ends a thread's team before it forks, since the child would wait for ever on threads that it lacks."""
    runtimes = [ctypes.CDLL(library.filepath) for library in _libraries(prefix="libgomp")]
    for runtime in runtimes:
        if hasattr(runtime, "omp_pause_resource_all"):
            os.register_at_fork(before=lambda runtime=runtime: runtime.omp_pause_resource_all(1))  # type: ignore[misc]
    return runtimes


class ThreadPair:
    """Runs two independent pieces of kernel work, on two threads if `parallel`. The results are the same either way."""

    def __init__(self, parallel: bool) -> None:
        self.parallel = parallel
        self._helper = ThreadPoolExecutor(1, "tropism") if parallel else None

    def __call__(self, first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
        if self._helper is None:
            return first(), second()
        pending = self._helper.submit(second)
        result = first()
        return result, second() if pending.cancel() else pending.result()  # on a busy machine it may not have begun

    def close(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
            self._helper = None
