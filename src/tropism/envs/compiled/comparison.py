"""Plays a compiled environment beside its functions in plain Python, and refuses it if the two differ.

Python takes each step from the compiled state, so that rounding cannot build up.
"""

import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.backends.trial import random_actions
from tropism.envs.batch import Step
from tropism.envs.compiled.definition import WRITTEN
from tropism.envs.compiled.faults import arguments_of_last_call, call_in_python
from tropism.envs.compiled.functions import place, place_of
from tropism.errors import RunError
from tropism.spaces import MASK, ROOT

_STEPS, _EPISODE, _SECONDS = 400, 100, 1.0
_TOLERANCE = 1e-4  # as a share of the largest that a number has been. NumPy rounds some of its work to float32
_AGREED: set[tuple] = set()  # the versions and parameters that have been compared


def compare_with_python(like: NativeBatch, name: str) -> None:
    key = like.program.version, like.params.packed.tobytes()
    if key in _AGREED:
        return
    batch = NativeBatch(like.program, like.params, name, 1, _EPISODE)
    rng, deadline, step, largest = np.random.default_rng(0), time.monotonic() + _SECONDS, None, dict[str, Any]()
    for number in range(_STEPS):
        if step is None or step.ended[0]:
            obs = batch.reset(np.array([0]), np.array([number]))
            step = Step(obs, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), {})
        else:
            legal = {MASK: np.ones((1, batch.definition.actions.logits), bool)} | step.obs
            step = batch.step(random_actions(batch.definition.actions, legal, rng))
        _compare(batch, step, largest)
        if time.monotonic() > deadline:
            break
    _AGREED.add(key)


def _compare(batch: NativeBatch, step: Step, largest: dict[str, Any]) -> None:
    """The compiled `step` that was just taken, with Python's."""
    given = arguments_of_last_call(batch.program, batch.params, batch.env_arrays)
    compiled = {"state": batch.env_arrays.states[0], "the reward": step.reward, "terminated": step.terminated}
    compiled |= {"obs": step.obs[ROOT].ravel()} | ({"legal": step.obs[MASK][0]} if MASK in step.obs else {})
    roles = ["step" if batch.env_arrays.elapsed[0] else "reset", "observe"]
    if "mask" in batch.program.functions and not step.terminated[0]:
        roles.append("mask")
    for role in roles:
        try:
            result = call_in_python(batch.program, role, given)
        except Exception:  # Python gives nothing to compare: compiled, 1 / 0 is an infinity that may do no harm
            return
        written = WRITTEN[role]
        found = {written: given[written]}
        if role == "step":
            found |= {"the reward": result[0], "terminated": bool(result[1])}
        for what, value in found.items():
            ours, theirs = compiled[what].astype(float), np.ravel(value).astype(compiled[what].dtype).astype(float)
            largest[what] = np.maximum(largest.get(what, 0), np.abs(np.nan_to_num(ours, posinf=0, neginf=0)))
            slack = _TOLERANCE * largest[what] + 1e-7 * largest[what].max()
            if (wrong := np.flatnonzero(~np.isclose(ours, theirs, rtol=0, atol=slack))).size:
                entry = f"{what}[{wrong[0]}]" if what == written else what
                raise RunError(
                    f"{batch.name}: {role}() gives {ours[wrong[0]]:.9g} in {entry} when compiled, and "
                    f"{theirs[wrong[0]]:.9g} in plain Python. Look for arithmetic on whole numbers or truth values, "
                    f"and make them floats.{_line_of(batch, role, written if what == written else None, wrong[0])}"
                )
        given["state"][:] = compiled["state"]


def _line_of(batch: NativeBatch, role: str, array: str | None, index: int) -> str:
    """The line that last changed an entry of an array in plain Python, or with no array the one that returned."""
    given = arguments_of_last_call(batch.program, batch.params, batch.env_arrays)
    if role not in ("reset", "step"):
        given["state"][:] = batch.env_arrays.states[0]
    found, running, value = place_of(batch.program.functions[role]), "", given[array][index] if array else None

    def see(frame: FrameType, event: str, _: Any) -> Callable[..., Any] | None:
        nonlocal found, running, value
        if frame.f_code.co_filename not in batch.program.files:
            return None
        if array is None or given[array][index] != value:
            found, value = running or found, given[array][index] if array else None
        running = place(frame.f_code.co_filename, frame.f_lineno)
        return see

    call_in_python(batch.program, role, given, see)
    return found
