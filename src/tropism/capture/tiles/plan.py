"""A recording of one tile as passes. In a pass, each thread takes some numbers through several primitives."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from tropism.capture.calls import OnTape
from tropism.capture.lowering import lower
from tropism.capture.planner import by_need, reindexed, without_dead
from tropism.capture.primitives import Op, compact, need, order_for
from tropism.capture.recording import Recording, home
from tropism.capture.rules import Rules
from tropism.capture.trees import leaves
from tropism.capture.watch import Refused

NOT_ELEMENTWISE = {"matmul", "reduce", "scatter_add"}
_TENSOR_CORES = 80  # the first compute capability to have them for float32


class TileRules(Rules):
    """Any thread can read any number, so nothing is laid out afresh for the sake of the operation that reads it."""

    def __init__(self, capability: int, to_copy: Collection[int]) -> None:
        """A matrix in one of the buffers `to_copy` is brought into shared memory to be multiplied."""
        super().__init__()
        self._has_tensor_cores, self._to_copy = capability >= _TENSOR_CORES, to_copy
        self._copies: list[tuple[Tensor, Tensor]] = []

    def fresh(
        self, shape: Sequence[int], like: Iterable[Tensor] = (), order: Iterable[int] | None = None, pad: bool = True
    ) -> Tensor:
        strides, size = [0] * len(shape), 1
        for d in reversed(list(order_for(shape, like) if order is None else order)):
            if shape[d] > 1 and size % 16 == 0 and pad:  # so that a column lies in several banks of shared memory
                size, pad = size + 4, False
            strides[d], size = size, size * max(shape[d], 1)
        return self.buffer(shape, strides)

    def _along(self, x: Tensor, dim: int | None) -> Tensor:
        return x

    def reduce(self, x: Tensor, dims: Iterable[int] | int | None, name: str = "dot", start: float = 0.0) -> Tensor:
        reduced = {d % max(x.ndim, 1) for d in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
        out = self.fresh([1 if d in reduced else n for d, n in enumerate(x.shape)], [x])
        self.ops.append(Op("reduce", [out], [x], ("add" if name == "dot" else name, start)))
        return out

    def bmm(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        (batch, m, k), n = a.shape, b.shape[2]
        need(k)
        out = self.fresh((batch, m, n), order=[0, 2, 1] if m >= 16 else [0, 1, 2])
        if self._has_tensor_cores and batch == 1 and max(m, n) >= 16 and m > 1:
            a, b = self._near(a[0]), self._near(b[0])
            self.ops.append(Op("matmul", [out[0]], [a, b]) if m >= 16 else Op("matmul", [out[0].T], [b.T, a.T]))
        else:
            factors = [x.expand(batch, m, n, k) for x in (a[:, :, None], b.mT[:, None])]
            self.ops.append(Op("reduce", [out[..., None]], factors, ("add", 0.0)))
        return out if bias is None else self.each("add", out, bias)

    def _near(self, x: Tensor) -> Tensor:
        if home(x) not in self._to_copy:
            return x
        for original, copy in self._copies:
            if (found := reindexed(copy, original, x)) is not None:
                return found
        self._copies.append((x, self.relaid(x, sorted(range(2), key=lambda d: -x.stride()[d]))))
        return self._copies[-1][1]


@dataclass(eq=False)
class Pass:
    """All but the first of its operations are elementwise, and are indexed as the first one's result is."""

    ops: list[Op]
    stored: list[Tensor] = field(default_factory=list)  # the results that are needed outside it
    loaded: list[Tensor] = field(default_factory=list)  # the operands that are made outside it

    @property
    def head(self) -> Op:
        return self.ops[0]

    def makes(self, x: Tensor) -> bool:
        return any(spot(op.out) == spot(x) for op in self.ops if op.name != "require")

    def joined(self, op: Op) -> Op | None:
        """The operation as a further one of this pass, if it needs no other thread's results."""
        made = {home(each.out) for each in self.ops if each.name != "require"}
        touched = made | {home(x) for each in self.ops for x in each.ins}
        if op.name in NOT_ELEMENTWISE or self.head.name in ("scatter_add", "require"):
            return None
        if (op.name != "require" and home(op.out) in touched) or (op.name == "gather" and home(op.ins[0]) in made):
            return None
        link = next(x for x in (*op.ins, op.out) if home(x) in touched)
        for earlier in self.ops:
            out, *ins = (reindexed(x, link, earlier.out) for x in (op.out, *op.ins))
            if out is not None and all(x is not None and (home(x) not in made or self.makes(x)) for x in ins):
                return op._replace(outs=[out], ins=ins)  # type: ignore[arg-type]
        return None


