"""Shares a tape's operations out between two threads, wherever they do not depend on one another."""

import heapq
from _thread import start_new_thread
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tropism.capture.primitives import Op, compact
from tropism.capture.recording import home
from tropism.kernels.blocks import LANES
from tropism.kernels.interpreter import FIELDS
from tropism.kernels.two_threads import DISMISSED, new_signals, take_part

_WORTH_STARTING = 30_000.0  # nanoseconds of work that a second thread could have taken
_WORTH_SHARING = 4_000.0  # nanoseconds. Less work takes no longer than moving its numbers to the other core
_BRIEF, _MEETING = (0.0, 500.0, 2500.0), 3000.0  # nanoseconds
_SCALAR = {"gather", "scatter_add", "move", "require"}


class Stage(NamedTuple):
    """Each thread's operations, between two meetings."""

    first: list[Op]
    second: list[Op]


def duration(op: Op) -> float:
    """In nanoseconds, roughly."""
    if op.name == "kernel":
        return op.extra.operation.cost / (8 * LANES)
    size = op.out.numel()
    if op.name.startswith("matmul"):
        return 15 + size * op.extra[0] / (8 * LANES)
    return 15 + size / (1.5 if op.name in _SCALAR else LANES)


def on_two_threads(ops: list[Op]) -> list[Stage]:
    """The quickest of a few schedules."""
    needs, durations = _dependencies(ops), {id(op): duration(op) for op in ops}

    def total(stages: list[Stage]) -> float:
        halves = ([sum(durations[id(op)] for op in half) for half in stage] for stage in stages)
        return sum(max(first, second) + _MEETING * bool(second) for first, second in halves)

    return min((_schedule(ops, needs, [*durations.values()], brief) for brief in _BRIEF), key=total)


def _schedule(ops: list[Op], needs: list[set[int]], durations: list[float], brief: float) -> list[Stage]:
    """The thread that has less to do takes the earliest operation that it can. When it can take none, the two meet.

    Whatever is `brief` and ready is done before they part, since both may need it.
    """
    stages = list[Stage]()
    followers, waiting = defaultdict[int, list[int]](list), [len(each) for each in needs]
    for number, earlier in enumerate(needs):
        for each in earlier:
            followers[each].append(number)
    ready, writers = [number for number, count in enumerate(waiting) if not count], dict[int, int]()
    while ready:
        while now := [number for number in ready if durations[number] < brief]:
            _add(stages, Stage([ops[number] for number in now], []), is_shared=False)
            writers |= {home(x): 0 for number in now for x in ops[number].outs}
            for follower in (each for number in now for each in followers[number]):
                waiting[follower] -= 1
                ready += [] if waiting[follower] else [follower]
            ready = sorted({*ready} - {*now})
        queues: list[list[int]] = [[], []]  # what follows from a thread's own work
        threads, loads, deferred = dict[int, int](), [0.0, 0.0], []
        while queues[thread := int(loads[1] < loads[0])] or ready:
            number = heapq.heappop(queues[thread]) if queues[thread] else _nearest(ready, ops, writers, thread)
            threads[number], loads[thread] = thread, loads[thread] + durations[number]
            writers |= {home(x): thread for x in ops[number].outs}
            for follower in followers[number]:
                waiting[follower] -= 1
                if not waiting[follower] and any(threads.get(each, thread) != thread for each in needs[follower]):
                    deferred.append(follower)
                elif not waiting[follower]:
                    heapq.heappush(queues[thread], follower)
        ready = sorted([*deferred, *queues[0], *queues[1]])
        stage = Stage(*([ops[number] for number, own in threads.items() if own == each] for each in range(2)))
        if threads:
            _add(stages, stage, is_shared=min(loads) > _WORTH_SHARING)
    return stages


def _nearest(ready: list[int], ops: list[Op], writers: dict[int, int], thread: int) -> int:
    """Take the first whose inputs are mostly in this thread's cache, or else the last."""

    def is_near(op: Op) -> bool:
        return (
            sum(compact(x).numel() * (1 if writers[home(x)] == thread else -1) for x in op.ins if home(x) in writers)
            >= 0
        )

    return ready.pop(next((place for place, number in enumerate(ready) if is_near(ops[number])), -1))


def _add(stages: list[Stage], stage: Stage, is_shared: bool) -> None:
    if is_shared:
        stages.append(stage)
    elif stages and not stages[-1].second:
        stages[-1].first.extend(stage.first + stage.second)
    else:
        stages.append(Stage(stage.first + stage.second, []))


def _dependencies(ops: list[Op]) -> list[set[int]]:
    """For each, the earlier ones that write what it uses, or read what it writes."""
    writer, readers, needs = dict[int, int](), defaultdict[int, list[int]](list), []
    for number, op in enumerate(ops):
        ins, outs = {*map(home, op.ins)}, set() if op.name == "require" else {*map(home, op.outs)}
        needs.append(
            {writer[x] for x in ins | outs if x in writer} | {each for x in outs for each in readers.pop(x, ())}
        )
        writer |= dict.fromkeys(outs, number)
        for x in ins - outs:
            readers[x].append(number)
    return needs


class Partner:
    """A second thread, which watches for its half of each stage until `dismiss`."""

    def __init__(self) -> None:
        self.signals, self._offered = new_signals(), 0.0

    def offer(self, nanoseconds: float) -> None:
        """It starts once enough work has been offered to repay that."""
        before, self._offered = self._offered, self._offered + nanoseconds
        if before < _WORTH_STARTING <= self._offered:
            nothing = np.zeros((0, FIELDS), np.int64), np.zeros((0, 3), np.int64)
            start_new_thread(take_part, (*nothing, self.signals))  # `Thread.start` would wait for it to begin

    def dismiss(self) -> None:
        """It does not wait: nothing more is posted, and on a busy machine the partner may be long in noticing."""
        self.signals[DISMISSED] = 1
