"""How kernels are compiled: cached on disk, free of the GIL, and the same bits on every call.

A kernel's machine code includes every function that it calls, but Numba checks only the kernel's own file before it
loads that code from disk. So each cache file is named for a digest of all the kernels' sources.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

from numba import config, njit
from numba.extending import intrinsic, register_jitable

from tropism.errors import UsageError

if config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise UsageError(
        "NUMBA_DISABLE_JIT is set, but Tropism's kernels exist only as compiled code. Unset it. To step through a "
        "compiled environment's functions, call them yourself, as they are plain Python."
    )

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_PATTERNS = (
    "kernels/*.py",
    "fused/whole_*.py",
    "envs/compiled/program.py",
    "envs/compiled/checks.py",
    "tasks/classic.py",
    "seeding.py",
    "errors.py",
)
SOURCES = sorted(path for pattern in _PATTERNS for path in _PACKAGE.glob(pattern))
"""Every file that holds a kernel, or a function or a constant that one uses. A test checks that none is missing."""
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:12]


def _compiler(fastmath: set[str] | bool, **extra: bool) -> Callable[[F], F]:
    def compile_lazily(function: F) -> F:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath, **extra}
        options["no_cfunc_wrapper"] = True
        named: Any = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        named.__qualname__ = f"{function.__name__}_{_DIGEST}"  # which Numba names the cache files for
        try:
            compiled = njit(cache=True, **options)(named)
        except RuntimeError:  # neither the install nor the user's cache folder is writable
            return njit(**options)(named)
        _forget_other_versions(compiled.stats.cache_path)
        return compiled

    return compile_lazily


def _helper(fastmath: set[str] | bool) -> Callable[[F], F]:
    return register_jitable(error_model="numpy", fastmath=fastmath, _nrt=False, no_cfunc_wrapper=True)


@cache
def _forget_other_versions(folder: str) -> None:
    for path in Path(folder).glob("*.nb[ci]"):
        if _DIGEST not in path.name:
            with suppress(OSError):
                path.unlink()


exact = _compiler(False)
"""IEEE arithmetic, for simulators that must match a reference."""
kernel = _compiler({"contract"})
"""Fused multiply-adds, for networks."""
lean = _compiler({"contract"}, _nrt=False)
"""Also counts no references to arrays, which is half the time of a step on a single row. It cannot allocate."""
addressed = _compiler({"contract"}, _nrt=False, no_cpython_wrapper=True)
"""The same, for a function that is only called by its address. Its wrapper for Python would double the compiling."""
allocating = _compiler({"contract"}, no_cpython_wrapper=True)
"""`addressed`, for one that allocates."""
inlined = _helper({"contract"})
"""The same, for a function that is only compiled into the kernels that call it. From Python, it is plain Python."""
reduction = _helper({"contract", "reassoc"})
"""Also reorders sums so that they vectorise. Only for loops that store nothing: whether a loop that stores takes its
vector form can depend on addresses, and the rounding would then differ between runs."""
exact_lean = _compiler(False, _nrt=False)
exact_addressed = _compiler(False, no_cpython_wrapper=True)
exact_inlined = _helper(False)
"""`lean`, `addressed` (though it may allocate) and `inlined`, with IEEE arithmetic."""

instructions: Callable[[Callable[..., Any]], Any] = intrinsic
"""For a function that writes LLVM's instructions itself. Kernels call it without its first argument."""
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
uncached = njit(error_model="numpy", **_NO_WRAPPERS)
"""For code that includes a user's, which the digest does not cover. It is only called by address."""
