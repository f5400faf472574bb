"""A minibatch's gradient on two threads, where it takes less time than waking a thread would.

The leader posts the critic's half and works on the actor's. A partner that is watching takes the critic's. If none has
by the time that the leader is done, the leader takes it too, so a busy machine costs no wait. The bits are the same.
"""

import os
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types

from tropism.kernels.acting import Head
from tropism.kernels.addresses import MATRIX, VECTOR, by_address
from tropism.kernels.jit import inlined, instructions, lean
from tropism.kernels.layers import NO_GRADIENT, Net, make_net
from tropism.kernels.surrogate import Loss, Samples

CAN_WATCH = hasattr(os, "sched_yield")
"""A thread that watches must be able to make way for other work. Windows has no partner."""
STATE, COUNT, SIGNALS = 0, 1, 2
"""Places in `Job.signals`."""
IDLE, POSTED, TAKEN, OVER = range(4)
"""The states of the critic's half. OVER sends the partner away, or says that it has failed."""


class Job(NamedTuple):
    """What stays the same over a rollout's minibatches."""

    gradient: int  # the address of `surrogate.feed_forward`
    actor: Net
    critic: Net
    head: Head
    d_log_std: np.ndarray
    x: np.ndarray
    samples: Samples
    tile_size: int
    loss: Loss  # its clip and share are filled in for each minibatch
    signals: np.ndarray  # int64
    rows: np.ndarray  # begins with the minibatch that is posted
    reports: tuple[np.ndarray, np.ndarray]  # the actor's and the critic's


_INDICES, _FLOAT = types.int64[::1], types.float64
_call_gradient, gradient_address = by_address(
    typeof(make_net([], 0, 0, NO_GRADIENT, NO_GRADIENT)),
    types.boolean,
    types.NamedTuple((_INDICES, VECTOR, types.UniTuple(_FLOAT, 2), types.boolean), Head),
    VECTOR,
    MATRIX,
    types.NamedTuple((types.boolean[:, ::1], MATRIX, VECTOR, VECTOR, MATRIX, types.boolean[::1]), Samples),
    _INDICES,
    types.int64,
    typeof(Loss(0.0, 0.0, 0.0, False, 0.0)),
    _FLOAT[::1],
)
_yield_core = types.ExternalFunction("sched_yield" if CAN_WATCH else "rand", types.int32())  # else it is never called


@instructions
def _move(_: Any, signals: Any, before: Any, after: Any) -> Any:
    """Atomically change the state from `before` to `after`, if that is what it is. Gives the state that was found."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        state = context.make_array(_INDICES)(context, builder, values[0]).data
        return builder.extract_value(builder.cmpxchg(state, values[1], values[2], "seq_cst"), 0)

    return types.int64(_INDICES, types.int64, types.int64), emit


@inlined
def _half(job: Job, is_actor: bool, clip: float) -> None:
    rows, weights = job.rows[: job.signals[COUNT]], job.loss
    net, report = (job.actor, job.reports[0]) if is_actor else (job.critic, job.reports[1])
    loss = Loss(clip, weights.entropy_weight, weights.value_weight, weights.huber, 1 / max(len(rows), 1))
    for place in range(len(report)):
        report[place] = 0
    given = net, is_actor, job.head, job.d_log_std, job.x, job.samples, rows, job.tile_size, loss, report
    _call_gradient(job.gradient, given)


@lean
def take_part(job: Job, leads: bool, clip: float) -> None:
    """The leader adds the gradient of one minibatch. The partner takes the critic's halves until the job is over.

    The two parts are one kernel, which takes half as long to compile.
    """
    if leads:
        _move(job.signals, IDLE, POSTED)
        _half(job, True, clip)
    while True:
        state = _move(job.signals, POSTED, TAKEN)
        if state == POSTED:
            _half(job, False, clip)
            _move(job.signals, TAKEN, IDLE)
        elif state == OVER or (leads and state == IDLE):
            return
        else:
            _yield_core()
