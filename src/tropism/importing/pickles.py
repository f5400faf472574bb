"""Reads a pickle as data. Nothing that it names is imported or called.

Each name gives an empty class, whose instances only note their arguments. Arrays and spaces are made from those notes.
"""

import io
import pickle
import pickletools
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

_MOST_OPCODES = 50_000  # an array takes a few dozen, whatever its size
_NUMBERS = ("b1", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


class Inert:
    """Stands for what a call in a pickle would have made. Its class stands for what would have been called."""

    module: ClassVar[str]
    args: tuple
    state: Any
    entries: dict
    members: list

    def __new__(cls, *args: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.args, made.state, made.entries, made.members = args, None, {}, []
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, member: Any) -> None:
        self.members.append(member)

    def __call__(self, *args: Any) -> "Inert":
        return type(self)(*args)


def _inert_class(module: str, name: str) -> type[Inert]:
    return type(name, (Inert,), {"module": module})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "_make_skeleton_class":  # how cloudpickle begins a class that a script defined
            return lambda _, name, *rest: _inert_class("__main__", name)
        return _inert_class(module, name)


def read(data: bytes) -> Any:
    """Plain values and containers, with an `Inert` in the place of anything else."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):  # which also checks every length
        is_far_index = opcode.name.endswith("PUT") and int(argument or 0) > _MOST_OPCODES
        if count > _MOST_OPCODES or is_far_index or opcode.name.startswith("EXT"):  # those go round `find_class`
            raise ValueError("a pickle in it is unlike any that a model has")
    return _Unpickler(io.BytesIO(data)).load()


def origin(value: Any) -> tuple[str, str]:
    """The module and the name of a class, or of an instance's class."""
    kind = value if isinstance(value, type) else type(value)
    return getattr(kind, "module", "builtins"), kind.__name__


def mapping(value: Any) -> dict:
    """From a dict or an OrderedDict."""
    return value.entries if isinstance(value, Inert) else dict(value)


def array(value: Any) -> np.ndarray:
    """From an array of numbers, or one number."""
    if isinstance(value, int | float):
        return np.array(value)
    match origin(value)[1]:
        case "scalar":
            (dtype, data), shape, order = value.args, (), "C"
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = value.state
            order = "F" if is_fortran else "C"
        case "_frombuffer":
            data, dtype, shape, order, *axes = value.args
            if axes and axes[0] is not None:  # NumPy stores a transposed array as it lies in memory
                return np.frombuffer(data, _dtype(dtype)).reshape(shape).transpose(axes[0])
        case other:
            raise ValueError(f"it has {other} where numbers belong")
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order="F" if order == "F" else "C")


def _dtype(value: Inert) -> np.dtype:
    if value.args[0] not in _NUMBERS:
        raise ValueError("an array in it does not hold numbers")
    return np.dtype(value.args[0]).newbyteorder(value.state[1])


def space(value: Any) -> Space:
    """From a space of Gymnasium's, or of Gym's, or of a class derived from one."""
    state = value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}
    if origin(value)[1] != "Tuple" and "spaces" in state:
        return Dict([(key, space(part)) for key, part in mapping(state["spaces"]).items()])  # a list keeps its order
    if "low" in state:
        low, high = array(state["low"]), array(state["high"])
        return Box(low, high, low.shape, low.dtype.type)
    start = array(state.get("start", 0))
    if "nvec" in state:
        return MultiDiscrete(counts := array(state["nvec"]), start=np.broadcast_to(start, counts.shape))
    if "n" in state and origin(value)[1] == "MultiBinary":
        shape = state["n"] if isinstance(state["n"], tuple | list) else np.ravel(array(state["n"])).tolist()
        return MultiBinary([int(array(n)) for n in shape])
    if "n" in state:
        return Discrete(int(array(state["n"])), start=int(start))
    raise ValueError(f"it has {origin(value)[1]} where a space belongs")