def spot(x: Tensor) -> tuple:
    """Equal for two operands of a pass which are the same numbers in the same order."""
    return x.data_ptr(), [stride for n, stride in zip(x.shape, x.stride()) if n > 1]


class Plan:
    def __init__(
        self, recording: Recording, tile: Collection[int], capability: int, copy_weights: bool, rough: bool
    ) -> None:
        """`tile` are the buffers that hold the rows. If `rough`, products that only gradients need may be."""
        others = {ref.home for ref in recording.outside} - {*tile}
        lowering = lower(recording, partial(TileRules, capability, others if copy_weights else ()))
        self.scratch = lowering.rules.scratch
        self.results, self.gradients = lowering.outputs, lowering.gradients
        given = [x for x in leaves((self.gradients, self.results)) if x is not None]
        if not all(isinstance(x, OnTape) and x.dtype == torch.float32 for x in given):
            raise Refused("a result is not float32")
        self.outputs: list[Tensor] = [x.tensor for x in given]  # gradients come first
        self.ops = without_dead(lowering.rules.ops, self.scratch)
        if any(op.name in ("call", "kernel") for op in self.ops):
            raise Refused("an operation has no rule")
        gradients = {home(x.tensor): x.tensor for x in self.gradients.values() if x is not None}
        precise = {*map(id, without_dead(self.ops, self.scratch | gradients) if rough else self.ops)}
        self.ops = [op._replace(extra=id(op) in precise) if op.name == "matmul" else op for op in self.ops]
        preparing, running = by_need(self.ops, {*tile, *(home(x) for x in self.outputs if x.numel())})
        self.preparing, self.running = _passes(preparing), _passes(running)  # once, and then for each tile
        self._note_traffic([*self.preparing, *self.running])

    def _note_traffic(self, passes: list[Pass]) -> None:
        for each in passes:
            each.loaded = [x for n, op in enumerate(each.ops) for x in op.ins if not Pass(each.ops[:n]).makes(x)]
            each.loaded += each.head.outs if each.head.name == "scatter_add" else []
        reads = Counter(home(x) for each in passes for x in each.loaded)
        for each in passes:
            made = [op.out for op in each.ops if op.name != "require"]
            each.stored = [x for x in made if reads[home(x)] or home(x) not in self.scratch]


def _passes(ops: list[Op]) -> list[Pass]:
    """Each operation joins the latest pass that it must follow, if it can."""
    passes: list[Pass] = []
    written, touched = dict[int, int](), dict[int, int]()  # home: the latest pass
    for op in ops:
        outs = [] if op.name == "require" else [home(op.out)]
        at = max(-1, *(written.get(home(x), -1) for x in op.ins), *(touched.get(each, -1) for each in outs))
        if at >= 0 and compact(op.out).numel() == op.out.numel() and (joined := passes[at].joined(op)):
            passes[at].ops.append(joined)
        else:
            at = len(passes)
            passes.append(Pass([op]))
        written |= dict.fromkeys(outs, at)
        touched |= {each: max(at, touched.get(each, -1)) for each in (*outs, *map(home, op.ins))}
    return passes
