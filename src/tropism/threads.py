"""Thread counts that suit the network and never leak into the user's process."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from threadpoolctl import ThreadpoolController

if TYPE_CHECKING:
    from torch import nn

A = TypeVar("A")
B = TypeVar("B")

_LARGE = 200_000  # parameters; below this a second PyTorch thread costs more than it gives
_WORTH_A_THREAD = 4_000_000  # rows times parameters; below this, waking a thread takes longer than it saves


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_threads(policy: "nn.Module") -> int:
    """PyTorch threads: one for a small network, and up to eight for a large or convolutional one."""
    large = sum(p.numel() for p in policy.parameters()) > _LARGE or any(p.ndim > 3 for p in policy.parameters())
    return min(cores(), 8) if large else 1


def worth_a_thread(threads: int | None, rows: int, network: "nn.Module") -> bool:
    """Whether a minibatch through a network takes long enough to hand half of it to a second thread."""
    return (threads or cores()) > 1 and rows * sum(p.numel() for p in network.parameters()) > _WORTH_A_THREAD


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(internal_api="openblas").lib_controllers


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Give PyTorch `threads` threads, and NumPy's BLAS one, so that its idle threads do not spin beside ours."""
    import torch  # not above, because environment workers use this module and never load PyTorch

    libraries = _blas_libraries()
    before, blas_before = torch.get_num_threads(), [library.get_num_threads() for library in libraries]
    if before != threads:
        torch.set_num_threads(threads)
    for library in libraries:
        library.set_num_threads(1)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)
        for library, count in zip(libraries, blas_before):
            library.set_num_threads(count)


class Pair:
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
