"""Drops primitives that nothing needs, joins pairs into one pass, gives them memory, and writes their instructions."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain

import numpy as np
from torch import Tensor

from tropism.capture.primitives import ONE, ZERO, Op, compact, inner
from tropism.capture.recording import home, place
from tropism.capture.schedule import Stage
from tropism.kernels.formulas import FORMULAS
from tropism.kernels.interpreter import FIELDS, PRIMITIVES
from tropism.kernels.vectors import LINE

Scratch = dict[int, Tensor]
_Loop = tuple[int, list[int]]  # a length, and each operand's stride


def simplified(ops: list[Op], scratch: Scratch) -> list[Op]:
    ops = _joined(without_dead(ops, scratch), scratch, readers=["copy"])
    return _joined(ops, scratch, readers=[*FORMULAS, "dot"])


def without_dead(ops: list[Op], scratch: Scratch) -> list[Op]:
    live, kept = set[int](), []
    for op in reversed(ops):
        is_needed = op.name == "require" or any(home(x) in live or home(x) not in scratch for x in op.outs)
        if (is_needed or op.extra.has_effects) if op.name == "call" else (is_needed and op.out.numel()):
            live.update(map(home, op.ins))
            kept.append(op)
    return kept[::-1]


def reindexed(x: Tensor, like: Tensor, to: Tensor) -> Tensor | None:
    """x is indexed as `like` is. Index it as `to`, if that is `like` with its dimensions in another order."""
    strides = {(n, stride): own for n, stride, own in zip(like.shape, like.stride(), x.stride())}
    dims = list(zip(to.shape, to.stride()))
    is_same = like.data_ptr() == to.data_ptr() and like.numel() == to.numel() == compact(to).numel()
    if not is_same or any(dim[0] > 1 and dim not in strides for dim in dims):
        return None
    return x.as_strided(to.shape, [strides.get(dim, 0) for dim in dims])


def _join(first: Op, second: Op, slot: int) -> list[Op] | None:
    """Operations that do what both do, where only `second.ins[slot]` reads what `first` makes."""
    made, others = second.ins[slot], second.ins[:slot] + second.ins[slot + 1 :]
    if first.name in FORMULAS and second.name != "copy":
        name = f"{second.name}({first.name})"
        ins = [y for x in first.ins if (y := reindexed(x, first.out, made)) is not None]
        if ins and name == "dot(mul)" and home(others[0]) == home(ONE):
            return [Op("dot", second.outs, ins)]
        if ins and name in FORMULAS and (slot == 0 or second.name in ("add", "mul")):
            return [Op(name, second.outs, ins + others)]
    if first.name in ("call", "kernel") or compact(second.out).numel() != second.out.numel():
        return None
    out = reindexed(second.out, made, first.out)
    if out is None or inner(out) != inner(first.out):
        return None
    if second.name == "copy" and (first.name in FORMULAS or first.name in ("matmul", "move", "gather")):
        return [first._replace(outs=[out])]
    if first.name == "matmul" and not first.extra[2]:
        if second.name == "relu":
            return [first._replace(outs=[out], extra=(*first.extra[:2], True, 0))]
        start = reindexed(others[0], made, first.out) if second.name == "add" else None
        if start is not None and home(first.ins[2]) == home(ZERO) and start.stride(2) <= 1:
            return [first._replace(outs=[out], ins=[*first.ins[:2], start])]
    return None


def _joined(ops: list[Op], scratch: Scratch, readers: Collection[str]) -> list[Op]:
    """Move each operation whose result is read once into its reader, wherever one primitive can do both."""
    reads, writes = Counter(home(x) for op in ops for x in op.ins), Counter(home(x) for op in ops for x in op.outs)
    done: list[Op | None] = []
    written = defaultdict[int, int](lambda: -1)  # where in `done` each buffer was last written

    def push(op: Op) -> None:
        for slot, made in enumerate(op.ins if op.name in readers else ()):
            buffer, at = home(made), written[home(made)]
            if buffer not in scratch or at < 0 or reads[buffer] != 1 or writes[buffer] != 1 or not (first := done[at]):
                continue
            if any(written[home(x)] > at for x in first.ins) or not (both := _join(first, op, slot)):
                continue
            if any(_overlaps(each, x) for each in both for x in each.ins):
                continue
            done[at], writes[home(op.out)] = None, writes[home(op.out)] + len(both) - 1
            for each in both:
                push(each)
            return
        written.update({home(x): len(done) for x in op.outs})
        done.append(op)

    for op in ops:
        push(op)
    return [op for op in done if op]


def _overlaps(op: Op, x: Tensor) -> bool:
    """Whether it might overwrite numbers of x before it has read them."""
    goes_in_step = op.name in FORMULAS or (op.name == "matmul" and x is op.ins[2])
    return home(x) == home(op.out) and not (goes_in_step and place(x) == place(op.out))


def by_need(ops: list[Op], varying: set[int]) -> tuple[list[Op], list[Op]]:
    """Those that need only the weights, and those that need the row. A buffer belongs wholly to one kind."""
    size = -1
    while size != len(varying):
        size = len(varying)
        varying |= {home(op.out) for op in ops if op.name == "require" or any(home(x) in varying for x in op.ins)}
        rewritten = {home(op.out) for op in ops if home(op.out) in varying}
        varying |= _read_between_writes(ops, rewritten)
    return [op for op in ops if home(op.out) not in varying], [op for op in ops if home(op.out) in varying]


def _read_between_writes(ops: list[Op], running: set[int]) -> set[int]:
    """Buffers that are written after an operation on the row has read them, and so cannot be finished ahead of it."""
    read, found = set[int](), set[int]()
    for op in ops:
        found |= {home(op.out)} & read
        if home(op.out) in running:
            read.update(map(home, op.ins))
    return found


def allocate(stages: list[Stage], scratch: Scratch, lasting: Collection[int] = ()) -> tuple[dict[int, int], int]:
    """Where each buffer lies in one workspace, and its size. The one freed last is still in the cache, so is next.

    Each thread uses again only what it has freed itself. What both have read is free once their stage is over.
    """
    last = {home(x): id(op) for stage in stages for op in chain(*stage) for x in (*op.outs, *op.ins)}
    size = {buffer: x.numel() + -x.numel() % LINE for buffer, x in scratch.items()}
    starts, free, end = dict[int, int](), defaultdict[tuple[int, int], list[int]](list), 0

    def layout(x: Tensor) -> tuple:
        return x.storage_offset(), x.shape, x.stride(), size[home(x)]

    for stage in stages:
        shared = set.intersection(*({home(x) for op in half for x in op.ins} for half in stage))
        for thread, op in ((thread, op) for thread, half in enumerate(stage) for op in half):
            outs = list(dict.fromkeys(map(home, op.outs)))
            dying = [b for b in dict.fromkeys(map(home, op.ins)) if b in size and last[b] == id(op)]
            dying = [
                buffer for buffer in dying if buffer not in outs and buffer not in lasting and buffer not in shared
            ]
            for out in (buffer for buffer in outs if buffer in size and buffer not in starts):
                alike = (b for b in dying if all(layout(x) == layout(op.out) for x in op.ins if home(x) == b))
                if out not in lasting and op.name in FORMULAS and (buffer := next(alike, None)):  # it works in place
                    starts[out] = starts[buffer]
                    dying.remove(buffer)
                elif out not in lasting and free[thread, size[out]]:
                    starts[out] = free[thread, size[out]].pop()
                else:
                    starts[out], end = end, end + size[out]
            for buffer in dying:
                free[thread, size[buffer]].append(starts[buffer])
        here = {id(op) for op in chain(*stage)}
        for buffer in sorted((b for b in shared if b in size and last[b] in here), key=starts.__getitem__):
            free[0, size[buffer]].append(starts[buffer])
    return starts, end


def program_for(ops: list[Op], address: Callable[[Tensor], int]) -> np.ndarray:
    return np.array([line for op in ops for line in _instructions(op, address)], np.int64).reshape(-1, FIELDS)


def _instructions(op: Op, address: Callable[[Tensor], int]) -> Iterator[list[int]]:
    """An instruction has three loops. Any others are unrolled."""
    if op.name == "kernel":
        yield op.extra.operation.instruction(
            [*map(address, op.ins[: len(op.extra.args)] + op.outs[len(op.extra.written) :])]
        )
        return
    if op.name.startswith("matmul"):
        name, operands = op.name, [op.out, *op.ins]
        loops = [(n, [x.stride(d) for x in operands]) for d, n in enumerate(op.out.shape)]
    else:
        name, operands, loops = _as_loops(op)
    starts, sizes = [address(x) for x in operands], [x.element_size() for x in operands]
    if name == "copy" and starts[0] == starts[1] and all(strides[0] == strides[1] for _, strides in loops):
        return
    for index in np.ndindex(*(n for n, _ in loops[:-3])):
        line = [PRIMITIVES.index(name), *(n for n, _ in loops[-3:]), *op.extra]
        for k, (start, size) in enumerate(zip(starts, sizes)):
            line.append(start + size * sum(i * strides[k] for i, (_, strides) in zip(index, loops)))
            line += [size * strides[k] for _, strides in loops[-3:]]
        yield line + [0] * (FIELDS - len(line))


def _as_loops(op: Op) -> tuple[str, list[Tensor], list[_Loop]]:
    """Its dimensions, merged and put in order, and the primitive that suits them."""
    name, operands = op.name, [op.out, *op.ins]
    loops: list[_Loop] = []
    given = [(n, [x.stride(d) for x in operands]) for d, n in enumerate(op.out.shape) if n > 1]
    for n, strides in sorted(given, key=lambda loop: loop[1][0] or max(loop[1])):
        inside = next((k for k, (m, own) in enumerate(loops) if [m * each for each in own] == strides), None)
        if inside is None:
            loops.append((n, strides))
        else:
            loops[inside] = n * loops[inside][0], loops[inside][1]

    def take(test: Callable[..., bool]) -> _Loop | None:
        return next((loops.pop(k) for k, (_, strides) in enumerate(loops) if test(*strides)), None)

    rows = None
    if name == "scatter_add" and (columns := take(lambda out, _, index: out and index)):
        pass  # along it no two sums meet, so none waits for the last
    elif name in ("gather", "scatter_add", "move", "require"):
        columns = take(lambda *_: True)
    elif name != "dot" or not (columns := take(lambda out, *ins: out == 0 and max(ins) == 1)):
        columns = take(lambda out, *_: out == 1)
        if name == "dot" and columns:  # a sum down the columns
            name, operands = "add(mul)", [*operands, op.out]
            *loops, columns = [(n, [*strides, strides[0]]) for n, strides in (*loops, columns)]
        elif name == "copy" and (not columns or columns[1][1] > 1):
            rows = columns and take(lambda _, source: source == 1)
            name, columns = "transpose" if rows else "move", columns or take(lambda *_: True)
    single = 1, [0] * len(operands)
    loops.sort(key=lambda loop: loop[0])
    return name, operands, [single, single, *loops, *([rows] if rows else []), columns or single]
