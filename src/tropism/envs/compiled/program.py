"""Compiling an environment's functions, once for each version of them, and saying why if they will not."""

import os
import re
import traceback
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import from_dtype, typeof, types

from tropism.envs.compiled.checks import checked
from tropism.envs.compiled.definition import ROLES, WRITTEN, Definition, Params
from tropism.envs.compiled.functions import Copier, place, place_of
from tropism.errors import UsageError
from tropism.kernels import driver, jit
from tropism.kernels.pcg import GENERATOR

_DRIVERS: dict[tuple, Any] = {}  # never emptied, since batches hold only addresses
_LOCATION = re.compile(r'File "(.+)", line (\d+)|Raised from (.+) \((\d+)')
_PREAMBLE = re.compile(r"Failed in \w+ mode|No implementation of function|During: |Pass \w+$")


class Program:
    """A definition's functions as they were when this was made. Later edits need a new one."""

    def __init__(self, definition: Definition) -> None:
        copy = Copier()
        self.functions = {role: copy(function) for role, function in definition.functions.items()}
        # A worker is sent the copies, since its own import of a module would lack what has been changed in it here.
        self.definition = definition if definition.cached_as else replace(definition, functions=self.functions)
        self.files = copy.files
        sizes = definition.state_size, definition.obs_size, definition.actions.size, definition.actions.groups
        self.version = copy.fingerprint, sizes, definition.obs_dtype

    def address(self, params: Params) -> int:
        """Of the driver for parameters of these types and shapes."""
        key = self.version, params.layout
        if key not in _DRIVERS:
            _DRIVERS[key] = self._compile(params)
        compiled = _DRIVERS[key].overloads[driver.ARGUMENTS]
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    def __reduce__(self) -> Any:
        return Program, (self.definition,)

    def _compile(self, params: Params) -> Any:
        definition, kind = self.definition, typeof(params.as_tuple())
        copy = Copier(partial(checked, built_in=bool(definition.cached_as)))
        functions = {role: copy(function) for role, function in self.functions.items()}
        if not definition.cached_as:
            for role, function in functions.items():
                self._compile_one(role, function, kind)
        template = self.driver(functions, params_at=driver.params_reader(kind, params.layout))
        compiled = (jit.exact_addressed if definition.cached_as else jit.uncached)(template)
        compiled.compile(driver.RESULT(*driver.ARGUMENTS))
        return compiled

    def driver(self, functions: dict[str, Any], **helpers: Any) -> Any:
        """The driver around these `functions`, ready to compile."""
        definition = self.definition
        return driver.specialise(
            definition.cached_as or "users",
            **functions,
            **helpers,
            STATE_SIZE=int(definition.state_size),
            ACTION_SIZE=definition.actions.size,
            OBS_SIZE=definition.obs_size,
            OBS_TYPE=definition.obs_dtype.type,
            MASK_SIZE=definition.mask_size,
            EDGES=np.array(definition.actions.edges, np.int64),
        )

    def _compile_one(self, role: str, function: Any, params: Any) -> None:
        obs = from_dtype(self.definition.obs_dtype)
        arrays: Any = {"state": types.float64, "action": types.float64, "obs": obs, "legal": types.boolean}
        kinds = {name: kind[::1] for name, kind in arrays.items()} | {"params": params, "rng": GENERATOR}
        arguments = tuple(kinds[name] for name in ROLES[role])
        try:
            result = typeof(function).get_call_type(function.typingctx, arguments, {}).return_type
        except Exception as error:  # Numba raises many kinds
            raise UsageError(f"{role}() cannot be compiled: {self.complaint(error, function)}") from error
        if role == "step" and not _is_pair_of_numbers(result):
            problem = f"step() must return two numbers, `reward, terminated`, on every path, but returns {result}."
            raise UsageError(problem + place_of(function))
        if role == "step" and isinstance(result[0], types.Boolean) and isinstance(result[1], types.Float):
            problem = "step() returns a flag and then a number, but the order is `reward, terminated`."
            raise UsageError(problem + place_of(function))
        if role != "step" and result != types.none:
            written = WRITTEN[role]
            problem = f"{role}() must write into `{written}`, as in `{written}[:] = ...`, and return nothing."
            raise UsageError(f"{problem} It returns {result}.{place_of(function)}")

    def complaint(self, error: Exception, function: Any = None) -> str:
        """The gist of Numba's message, and the innermost of the user's lines in it, which comes first."""
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        lines = [line.strip(" >") for line in text.splitlines() if line.strip() and not _PREAMBLE.match(line)]
        gist = lines[0] if lines else type(error).__name__
        if "No implementation of function" in text:
            gist = f"Numba has no {gist}"
        files = {os.path.abspath(file): file for file in self.files}  # noqa: PTH100 (Numba shortens them likewise)
        for match in _LOCATION.finditer(text):
            file, line = filter(None, match.groups())
            if known := files.get(os.path.abspath(file)):  # noqa: PTH100
                return gist + place(known, int(line))
        for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):  # where the compiler had got to
            at: Any = getattr(frame.f_locals.get("self"), "loc", None)
            if getattr(at, "filename", None) in self.files:
                return gist + place(at.filename, at.line)
        return gist + (place_of(function) if function else "")


def _is_pair_of_numbers(kind: Any) -> bool:
    numbers = types.Integer, types.Float, types.Boolean
    parts = getattr(kind, "types", ())
    return len(parts) == 2 and all(isinstance(part, numbers) for part in parts)
