"""Finding the line at fault. Compiled code knows only that a call failed, so the call is made again in plain Python."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from tropism.envs.compiled.checks import last_complaint
from tropism.envs.compiled.definition import ROLES, Params
from tropism.envs.compiled.functions import place, place_of
from tropism.envs.compiled.program import Program
from tropism.kernels.env_arrays import EnvArrays
from tropism.kernels.pcg import as_numpy


def arguments_of_last_call(program: Program, params: Params, env_arrays: EnvArrays) -> dict[str, Any]:
    """All that the functions need, by name, to make the latest compiled call again in plain Python."""
    definition = program.definition
    state, action = np.split(env_arrays.last.copy(), [definition.state_size])
    obs, legal = np.zeros(definition.obs_size, definition.obs_dtype), np.ones(definition.mask_size, bool)
    arrays = {"state": state, "action": action, "obs": obs, "legal": legal}
    return arrays | {"params": params.as_tuple(), "rng": as_numpy(env_arrays.last_generator)}


def call_in_python(program: Program, role: str, given: dict[str, Any], trace: Callable[..., Any] | None = None) -> Any:
    """Call one of the functions on what it needs of `given`, with any `trace` as `sys.settrace` takes it."""
    previous = sys.gettrace()
    sys.settrace(trace or previous)
    try:
        with np.errstate(all="ignore"):
            return program.functions[role](*(given[name] for name in ROLES[role]))
    finally:
        sys.settrace(previous)


def explain(program: Program, params: Params, env_arrays: EnvArrays, env_index: int) -> str:
    """What went wrong in the latest call, which was on `env_index`, and where."""
    definition, first = program.definition, "step" if env_arrays.elapsed[env_index] else "reset"
    given, complaint = arguments_of_last_call(program, params, env_arrays), last_complaint()
    state, action, obs, legal = (given[name] for name in ("state", "action", "obs", "legal"))
    if first == "step" and not np.isfinite(action).all():
        return (
            f"step() was given the action {action}. If a policy chose it, its network gives NaN for this observation, "
            "or it has diverged and needs a lower lr."
        )
    for role in (role for role in (first, "observe", "mask") if role in program.functions):
        function, tracer = program.functions[role], _Tracer(program.files, obs)
        try:
            result = call_in_python(program, role, given, tracer)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in program.files]
            where = place(frames[-1].filename, frames[-1].lineno or 0) if frames else place_of(function)
            return f"{role}() raised {type(error).__name__}: {error}{_meaning(error)}{where}"
        outputs = {"the reward": result[0] if role == "step" else 0.0, "state": state, "obs": obs}
        for name, values in outputs.items():
            wrong = np.flatnonzero(np.isnan(values) if name == "state" else ~np.isfinite(values))
            if len(wrong):
                nan = np.isnan(np.ravel(values)[wrong[0]])
                entry = f"{name}[{wrong[0]}]" if np.ndim(values) else name
                where = (tracer.first_nan if nan else tracer.first_infinity) or place_of(function)
                return f"{role}() gave {'NaN' if nan else 'infinity'} in {entry}.{where}"
    if len(legal) and not np.logical_or.reduceat(legal, definition.actions.edges[:-1]).all():
        return f"mask() leaves no legal action. Allow at least one, or end the episode.{place_of(function)}"
    if complaint:
        return complaint
    where = place_of(program.functions[first])
    return (
        f"{first}() or observe() raised an error or gave NaN when compiled, but not in plain Python. Look for an "
        f"np.empty that is read before it is filled.{where}"
    )


def _meaning(error: Exception) -> str:
    """Python raises where compiled arithmetic carries on."""
    arithmetic = isinstance(error, ZeroDivisionError | OverflowError) or str(error).startswith(("math ", "expected a"))
    return " (compiled, that gives NaN or infinity)" if arithmetic else ""


class _Tracer:
    """Watches a call line by line, for where NaN first appears in any variable, and infinity in a result."""

    def __init__(self, files: set[str], obs: np.ndarray) -> None:
        self._files, self._obs, self._lines = files, obs, dict[FrameType, int]()
        self.first_nan = self.first_infinity = ""

    def __call__(self, frame: FrameType, event: str, returned: Any) -> Any:
        code = frame.f_code
        if code.co_filename not in self._files:
            return None
        running = frame.f_back if event == "call" else frame  # the frame whose line has just had its effect
        if running in self._lines:
            results = [self._obs, *(returned if isinstance(returned, tuple) else [returned])]
            unfilled = {"empty", "empty_like"} & set(code.co_names)  # such an array may hold anything at first
            variables = list(frame.f_locals.values())
            if unfilled:
                variables = [v for v in variables if not (isinstance(v, np.ndarray) and v.base is None)]
            if not self.first_nan and _any(np.isnan, results + variables):
                self.first_nan = place(running.f_code.co_filename, self._lines[running])
            if not self.first_infinity and _any(np.isinf, results):
                self.first_infinity = place(running.f_code.co_filename, self._lines[running])
        self._lines[frame] = frame.f_lineno
        return self


def _any(test: np.ufunc, values: list[Any]) -> bool:
    return any(test(value).any() for value in values if isinstance(value, float | np.floating | np.ndarray))
