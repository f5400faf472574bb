"""Whether the rows of a tile are independent. If not, tiles would give other results than a whole batch does."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tropism.capture.primitives import Op
from tropism.capture.recording import home, whole
from tropism.capture.tiles.memory import offsets, reach


def are_independent(ops: list[Op], tile: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Sums over rows may be taken, but must not meet a single row's numbers again, or reach the per-row `outputs`.

    Each number is marked with the first row that it depends on, and the negative of the last.
    """
    marks: dict[int, np.ndarray] = {}

    def read(x: Tensor) -> np.ndarray:
        return marks[home(x)][offsets(x)] if home(x) in marks else np.full([1] * x.ndim + [2], np.inf)

    def write(x: Tensor, found: np.ndarray) -> None:
        marks.setdefault(home(x), np.full((len(whole(x)), 2), np.inf))[offsets(x)] = found

    def own(x: Tensor) -> np.ndarray:
        return np.arange(len(x)).reshape(-1, *[1] * x.ndim) * [1, -1]

    for x in (x for x in tile if x.stride(0)):
        write(x, own(x))
    for op in (op for op in ops if op.name != "require"):
        ins = [read(x) for x in op.ins]
        if op.name == "gather" and home(op.ins[0]) in marks:
            ins[0] = read(reach(op.ins[0], op)).min(0)
        spans = [-x.sum(-1) for x in ins]
        if any((each > 0).any() for each in spans) and any((each == 0).any() for each in spans):
            return False
        if op.name == "matmul":
            write(op.out, np.minimum(ins[0].min(1)[:, None], ins[1].min(0)[None]))
            continue
        found = np.min(np.broadcast_arrays(*ins), 0)
        summed = tuple(d for d, n in enumerate(op.out.shape) if n == 1 or not op.out.stride(d))
        found = found.min(summed, keepdims=True)
        if op.name == "scatter_add":
            write(reach(op.out, op), np.minimum(read(reach(op.out, op)), found))
        else:
            write(op.out, found)
    return all((read(x) >= own(x)).all() for x in outputs)
