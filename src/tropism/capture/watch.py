"""The Python state behind a recording: every variable that the code which ran could have read.

A replay cannot see Python. So while a function runs, `Watch` follows it from frame to frame, and walks out from each
frame's globals and from the function's own closure, along the attributes that the code names. Comparing what it found
with what is there later takes microseconds.
"""

import functools
import gc
import io
import os
import random
import sys
import threading
import weakref
from array import array as Array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ctypes import Array as CArray
from ctypes import Structure, _SimpleCData
from dis import opmap
from itertools import chain, repeat
from operator import attrgetter, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from numba.core.dispatcher import Dispatcher
from torch import Tensor, nn

from tropism import randomness
from tropism.capture.libraries import TROPISM, is_library, is_library_module, names_in_methods


class Refused(Exception):
    """What a tape cannot hold. The message goes on from "because"."""


_ABSENT = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, range, slice)
_MOST_ITEMS, _MOST_BYTES = 2_000, 2**20  # in a container and in an array. More would cost more to check than to run
_ALWAYS_NAMED = {"forward", "__call__", "__getitem__", "__getattr__", "function"}
_NAMES_ANYTHING = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", "format"}
_MAKE_GENERATORS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom"}
_BOUND = MethodType | BuiltinMethodType | MethodWrapperType | functools.partial | property | staticmethod | classmethod
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_PARTS = ("_modules", "_parameters", "_buffers", "training")
_MODULE_BOOKS = set(vars(nn.Module())) - set(_MODULE_PARTS)
_TENSOR_FLAGS = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_LAYOUT: list[Any] = [Tensor.data_ptr, Tensor.numel, Tensor.stride]
_OUTSIDE_WORLD = {"time", "posix", "nt", "_io"}

_KEEP_STATE = {"logging", "torch.optim.lr_scheduler", "torch.amp.grad_scaler", "queue"}
_thread = threading.local()


def users_line(frame: FrameType | None = None) -> str:
    """Where the innermost of the user's frames is, or else the innermost of Tropism's."""
    frame, ours = frame or sys._getframe(), ""
    while frame is not None and frame.f_code is not Watch.follow.__code__:
        name, place = frame.f_code.co_filename, f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        if not is_library(name):
            if not name.startswith(TROPISM):
                return place
            ours = ours or place
        frame = frame.f_back
    return ours


def is_following() -> bool:
    """Whether this thread is in a call that is being recorded."""
    return getattr(_thread, "following", False)


@contextmanager
def unwatched() -> Iterator[None]:
    """For our own work in the middle of a watched call, such as compiling a kernel."""
    profiler = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(profiler)


