"""A compiled environment's parameters, in one record that compiled code reads afresh at every step."""

from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from tropism.errors import UsageError, suggest

_WIDENED = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


class Params:
    def __init__(self, values: Mapping[str, Any]) -> None:
        arrays = {name: _numbers(name, value) for name, value in values.items()}
        self.layout = np.dtype([(name, array.dtype, array.shape) for name, array in arrays.items()], align=True)
        self.packed = np.zeros(self.layout.itemsize, np.uint8)
        self._record: Any = np.ndarray((), self.layout, self.packed)
        for name, array in arrays.items():
            self._record[name] = array

    def values(self) -> dict[str, Any]:
        """Python's numbers, and arrays that are views of the record."""
        fields = {name: self._record[name] for name in self.layout.names or ()}
        return {name: field if field.ndim else field.item() for name, field in fields.items()}

    def as_tuple(self) -> Any:
        """As the environment's functions see them. They cannot write to an array, which all copies share."""
        values = self.values()
        for value in values.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
        return _tuple_class(tuple(values))(**values)

    def changed(self, changes: Mapping[str, Any]) -> "Params":
        """A copy with some new values. Each keeps its type, unless the new value has a wider one."""
        values = self.values()
        for name, value in changes.items():
            if name not in values:
                known = f"Its params are {', '.join(values)}." if values else "It has none."
                raise UsageError(f"The environment has no parameter {name!r}.{suggest(name, values)} {known}")
            old, new = np.asarray(values[name]), _numbers(name, value)
            if new.ndim != old.ndim:
                wanted = f"a {old.ndim}-dimensional array" if old.ndim else "one number"
                raise UsageError(f"The parameter {name!r} must be {wanted}, not {value!r}.")
            values[name] = new.astype(np.promote_types(old.dtype, new.dtype))
        return Params(values)

    def __reduce__(self) -> Any:
        return Params, (self.values(),)


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        return array.astype(_WIDENED[array.dtype.kind])
    except (KeyError, ValueError):
        raise UsageError(f"The parameter {name!r} must be a number or an array of numbers, not {value!r}.") from None


@cache
def _tuple_class(names: tuple[str, ...]) -> Any:
    return namedtuple("params", names)
