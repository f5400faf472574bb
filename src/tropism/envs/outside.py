"""The state that an environment keeps outside itself: module variables, class attributes, defaults and closures.

Copies in one process share it, and a worker has its own. It is found by following the names that the code uses.
"""

import dis
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

Named = tuple[str, Any]

_LIBRARIES = {"gymnasium", "tropism", "numpy", "torch", "scipy", "pandas", "numba", "mujoco", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, Enum)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
# These keep a look at an environment with a large data set under a few milliseconds.
_MOST_VALUES, _MOST_ITEMS, _MOST_NUMBERS = 2000, 64, 4096


def layers(env: Any) -> list[gym.Env]:
    """An environment's wrappers from the outside in, and then the environment."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def vector_layers(env: Any) -> list[Any]:
    """The same for a vector environment, whose wrappers need not be Gymnasium's."""
    return [] if env is None else [env, *vector_layers(vars(env).get("env"))]


def kinds(env: gym.Env) -> list[Named]:
    return [(type(layer).__name__, type(layer)) for layer in layers(env)]


def mentions(classes: list[Named], text: str) -> bool:
    """Whether a method of the classes has `text` as a constant, or names a module's variable that holds it."""
    methods = [f for _, kind in classes for base in kind.__mro__ for f in vars(base).values()]
    for method in (f for f in methods if isinstance(f, FunctionType)):
        values = [*method.__code__.co_consts, *map(method.__globals__.get, method.__code__.co_names)]
        values += [key for value in method.__code__.co_consts if isinstance(value, tuple) for key in value]
        if any(isinstance(value, str) and value == text for value in values):
            return True
    return False


def snapshot(roots: Iterable[Named], numbers: int = _MOST_NUMBERS) -> dict[str, str]:
    """A summary of each value that can be reached from the roots, by a name that its author would know."""
    found: dict[str, str] = {}
    seen: dict[int, Any] = {}  # it holds the values too, so that no id is used twice
    waiting = deque(roots)
    while waiting and len(found) < _MOST_VALUES:
        name, value = waiting.popleft()
        found[name] = found.get(name, "") + _summary(value, numbers)
        if not isinstance(value, _PLAIN) and id(value) not in seen:
            seen[id(value)] = value
            waiting.extend(_parts(name, value))
    return found


def first_change(before: dict[str, str], after: dict[str, str]) -> str | None:
    return next((name for name, summary in after.items() if before.get(name) != summary), None)


def variable_of(name: str) -> str:
    """The `table` of a snapshot's `table[0]`."""
    return name.partition("[")[0]


def _summary(value: Any, numbers: int) -> str:
    if isinstance(value, _PLAIN):
        return repr(value[:_MOST_NUMBERS] if isinstance(value, str | bytes) else value)
    if _is_plain_tensor(value):
        value = value.detach().reshape(-1)[:: value.numel() // numbers + 1].cpu().double().numpy()
    if isinstance(value, np.ndarray | bytearray):
        value = np.asarray(value)
        return f"{value.shape} {zlib.crc32(value.flat[:: value.size // numbers + 1].tobytes())}"
    if isinstance(value, (dict, *_COLLECTIONS)):
        return f"{len(value)} items"
    return f"{value.__qualname__} {id(value)}" if isinstance(value, FunctionType) else type(value).__name__


def _is_plain_tensor(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")  # a worker may never load it
    if not isinstance(value, getattr(torch, "Tensor", ())):
        return False
    tensor: Any = value
    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_complex() or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not unusual


def _parts(name: str, value: Any) -> Iterator[Named]:
    if isinstance(value, dict):
        yield from [(f"{name}[{key!r}]", item) for key, item in list(islice(value.items(), _MOST_ITEMS))]
    elif isinstance(value, _COLLECTIONS):
        yield from [(f"{name}[{index}]", item) for index, item in enumerate(list(islice(value, _MOST_ITEMS)))]
    elif isinstance(value, partial):
        yield from [(name, value.func), (f"{name}'s arguments", value.args), *value.keywords.items()]
    elif isinstance(value, MethodType):
        yield from [(name, value.__func__), (type(value.__self__).__name__, value.__self__)]
    elif isinstance(value, staticmethod | classmethod):
        yield name, value.__func__
    elif type(value).__name__ == "CPUDispatcher":  # a function that Numba has jitted
        yield name, value.py_func
    elif isinstance(value, property):
        yield name, value.fget
    elif isinstance(value, FunctionType):
        yield from _used_by(value) if is_users(value.__module__) else ()
    elif isinstance(value, type):
        for base in (base for base in value.__mro__ if is_users(base.__module__)):
            for key, item in list(vars(base).items()):
                if not key.startswith("__") or isinstance(item, FunctionType):  # pickling adds such names
                    yield f"{base.__name__}.{key}", item
    elif is_users(type(value).__module__) or isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace":
        yield from [(f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
        yield type(value).__name__, type(value)


def _used_by(function: FunctionType) -> Iterator[Named]:
    code = function.__code__
    variables, attributes = names_in(code)
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield f"{function.__name__}'s default {name}", value
    used = [(name, function.__globals__[name]) for name in variables if name in function.__globals__]
    for name, value in (*used, *closure_of(function).items()):
        if not isinstance(value, ModuleType):
            yield name, value
        elif is_users(value.__name__):
            yield from [(f"{name}.{key}", vars(value)[key]) for key in attributes if key in vars(value)]


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The values of the enclosing functions' variables that it uses."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    return values


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The module's variables that some code uses, and all of its names, which include attributes."""
    parts = list(nested_code(code))
    steps = [step for part in parts for step in dis.get_instructions(part)]
    variables = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    return sorted(variables), sorted({name for part in parts for name in part.co_names})


def is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES
