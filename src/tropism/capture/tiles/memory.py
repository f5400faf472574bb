"""A tile's buffers in shared memory: where they lie, which thread uses what, and so where threads must wait."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from tropism.capture.planner import allocate
from tropism.capture.primitives import Op, inner
from tropism.capture.recording import home
from tropism.capture.schedule import Stage
from tropism.capture.tiles.plan import Pass, Plan

WARP = 32
_NOBODY, _SEVERAL = -1, -2


def offsets(x: Tensor) -> np.ndarray:
    """Where each of its numbers lies in its buffer."""
    along = (stride * i for stride, i in zip(x.stride(), np.indices(x.shape, sparse=True)))
    return np.asarray(sum(along, int(x.storage_offset())))


def reach(x: Tensor, op: Op) -> Tensor:
    """For the operand that a gather or a scatter indexes, all that an index could choose, along a first dimension."""
    size, step, *_ = op.extra
    return x.as_strided([size, *x.shape], [step // x.element_size(), *x.stride()])


class Work:
    """How a pass, other than a matrix product, is shared out. `lanes` neighbouring threads make each result."""

    def __init__(self, head: Op, threads: int, plan: Plan) -> None:
        out, self.shape = head.out, head.ins[0].shape if head.name == "reduce" else head.out.shape
        dims = [d for d, n in enumerate(self.shape) if n > 1]
        self.kept = sorted((d for d in dims if out.shape[d] > 1 and out.stride(d)), key=out.stride)
        largest = max(head.ins, key=lambda x: sum(map(bool, x.stride())))
        self.summed = sorted((d for d in dims if d not in self.kept), key=largest.stride)
        self.results, self.terms = (math.prod(self.shape[d] for d in each) for each in (self.kept, self.summed))
        wanted = min(threads // self.results, self.terms // 4) if head.name == "reduce" else 1
        if head.name == "reduce" and home(largest) not in plan.scratch and inner(largest) in self.summed:
            wanted = self.terms // 3  # neighbours in global memory are fetched together
        self.lanes = 1 << min(max(wanted, 1), WARP).bit_length() - 1

    def owners(self, threads: int) -> np.ndarray | int:
        """The thread that makes each result."""
        if self.lanes > 1:
            return _SEVERAL
        indices, number = np.indices(self.shape, sparse=True), np.zeros((), np.int64)
        for d in reversed(self.kept):
            number = number * self.shape[d] + indices[d]
        return number % threads


class Memory:
    def __init__(self, plan: Plan, threads: int) -> None:
        self._plan, self._threads = plan, threads
        passes = [*plan.preparing, *plan.running]
        used = {home(x) for each in passes for x in each.stored} & plan.scratch.keys()
        lasting = {home(x) for each in plan.running for x in each.loaded}
        lasting &= {home(x) for each in plan.preparing for x in each.stored}
        stage = Stage([Op("pass", each.stored, each.loaded) for each in passes], [])
        self.starts, self.size = allocate([stage], {buffer: plan.scratch[buffer] for buffer in used}, lasting)

    def waits(self, passes: list[Pass]) -> Iterator[bool]:
        """For each pass, whether it uses a number that another thread has used since the last wait, and one wrote."""
        readers, writers = np.full((2, self.size), _NOBODY)
        for each in passes:
            reads, writes = (list(self._uses(each, operands)) for operands in (each.loaded, each.stored))
            hazards = chain(((writers, *use) for use in reads + writes), ((readers, *use) for use in writes))
            must_wait = any(_is_another(earlier[at], threads).any() for earlier, at, threads in hazards)
            if must_wait:
                readers[:] = writers[:] = _NOBODY
            for users, uses in (readers, reads), (writers, writes):
                for at, threads in uses:
                    shared = _is_another(users[at], threads)
                    users[at] = threads
                    users[at[shared | (users[at] != threads)]] = _SEVERAL
            yield must_wait

    def _uses(self, each: Pass, operands: list[Tensor]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places in shared memory, and the threads that use them."""
        head = each.head
        owners = _SEVERAL if head.name == "matmul" else Work(head, self._threads, self._plan).owners(self._threads)
        indexed = {id(op.ins[0] if op.name == "gather" else op.out): op for op in each.ops if op.name in _INDEXING}
        for x in (x for x in operands if home(x) in self.starts):
            at = self.starts[home(x)] + offsets(reach(x, indexed[id(x)]) if id(x) in indexed else x)
            at, threads = np.broadcast_arrays(at, owners)
            yield at.ravel(), threads.ravel()


_INDEXING = "gather", "scatter_add"


def _is_another(earlier: np.ndarray, threads: np.ndarray) -> np.ndarray:
    return (earlier == _SEVERAL) | ((earlier != _NOBODY) & (earlier != threads))
