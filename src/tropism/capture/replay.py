"""One tape of a captured function: what it takes for granted, and how arguments and gradients reach it."""

from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropism.capture.calls import OptimizerCall
from tropism.capture.gpu_recording import GpuRecording
from tropism.capture.graph import Graph
from tropism.capture.recording import Recording, Ref, home
from tropism.capture.schedule import Partner
from tropism.capture.tape import Tape
from tropism.capture.trees import leaves
from tropism.capture.watch import PLAIN, Refused, Watch
from tropism.devices import pinned, upload
from tropism.errors import UsageError


class Replay:
    """A tape or a graph, with its arguments' tensors and all that it takes for granted."""

    def __init__(self, recording: Recording, watch: Watch, inputs: list[Tensor], threads: int) -> None:
        watch.add(list(recording.outside.values()))
        if refusal := recording.refusal or watch.refusal:
            raise Refused(refusal)
        if change := watch.finish():
            recording.may_pass = True
            raise Refused(f"it changes `{change}`")
        results = list(leaves(recording.result))
        if any(map(recording.needs_gradient, results)):
            raise Refused("its result needs a gradient: call `backward` inside it, or `.detach()` what it returns")
        if strange := [x for x in results if not isinstance(x, (Tensor, *PLAIN))]:
            raise Refused(f"it returns a {type(strange[0]).__name__}, and not tensors in tuples, lists or dicts")
        self._tape: Any = Graph(recording) if isinstance(recording, GpuRecording) else Tape(recording, threads)
        self._watch, self._inputs, self._written = watch, inputs, written_inputs(recording, inputs)
        self._arrays = [] if isinstance(self._tape, Graph) else [x.numpy() for x in inputs]
        used = {ref.home for ref in recording.outside} | {home(x) for x in results if isinstance(x, Tensor)}
        self._read_on_gpu = [(n, x) for n, x in enumerate(inputs) if not self._arrays and home(x) in used]
        self._steps = [call for call in self._tape.calls if isinstance(call, OptimizerCall)]
        self._changes = [x for ref, x in recording.outside.items() if ref.home in recording.before]
        self._hazards = _written_before_reading(recording, inputs)
        self._trained = self._present_parameters()
        self._note_gradients(recording)
        self.keeps_gradients = not self._tape.gradients

    def _note_gradients(self, recording: Recording) -> None:
        """A `.grad` that it reads is copied in and out if it is another tensor next time. All must be there or not."""
        before, used = recording.gradients_before, {ref.home for ref in recording.outside}
        self._parameters = list(before)
        self._had = [gradient is None for gradient in before.values()]
        self._read = [(x, grad) for x, grad in before.items() if grad is not None and home(grad) in used]
        self._moved: list[Any] = []  # those whose `.grad` is now another tensor

    def _present_parameters(self) -> list[Tensor]:
        return [x for call in self._steps for group in call.optimizer.param_groups for x in group["params"]]

    def changed(self) -> str | None:
        trained = self._present_parameters()
        if len(trained) != len(self._trained) or not all(map(is_, trained, self._trained)):
            return "an optimiser's parameters"
        if [x.grad is None for x in self._parameters] != self._had:
            return ".grad"
        for call in self._steps:
            call.step.look_again()
        self._moved = [(x, own) for x, own in self._read if x.grad is not own]
        return "autocast" if torch.is_autocast_enabled("cpu") else self._watch.changed()

    def first(self, recording: Recording, numbers: list[Any]) -> Any:
        """Even the recorded call gives the tape's numbers, so that it does not matter which call that was."""
        self._tape.verify(recording)
        for x, gradient in recording.gradients_before.items():
            x.grad = gradient
        return self(numbers, as_recorded=True)

    def __call__(self, numbers: list[Any], as_recorded: bool = False, partner: Partner | None = None) -> Any:
        if self._hazards:
            self._refuse_aliases(numbers)
        for array, x in zip(self._arrays, numbers):
            array[...] = x.numpy() if isinstance(x, Tensor) else x
        for n, own in self._read_on_gpu:
            x = pinned(numbers[n]) if isinstance(numbers[n], np.ndarray) else numbers[n]
            own.copy_(x, non_blocking=True) if isinstance(x, Tensor) else own.fill_(x)
        others = [(x.grad, own, own.clone()) for x, own in self._moved]
        for present, own, _ in others:
            own.copy_(present)
        self._tape.run(as_recorded, partner)
        for present, own, before in others:
            present.copy_(own)
            own.copy_(before)
        for x, gradient in self._tape.gradients.items():
            x.grad = gradient and gradient.read()
        if self._written:
            copy_back(self._inputs, numbers, self._written)
        torch.autograd.graph.increment_version(self._changes)
        return self._tape.outputs()

    def _refuse_aliases(self, numbers: list[Any]) -> None:
        """A tape reads a copy of each argument, which would miss a write to the same tensor by another name."""
        given = {home(own): x for own, x in zip(self._inputs, numbers) if isinstance(x, Tensor | np.ndarray)}
        for own in self._hazards.keys() & given.keys():
            x, written = given[own], self._hazards[own]
            is_state = isinstance(x, Tensor) and home(x) in written
            if is_state or any(_share_memory(x, given[each]) for each in written & given.keys()):
                raise UsageError(
                    "A captured function changes, by another name, a tensor that it is given and then reads. "
                    "Give it a copy."
                )

    @property
    def is_plain(self) -> bool:
        """Whether a call has nothing to do but copy its arrays in, and replay."""
        return self.keeps_gradients and not (self._moved or self._written) and self._tape.output_array is not None

    def numbers(self, numbers: list[Any], partner: Partner | None) -> Any:
        for array, x in zip(self._arrays, numbers):
            array[...] = x
        if not self._tape.calls:
            self._tape.run(False, partner)
        else:
            with torch._C.DisableTorchFunction():
                self._tape.run(False, partner)
        return self._tape.output_array.copy()


def _share_memory(a: Any, b: Any) -> bool:
    on_gpu = [x for x in (a, b) if isinstance(x, Tensor) and not x.is_cpu]
    return len(on_gpu) == 2 and home(a) == home(b) if on_gpu else np.shares_memory(a, b)


def as_tensor(x: Any, gpu: torch.device | None = None) -> Tensor:
    if gpu and not isinstance(x, Tensor):
        return upload(x, gpu)
    if isinstance(x, np.ndarray):
        return torch.from_numpy(x if x.flags.writeable and min(x.strides, default=0) >= 0 else x.copy())
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32)


def written_inputs(recording: Recording, inputs: list[Tensor]) -> list[int]:
    return [n for n, x in enumerate(inputs) if home(x) in recording.before]


def _written_before_reading(recording: Recording, inputs: list[Tensor]) -> dict[int, set[int]]:
    """For each argument's buffer, the other outside buffers that have been written by the time that it is last read."""
    homes, written, found = set(map(home, inputs)), set[int](), dict[int, set[int]]()
    for step in recording.steps:
        for each in {x.home for x in leaves(step.args) if isinstance(x, Ref)} & homes if written else ():
            found[each] = written - {each}
        written |= {ref.home for ref in step.written if ref.home in recording.before}
    return found


def copy_back(inputs: list[Tensor], numbers: list[Any], which: Any) -> None:
    for n in which:
        if isinstance(numbers[n], Tensor | np.ndarray):
            given = as_tensor(numbers[n])
            if not torch.equal(given, changed := inputs[n].detach().to(given.device)):
                given.copy_(changed)
