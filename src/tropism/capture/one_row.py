"""A function of one row, recorded as a program that needs no PyTorch. `kernels/row_programs.py` has the layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from tropism.capture.lowering import is_large, lower
from tropism.capture.planner import allocate, by_need, program_for, simplified
from tropism.capture.recording import Recording, home, whole
from tropism.capture.rules import Rules
from tropism.capture.schedule import Stage
from tropism.capture.tape import agree
from tropism.capture.watch import Refused, Watch
from tropism.kernels import row_programs
from tropism.kernels.interpreter import FIELDS, interpret
from tropism.kernels.vectors import LINE, aligned, gather_changes


@contextmanager
def unvalidated() -> Iterator[None]:
    """Inside it, `torch.distributions` checks no arguments, which would tie a result to parts that it does not need."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


class OneRow:
    """`function` takes float32 [1, inputs] to [1, outputs]. It raises `Refused` unless kernels can do it all."""

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor, padded: bool = True) -> None:
        """`padded` matrices are faster in our kernels, and larger."""
        with torch.no_grad(), unvalidated():
            function(example.clone())  # a first call may fill a cache, which would count as a change
            self._watch = Watch(function)
            recording = Recording(function, (example,), {}, self._watch)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            self._watch.add(list(recording.outside.values()))
            change = self._watch.finish()
            if refusal := recording.refusal or self._watch.refusal or (change and f"it changes `{change}`"):
                raise Refused(refusal)
            self._lay_out(recording, example, padded)
            self._verify(recording.before.get(home(example), [example])[-1], recording.result)

    def _lay_out(self, recording: Recording, example: Tensor, padded: bool) -> None:
        lowering = lower(recording, partial(Rules, weights_are_fixed=padded))
        self._counters = lowering.small_counters
        scratch, result = lowering.rules.scratch, lowering.outputs.tensor
        for op in lowering.rules.ops:  # a draw that nothing reads need not be made
            if op.name == "call" and op.extra.outcome is not None:
                op.extra.has_effects = False
        ops = simplified(lowering.rules.ops, scratch)
        if call := next((op.extra for op in ops if op.name == "call"), None):
            raise Refused(f"no kernel does {call.name} ({call.line})")
        if any(op.name == "kernel" for op in ops):
            raise Refused("it unrolls a core")
        self.inputs, self.outputs = example.numel(), result.numel()
        preparing, running = by_need(ops, varying={home(example), home(result)})
        changed = recording.before.keys() - {home(example)}  # weights may be, by themselves alone, as by a clamp
        weights = {home(x) for x in recording.outside.values() if not x.grad_fn and x.is_floating_point()}
        if changed - weights or changed & {home(op.out) for op in running} or _has_moved(recording, changed):
            raise Refused("it changes a buffer or a weight")
        self.running, self.scratch, self.ends = running, scratch, (example, result)
        starts, size = allocate([Stage(preparing + running, [])], scratch, lasting={home(op.out) for op in preparing})
        used = [example, result, *(x for op in ops for x in (op.out, *op.ins))]
        buffers = {home(x): whole(x) for x in used if home(x) not in scratch}
        outside = {ref.home for ref in recording.outside} - {home(example)}
        self._weights = [buffers.pop(each) for each in list(buffers) if each in outside]
        lengths = [len(program_for(some, home)) for some in (preparing, running)]

        first = _padded(2 * (row_programs.HEADER + FIELDS * sum(lengths)))
        self._edges = np.array([*accumulate(map(_words, self._weights), initial=first)])
        self._sources = np.array([home(x) for x in self._weights], np.int64)
        others = [*accumulate((_padded(_words(x)) for x in buffers.values()), initial=_padded(self._edges[-1]))]
        self._places = dict(zip(self._sources.tolist(), self._edges.tolist())) | dict(zip(buffers, others))
        places = self._places | {buffer: others[-1] + start for buffer, start in starts.items()}

        self.blank = aligned(_padded(others[-1] + size))
        self.blank.fill(0)
        for buffer, x in buffers.items():
            self.blank[places[buffer] :].view(np.uint8)[: x.nbytes] = x.numpy().view(np.uint8)
        self._offset = lambda x: 4 * places[home(x)] + x.data_ptr() - home(x)
        self._programs = [program_for(some, self._offset) for some in (preparing, running)]
        header = np.concatenate([lengths, [places[home(example)], places[home(result)]], *self._programs], axis=None)
        self.blank.view(np.int64)[: len(header)] = header
        self._example, self._result = places[home(example)], places[home(result)]
        self.copy_weights(self.blank)

    def _verify(self, example: Tensor, expected: Tensor) -> None:
        memory = self._verified = aligned(len(self.blank))
        memory[:] = self.blank
        memory[self._example :][: self.inputs] = example.numpy().ravel()
        is_done = all(interpret(program, memory.ctypes.data) == len(program) for program in self._programs)
        if not (is_done and agree([(torch.from_numpy(memory[self._result :][: self.outputs]), expected.flatten())])):
            raise Refused("its replay did not give what PyTorch gave")

    def constant(self, x: Tensor) -> np.ndarray:
        """The numbers of an operand of `running` that does not depend on the row."""
        strides = [stride * x.element_size() for stride in x.stride()]
        return np.ndarray(x.shape, x.numpy().dtype, self._verified, self._offset(x), strides)

    def copy_weights(self, memory: np.ndarray) -> bool:
        """Bring a copy of `blank` up to date with the tensors that the function reads. True if any had changed."""
        return gather_changes(self._sources, self._edges, memory)

    def places_of(self, weights: Tensor) -> np.ndarray | None:
        """Where each of a tensor's entries lies in the vector. None if the function does not use it."""
        if (start := self._places.get(home(weights))) is None:
            return None
        numbers = torch.arange(start, start + len(whole(weights)))
        return numbers.as_strided(weights.shape, weights.stride(), weights.storage_offset()).numpy()

    def changed(self) -> bool:
        """Whether the function may now compute something else, other than by its tensors' values."""
        with torch._C.DisableTorchFunction():
            return self._watch.changed() is not None or any(map(is_large, self._counters))


def _has_moved(recording: Recording, buffers: set[int]) -> bool:
    return not all(torch.equal(*recording.before[buffer]) for buffer in buffers)


def _words(x: Tensor) -> int:
    return -(-x.nbytes // 4)


def _padded(size: int) -> int:
    return int(size + -size % LINE)
