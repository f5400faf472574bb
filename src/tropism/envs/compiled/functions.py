"""A copy of some functions as they are now, with all that they reach: other functions, variables and modules.

Numba calls only what is already jitted, and never looks at a variable twice. Copying lets plain functions call one
another, puts bounds checks in those that were jitted without, and shows when anything has been edited.
"""

import dis
import hashlib
import linecache
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.experimental.jitclass.base import JitClassType
from numba.extending import is_jitted

from tropism.envs.outside import closure_of, names_in, nested_code
from tropism.errors import UsageError

_KNOWN_TO_NUMBA = {"numpy", "numba", "scipy", "math", "cmath", "operator", "random", "heapq"}


def plain(function: Any) -> Any:
    return function.py_func if is_jitted(function) else function


def place(file: str, line: int) -> str:
    """A line of the user's, as a traceback shows it."""
    return f'\n  File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'.rstrip()


def place_of(function: Any) -> str:
    code = plain(function).__code__
    return place(code.co_filename, code.co_firstlineno)


def line_of(instruction: Any) -> int:
    return instruction.positions.lineno


class Copier:
    """Call it on a function. Each function that it copies is passed through `wrap`."""

    def __init__(self, wrap: Callable[[Any], Any] = lambda function: function) -> None:
        self._wrap, self._copies, self._hash = wrap, dict[FunctionType, Any](), hashlib.sha256()
        self.files: set[str] = set()

    @property
    def fingerprint(self) -> str:
        """Differs if any code or value that was copied does. It holds only while the copies are alive."""
        return self._hash.hexdigest()

    def __call__(self, value: Any, attributes: frozenset[str] = frozenset()) -> Any:
        """`attributes` are those that may be wanted of a module."""
        value = plain(value)
        if isinstance(value, FunctionType) and _is_users(value.__module__):
            return self._function(value)
        if isinstance(value, ModuleType) and _is_users(value.__name__):
            module = ModuleType(f"copy of {value.__name__}")  # under its own name it would be pickled as an import
            for name in sorted(attributes & vars(value).keys()):
                self._note(name)
                part = getattr(value, name)
                setattr(module, name, self(part, attributes - {name} if isinstance(part, ModuleType) else attributes))
            return module
        if isinstance(value, JitClassType):
            raise UsageError(
                f"{value.__name__} is a jitclass, whose indexing is not checked and could overwrite other memory. "
                "Make its methods plain functions of arrays."
            )
        if isinstance(value, tuple):
            self._note(type(value), len(value), getattr(value, "_fields", ()))
            return getattr(value, "_make", tuple)([self(item, attributes) for item in value])
        if isinstance(value, np.ndarray):
            self._note(value.dtype, value.shape)
            self._hash.update(value.tobytes())
            return value.copy()
        self._note(type(value), value if isinstance(value, int | float | complex | str | np.generic) else id(value))
        return value

    def _function(self, function: FunctionType) -> Any:
        if function in self._copies:
            self._note("again", list(self._copies).index(function))
            return self._copies[function]
        code = function.__code__
        variables, names = names_in(code)
        attributes = frozenset(names)
        self.files.add(code.co_filename)
        for part in nested_code(code):
            self._note(part.co_filename, part.co_firstlineno, part.co_linetable, part.co_code, part.co_names)
            self._note(part.co_varnames, [item for item in part.co_consts if not isinstance(item, CodeType)])
        # Numba imports a function's module, which a notebook's or a script's may not allow.
        scope = {"__name__": function.__module__ if function.__module__ in sys.modules else __name__}
        cells = {name: CellType() for name in code.co_freevars}
        copy = FunctionType(code, scope, function.__name__, self(function.__defaults__), tuple(cells.values()))
        copy.__kwdefaults__ = {name: self(value) for name, value in (function.__kwdefaults__ or {}).items()} or None
        self._copies[function] = self._wrap(copy)  # before what it calls, which may call it back
        for name in variables:
            if name in function.__globals__:
                self._note(name)
                scope[name] = self(function.__globals__[name], attributes)
        for name, value in closure_of(function).items():  # Numba will name any that has not been assigned yet
            cells[name].cell_contents = self(value, attributes)
        _refuse_global_generators(copy)
        _refuse_unchecked_indexing(code)
        return self._copies[function]

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _KNOWN_TO_NUMBA


@lru_cache(maxsize=1024)
def _refuse_unchecked_indexing(code: CodeType) -> None:
    for owner, read in (pair for part in nested_code(code) for pair in pairwise(dis.get_instructions(part))):
        if (read.opname, read.argval) == ("LOAD_ATTR", "flat") and owner.argval != "params":
            raise UsageError(
                f"{code.co_name}() uses `.flat`, whose bounds Numba does not check. Index the array itself, or its "
                f"`.ravel()`.{place(code.co_filename, line_of(read))}"
            )


@lru_cache(maxsize=1024)
def _reads(code: CodeType) -> list[tuple[str, Any, int]]:
    """Each read of an outside variable: its name, any attribute that is then taken, and the line."""
    return [
        (read.argval, then.argval if then.opname in ("LOAD_ATTR", "LOAD_METHOD") else None, line_of(read))
        for part in nested_code(code)
        for read, then in pairwise(dis.get_instructions(part))
        if read.opname == "LOAD_GLOBAL" or (read.opname == "LOAD_DEREF" and read.argval in code.co_freevars)
    ]


def _refuse_global_generators(function: FunctionType) -> None:
    """Compiled code has generators of its own behind these names, which no seed of ours reaches."""
    code, scope = function.__code__, function.__globals__ | closure_of(function)
    for name, attribute, line in _reads(code):
        value = np.random if scope.get(name) is np and attribute == "random" else scope.get(name)
        home = value.__name__ if isinstance(value, ModuleType) else type(getattr(value, "__self__", None)).__module__
        if home == "random" or home.startswith("numpy.random"):
            raise UsageError(
                f"{function.__name__}() draws from a global generator, so its episodes could not be repeated or "
                f"resumed. Draw from the `rng` that reset and step are given.{place(code.co_filename, line)}"
            )