class Watch:
    def __init__(self, *roots: Any) -> None:
        self.refusal: str | None = None
        self._names, self._names_anything = set(_ALWAYS_NAMED), False
        self._codes: dict[int, CodeType] = {}
        self._imports = 0  # that are under way
        self._visited: dict[int, Any] = {}
        self._holders: list[tuple[Any, set[str]]] = []  # objects with attributes, and those of them that are watched
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any, str]] = {}  # its holder, key, value and label
        self._containers: list[tuple[Any, list[Any], str]] = []
        self._generators: list[tuple[Any, Any]] = [(each, _state_of(each)) for each in (random, np.random)]
        self._tensors: list[tuple[Tensor, tuple, str]] = []
        self._probes: list[tuple[Callable[[], Any], Any, str]] = []  # each gives a value, which it gave at first
        self._caches: list[Callable[[], None]] = []  # each notes something that the call itself may fill
        self._closed: set[CodeType] = set()  # code whose closure is watched, or is made during the call
        self._probe(torch.get_default_dtype, "the default dtype")
        self._namespaces: dict[int, tuple[type, Any, set[str]]] = {}  # each holder's attributes, and their first names
        for name, hooks in vars(nn.modules.module).items():
            if name.startswith("_global_") and name.endswith("_hooks"):
                self._visit(hooks, "a global hook")
        for root in roots:
            self._visit(root, getattr(root, "__name__", "an argument"))

    def follow(self, call: Callable[[], Any]) -> Any:
        """Make the one call that is watched."""
        profiler, collects = sys.getprofile(), gc.isenabled()
        gc.disable()  # or others' finalisers might run in it, and be taken for part of it
        _thread.following = True
        sys.setprofile(self._on_event)
        try:
            result = call()
        finally:
            _thread.following = False
            if collects:
                gc.enable()
            if hasattr(profiler, "enable"):  # cProfile's is not a function
                profiler.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(profiler)
        if any(_state_of(generator) != state for generator, state in self._generators):
            self.refusal = self.refusal or "it draws random numbers from Python or NumPy"
        return result

    def add(self, tensors: list[Tensor]) -> None:
        """Tensors that were used, whether or not the walk came to them."""
        for tensor in tensors:
            self._visit(tensor, "a tensor")

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load" and event in ("call", "return"):
            self._imports += 1 if event == "call" else -1
        elif self._imports or self.refusal:  # PyTorch imports some of its parts on first use
            return
        elif event == "call":
            if code is nn.Module._call_impl.__code__:
                self._visit(module := frame.f_locals["self"], type(module).__name__)
            elif id(code) not in self._codes:
                self._codes[id(code)] = code
                if not is_library(code.co_filename):
                    self._enter(frame)
                elif frame.f_globals.get("__name__") in _KEEP_STATE and _is_called_by_user(frame):
                    self.refusal = self.refusal or f"it uses {frame.f_globals['__name__']} ({users_line(frame)})"
        elif event == "c_call" and isinstance(getattr(argument, "__self__", None), torch.Generator):
            if argument.__name__ in ("set_state", "manual_seed", "seed") and not _is_lending(frame):
                self.refusal = f"it sets the state of a generator ({users_line(frame)})"
        elif event == "c_call" and not is_library(code.co_filename):
            owner = getattr(argument, "__module__", None) or type(getattr(argument, "__self__", None)).__module__
            if argument is print or owner in _OUTSIDE_WORLD:
                self.refusal = self.refusal or f"it calls {argument.__name__} ({users_line(frame)})"

    def _enter(self, frame: FrameType) -> None:
        """Before some code first runs, note everything more that its names could reach."""
        code = frame.f_code
        is_users = not code.co_filename.startswith(TROPISM)
        names = {*code.co_names, code.co_name} if is_users else set(code.co_names)
        self._widen(names, anything=is_users and bool(names & _NAMES_ANYTHING))
        for name in frame.f_globals.keys() & names if "globals" not in names else list(frame.f_globals):
            self._note(frame.f_globals, name, name)
        if not is_users:
            return
        if names & _MAKE_GENERATORS:
            self.refusal = self.refusal or f"it makes a random generator ({users_line(frame)})"
        if names & {"environ", "getenv"}:
            self._visit(os.environ, "os.environ")
        package = frame.f_globals.get("__package__") or ""
        if opmap["IMPORT_NAME"] in code.co_code[::2]:
            for name in sys.modules.keys() & {package, *names, *(f"{package}.{name}" for name in names)}:
                self._visit(sys.modules[name], name)
        self._closed.update(each for each in code.co_consts if isinstance(each, CodeType))
        if set(code.co_freevars) - {"__class__"} and code not in self._closed:
            for function in gc.get_referrers(code):
                self._visit(function if isinstance(function, FunctionType) else None, code.co_name)

    def _widen(self, names: set[str], anything: bool) -> None:
        if anything or not names <= self._names:
            self._names |= names
            self._names_anything |= anything
            for holder, watched in list(self._holders):
                self._visit_attributes(holder, watched)

    def _probe(self, read: Callable[[], Any], label: str) -> None:
        self._probes.append((read, value := read(), label))
        self._visit(value, label)

    def _note(self, holder: Any, key: str, label: str, descend: bool = True) -> None:
        value = holder.get(key, _ABSENT) if type(holder) in (dict, MappingProxyType) else _attribute(holder, key)
        self._entries.setdefault((id(holder), key), (holder, key, value, label))
        if descend:
            self._visit(value, label)

    def _visit(self, x: Any, label: str) -> None:
        try:
            self._visit_by_kind(x, label)
        except Exception:  # some objects of C libraries raise even when asked for their class
            self.refusal = self.refusal or f"it may read `{label}`, which cannot be watched"

    def _visit_by_kind(self, x: Any, label: str) -> None:
        if type(x) in weakref.ProxyTypes:
            x = x.__reduce_ex__.__self__
        if x is _ABSENT or isinstance(x, (*PLAIN, Dispatcher)) or id(x) in self._visited:
            return
        self._visited[id(x)] = x
        if isinstance(x, Tensor):
            self._visit_tensor(x, label)
        elif isinstance(x, np.ndarray):
            if x.nbytes > _MOST_BYTES or x.dtype == object:
                self.refusal = self.refusal or f"it may read `{label}`, a large array, which should be an argument"
            else:
                self._probe(x.tobytes, label)
        elif isinstance(x, bytearray | Array | CArray | Structure | _SimpleCData):
            self._probe(lambda: bytes(x), label)
        elif isinstance(x, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append((x, _state_of(x)))
        elif isinstance(x, io.IOBase) and (x.closed or x.writable()):
            return  # a write to it is seen as a call
        elif isinstance(x, Iterator):
            self.refusal = self.refusal or f"it may advance the iterator `{label}`"
        elif isinstance(x, FunctionType):
            self._visit_function(x)
        elif isinstance(x, _BOUND):
            for name in ("__self__", "__func__", "func", "args", "keywords", "fget"):
                self._visit(getattr(x, name, None), label)
        elif isinstance(x, weakref.ref | ContextVar):
            self._probe(x if callable(x) else lambda: x.get(None), label)
        elif isinstance(x, attrgetter):
            self._widen(set(), anything=True)
        elif isinstance(x, functools._lru_cache_wrapper):
            if not x.__module__.startswith("tropism."):
                self._caches.append(lambda: self._probe(lambda: x.cache_info().misses, label))
        elif isinstance(x, dict | MappingProxyType | list | tuple | set | frozenset | deque):
            self._visit_items(x, label)
            if getattr(x, "__dict__", None):
                self._hold(x)
        elif not (isinstance(x, ModuleType | type) and is_library_module(getattr(x, "__module__", x.__name__))):
            if isinstance(x, nn.Module):
                self._visit_module(x)
            self._hold(x)

    def _hold(self, x: Any) -> None:
        """Watch those of its attributes that any code names, now or later."""
        self._holders.append((x, watched := set[str]()))
        if not is_library_module(type(x).__module__) and not type(x).__module__.startswith("tropism."):
            self._note(x, "__class__", f"the class of a {type(x).__name__}", descend=False)
        self._visit_attributes(x, watched)

    def _visit_tensor(self, x: Tensor, label: str) -> None:
        with torch._C.DisableTorchFunction():
            flags = _TENSOR_FLAGS(x)
            self._tensors.append((x, (*_layout(x), *flags), label))
        for hooks in flags[1:]:
            self._visit(hooks, f"a hook on {label}")
        if vars(x):
            self._hold(x)

    def _visit_function(self, function: FunctionType) -> None:
        self._closed.add(function.__code__)
        if not (is_library(filename := function.__code__.co_filename) or filename.startswith(TROPISM)):
            self._note(function, "__code__", f"the code of {function.__name__}", descend=False)
            for name in ("__defaults__", "__kwdefaults__"):
                self._note(function, name, f"a default of {function.__name__}")
            self._hold(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._note(cell, "cell_contents", name)

    def _visit_items(self, container: Any, label: str) -> None:
        if len(container) > _MOST_ITEMS:
            self.refusal = self.refusal or f"it may read `{label}`, which has over {_MOST_ITEMS:,} items"
            return
        if not isinstance(container, tuple | frozenset):
            self._containers.append((container, list(_items(container)), label))
        for key, item in container.items() if isinstance(container, dict | MappingProxyType) else enumerate(container):
            self._visit(item, key if isinstance(key, str) else label)

    def _visit_module(self, module: nn.Module) -> None:
        """PyTorch's own code is not followed, so in one of its layers every attribute counts as named."""
        own, kind = vars(module), type(module)
        if is_opaque(module):
            self.refusal = self.refusal or f"its {kind.__name__} is compiled already"
            return
        is_pytorchs = any(is_library_module(base.__module__) for base in kind.__mro__ if base not in nn.Module.__mro__)
        for name in _HOOKS:
            self._visit(own[name], f"a hook on {kind.__name__}")
        for name in own.keys() - _MODULE_BOOKS if is_pytorchs else _MODULE_PARTS:
            self._note(own, name, f"{kind.__name__}.{name}")
        self._note(own, "forward", f"{kind.__name__}.forward")

    def _visit_attributes(self, x: Any, watched: set[str]) -> None:
        kind = x if isinstance(x, type) else type(x)
        has_own = x is not kind and bool(kind.__dictoffset__ or isinstance(x, threading.local))
        has_own = has_own and hasattr(x, "__dict__")  # some of Python's own types keep theirs hidden
        own = vars(x) if has_own else {}
        label = getattr(x, "__name__", "") if isinstance(x, ModuleType | FunctionType) else kind.__name__
        classes = [base for base in kind.__mro__ if not is_library_module(base.__module__)]
        present = {*own, *chain.from_iterable(map(vars, classes))}
        named = (
            {name for name in present if self._is_named(kind, name)} if self._names_anything else present & self._names
        )
        if isinstance(x, ModuleType):  # or a `getattr` would lead from import to import, through every package
            named -= {name for name in named - self._names if isinstance(own.get(name), ModuleType)}
        named |= own.keys() & names_in_methods(kind)
        for name in sorted(named - watched - (_MODULE_BOOKS if isinstance(x, nn.Module) else set())):
            watched.add(name)
            bases = [base for base in classes if name in vars(base)]
            inherited, whole = vars(bases[0])[name] if bases else None, f"{label}.{name}"
            if isinstance(inherited, functools.cached_property):
                self._visit(own.get(name), whole)
                self._caches.append(functools.partial(self._note, own, name, whole))
                continue
            if x is not kind and isinstance(inherited, MemberDescriptorType):
                self._note(x, name, whole)
            elif has_own:  # even if it has no such attribute yet, since one would hide its class's
                self._note(own, name, whole)
            for base in bases if name not in own else ():
                self._note(self._visited.setdefault(-id(base), vars(base)), name, f"{base.__name__}.{name}")
        for holder, attributes in [*([(x, own)] if hasattr(x, "__dict__") else []), *((c, vars(c)) for c in classes)]:
            self._namespaces.setdefault(id(holder), (kind, attributes, set(attributes)))

    def _is_named(self, kind: type, name: str) -> bool:
        """A user's `getattr` may read anything, but is not taken to reach into our own learners."""
        is_ours = kind.__module__.startswith(("tropism.fused", "tropism.gpu", "tropism.learners", "tropism.capture"))
        return name in self._names or (self._names_anything and name[:2] != "__" and not is_ours)

    def finish(self) -> str | None:
        """After the call: what it changed itself, if anything. From now on `changed` compares with the state now."""
        changed = self._first_change()
        for note in self._caches:
            note()
        self._index()
        return changed

    def _index(self) -> None:
        """Lay out what is watched so that it can be compared with no loop in Python."""
        counted = {id(attributes) for _, attributes, _ in self._namespaces.values()}
        by_kind: list[list[Any]] = [[], [], []]
        for entry in self._entries.values():
            if entry[2] is _ABSENT and (entry[1] == "cell_contents" or id(entry[0]) in counted):
                continue  # an empty cell cannot have been read, and a new attribute changes their number
            kind = type(entry[0])
            by_kind[0 if kind is dict else 1 if kind is MappingProxyType else 2].append(entry[:2])
        self._columns = [([holder for holder, _ in each], [key for _, key in each]) for each in by_kind]
        self._empty = [container for container, *_ in self._containers if not container]
        self._full = [each for container, *_ in self._containers if container for each in _views(container)]
        self._sized = [*self._full, *(attributes for _, attributes, _ in self._namespaces.values())]
        self._dense = [tensor for tensor, *_ in self._tensors if tensor.layout == torch.strided]
        self._learning = [x for x in self._dense if x.requires_grad or isinstance(x, nn.Parameter)]
        self._before, self._numbers_before = self._objects(), self._numbers()

    def _objects(self) -> list[Any]:
        dicts, classes, others = self._columns
        absent = repeat(_ABSENT)
        return [
            *map(dict.get, *dicts, absent),
            *map(MappingProxyType.get, *classes, absent),
            *map(getattr, *others, absent),
            *chain.from_iterable(self._full),
            *chain.from_iterable(map(_TENSOR_FLAGS, self._learning)),
        ]

    def _numbers(self) -> list[Any]:
        layouts = chain(*(map(read, self._dense) for read in _LAYOUT))
        has_moved = not all(_same(read(), before) for read, before, _ in self._probes)
        return [has_moved, any(self._empty), *map(len, self._sized), *layouts]

    def changed(self) -> str | None:
        """The name of something that is not as it was. Call it with `DisableTorchFunction`, which is far quicker."""
        with suppress(ValueError):  # a closure's variable has been deleted
            if self._numbers() == self._numbers_before and all(map(is_, self._objects(), self._before)):
                return None
        if (change := self._first_change()) is None:  # a number was set to the value that it had
            self._index()
        return change

    def _first_change(self) -> str | None:
        for holder, key, before, label in self._entries.values():
            now = holder.get(key, _ABSENT) if type(holder) in (dict, MappingProxyType) else _attribute(holder, key)
            if not _same(now, before):
                return label
        for container, before, label in self._containers:
            if len(now := list(_items(container))) != len(before) or not all(map(_same, now, before)):
                return label
        for tensor, before, label in self._tensors:
            if not all(map(_same, (*_layout(tensor), *_TENSOR_FLAGS(tensor)), before)):
                return label
        for kind, attributes, before in self._namespaces.values():
            for name in attributes.keys() - before:
                is_cache = isinstance(getattr(kind, name, None), functools.cached_property)
                if self._is_named(kind, name) and not is_cache:
                    return f"{kind.__name__}.{name}"
        return next((label for read, before, label in self._probes if not _same(read(), before)), None)


def _is_lending(frame: FrameType | None) -> bool:
    """Whether it is `randomness` that is at work, lending its generator's state."""
    frames = [frame, frame and frame.f_back]
    return any(each and each.f_code.co_filename == randomness.__file__ for each in frames)


def is_opaque(module: nn.Module) -> bool:
    """Whether TorchScript or `torch.compile` runs it, so that its code cannot be followed."""
    is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return is_compiled or isinstance(module, torch.jit.ScriptModule)


def _is_called_by_user(frame: FrameType) -> bool:
    """A scheduler wraps its optimiser's step, which is no use of the scheduler."""
    is_own = frame.f_code.co_name != "wrapper"
    return is_own and frame.f_back is not None and not is_library(frame.f_back.f_code.co_filename)


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name, _ABSENT)
    except ValueError:  # an empty cell
        return _ABSENT


def _layout(tensor: Tensor) -> list[str]:
    return [str(read(tensor)) for read in _LAYOUT if tensor.layout == torch.strided]


def _views(container: Any) -> list[Any]:
    return [container.keys(), container.values()] if isinstance(container, dict | MappingProxyType) else [container]


def _items(container: Any) -> Iterator[Any]:
    return chain.from_iterable(_views(container))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and bool(a == b))


def _state_of(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return str(hash(generator.getstate()))
    return str([part.tobytes() if isinstance(part, np.ndarray) else part for part in generator.get_state()])
