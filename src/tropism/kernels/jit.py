"""How kernels are compiled: cached on disk, free of the GIL, and the same bits on every call.

Numba notices edits only to a kernel's own file. After changing a kernel that another file calls, run `make clean`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def _compiler(fastmath: set[str] | bool, **extra: bool) -> Callable[[F], F]:
    def compile_lazily(function: F) -> F:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, **extra}
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # neither the install nor the user's cache folder is writable
            return njit(**options)(function)

    return compile_lazily


exact = _compiler(False)
"""IEEE arithmetic, for simulators that must match a reference."""
kernel = _compiler({"contract"})
"""Fused multiply-adds, for networks."""
lean = _compiler({"contract"}, _nrt=False)
"""Also counts no references to arrays, which is half the time of a step on a single row. It cannot allocate."""
reduction = _compiler({"contract", "reassoc"})
"""Also reorders sums so that they vectorise. Only for loops that store nothing: whether a loop that stores takes its
vector form can depend on addresses, and the rounding would then differ between runs."""
