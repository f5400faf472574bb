"""A program on two threads, in stages whose two halves do not depend on one another.

The leader posts a stage's second half and works on the first. A partner that is watching takes the second. If none has
by the time that the leader is done, the leader takes it too, so a busy machine costs no wait. The bits are the same.
"""

import os
from typing import Any

import numpy as np
from numba import types

from tropism.kernels.addresses import by_address
from tropism.kernels.interpreter import FIELDS, interpret, program_at
from tropism.kernels.jit import instructions, lean

CAN_WATCH = hasattr(os, "sched_yield")
"""A thread that watches must be able to make way for other work. Windows has no partner."""
STATE, ADDRESS, COUNT, DONE, DISMISSED, INTERPRETER, SIGNALS = range(7)
"""Places in the int64 array that the two share."""
IDLE, POSTED, TAKEN = range(3)
_interpret, _address_of = by_address(types.int64[:, ::1], types.int64, result=types.int64)
_SPINS = 200  # between two offers of the core to other work
_yield_core = types.ExternalFunction("sched_yield" if CAN_WATCH else "rand", types.int32())  # else it is never called


@instructions
def _move(_: Any, signals: Any, before: Any, after: Any) -> Any:
    """Atomically change the state from `before` to `after`, if that is what it is. Gives the state that was found."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        state = context.make_array(types.int64[::1])(context, builder, values[0]).data
        return builder.extract_value(builder.cmpxchg(state, values[1], values[2], "seq_cst"), 0)

    return types.int64(types.int64[::1], types.int64, types.int64), emit


@instructions
def _read(_: Any, signals: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(types.int64[::1])(context, builder, values[0]).data
        return builder.load_atomic(builder.gep(data, [values[1]]), "acquire", 8)

    return types.int64(types.int64[::1], types.int64), emit


def new_signals() -> np.ndarray:
    signals = np.zeros(SIGNALS, np.int64)
    signals[INTERPRETER] = _address_of(interpret)
    return signals


@lean
def take_part(program: np.ndarray, stages: np.ndarray, signals: np.ndarray) -> int:
    """As the leader, give what `interpret` would. With no `stages`, be the partner until dismissed.

    `stages` [S, 3] has where each one starts, where its second half does, and where it ends.
    """
    leads, spins = len(stages) > 0, 0
    for number in range(max(len(stages), 1)):
        is_posted = leads and stages[number, 1] < stages[number, 2]
        if is_posted:
            signals[ADDRESS] = np.int64(program.ctypes.data) + 8 * FIELDS * stages[number, 1]
            signals[COUNT] = stages[number, 2] - stages[number, 1]
            _move(signals, IDLE, POSTED)
        own = program[stages[number, 0] : stages[number, 1]] if leads else program[:0]
        is_done = _interpret(signals[INTERPRETER], (own, 0)) == len(own)
        while is_posted or not leads:
            state = _read(signals, STATE)
            if state == POSTED and _move(signals, POSTED, TAKEN) == POSTED:
                posted = program_at(signals[ADDRESS], signals[COUNT])
                signals[DONE] = _interpret(signals[INTERPRETER], (posted, 0))
                _move(signals, TAKEN, IDLE)
            elif state == IDLE if leads else _read(signals, DISMISSED):
                break
            elif (spins := spins + 1) % _SPINS == 0:
                _yield_core()
        if leads and not (is_done and (not is_posted or signals[DONE] == signals[COUNT])):
            return stages[number, 2] - 1
    return len(program)
