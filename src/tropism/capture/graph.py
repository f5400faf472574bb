"""What stands in a tape's place on a GPU: CUDA graphs, and between them the steps of any of PyTorch's optimisers.

Such a step is taken by the optimiser itself, since a graph would keep the rate and the count of steps that it had.
"""

import gc
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tropism.capture.calls import OptimizerCall
from tropism.capture.gpu_recording import GpuRecording, as_in_a_graph
from tropism.capture.recording import Recording, Step
from tropism.capture.tape import agree
from tropism.capture.trees import leaves, mapped
from tropism.capture.watch import Refused, Watch


class _Gradient(NamedTuple):
    tensor: Tensor  # in a graph's own memory

    def read(self) -> Tensor:
        return self.tensor.clone()


class Graph:
    """Making one captures the function, and compares a replay with the recording, which is then undone.

    If either fails it raises `Refused`, and everything is left as a call in plain PyTorch leaves it.
    """

    output_array = None

    def __init__(self, recording: GpuRecording) -> None:
        first = recording
        if first.wants_tiles:  # only now, so that a function which is refused has never been rounded otherwise
            recording.undo()
            with _as_it_was_called(recording):
                call = recording.function, recording.args, recording.kwargs
                recording = GpuRecording(*call, Watch(), recording.device, tiled=True)
        self.tiles = recording.tiles  # with constants that the graphs read
        expected = [x.clone() for x in _outcome(recording, recording.result)]
        recording.undo()
        try:
            with _as_it_was_called(recording):
                capture = _Capture(recording)
            agrees = _agree(_outcome(recording, capture.result), expected, recording)
            cause = "" if agrees else "its graph did not give what PyTorch gave"
        except Exception as error:  # plain PyTorch has just run it, so the fault is the capture's
            cause = f"CUDA could not capture it: {str(error).strip().partition(chr(10))[0]}"
            _recover(recording)
        new = {x: x.grad for x, before in recording.gradients_before.items() if x.grad is not before}
        recording.undo()
        if cause:
            with _as_it_was_called(recording):
                first.result = recording.function(*recording.args, **recording.kwargs)
            raise Refused(cause)
        self._parts, self._outputs = capture.parts, mapped(Tensor.detach, Tensor, capture.result)
        self.calls = [part for part in self._parts if isinstance(part, OptimizerCall)]
        self.gradients = {x: None if gradient is None else _Gradient(gradient) for x, gradient in new.items()}

    def verify(self, recording: Recording) -> None:
        """It was verified as it was made."""

    def run(self, *_: Any) -> None:
        for part in self._parts:
            part.step() if isinstance(part, OptimizerCall) else part.replay()

    def outputs(self) -> Any:
        return mapped(Tensor.clone, Tensor, self._outputs)


class _Capture(Recording):
    """The same call again, as CUDA captures it. Nothing runs in a capture, so each graph is replayed as it ends."""

    def __init__(self, first: GpuRecording) -> None:
        self.parts: list[Any] = []
        self.tiles = first.tiles
        self._first, self._is_capturing, watch = first, False, Watch()
        with as_in_a_graph(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as after an optimiser's step, it may be
            self._begin()
            try:
                super().__init__(first.function, first.args, first.kwargs, watch)
            except BaseException:
                if self._is_capturing:
                    with suppress(RuntimeError):
                        self.parts[-1].capture_end()
                raise
            self._end()

    def _begin(self) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            graph, pool = self._first.cuda.CUDAGraph(), [each.pool() for each in self.parts[:1]]
            for generator in self._first.generators:
                graph.register_generator_state(generator)
            graph.capture_begin(*pool, capture_error_mode="thread_local")
        self.parts.append(graph)
        self._is_capturing = True

    def _end(self) -> None:
        self._is_capturing = False
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.parts[-1].capture_end()
            self.parts[-1].replay()

    def before_optimizer(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth == 1:
            self._end()
            weights = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
            step = Step(optimizer, [], {"parameters": weights}, None, [], "")
            self.parts.append(OptimizerCall(step, [x.grad for x in weights]))

    def after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._begin()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """It notes nothing. But PyTorch chooses some operations by whether a mode is watching, so one must be."""
        return operation(*args, **kwargs or {})

    def _note_results(self) -> None:
        """The first recording has them."""


@contextmanager
def _as_it_was_called(recording: GpuRecording) -> Iterator[None]:
    with torch._C._EnableTorchFunction(), torch.set_grad_enabled(recording.is_grad_enabled), ExitStack() as stack:
        if gc.isenabled():  # freeing an old graph would break a capture
            stack.callback(gc.enable)
            gc.disable()
        yield


def _outcome(recording: GpuRecording, result: Any) -> list[Tensor]:
    """All that a call has done: the buffers that it wrote to, its results, the gradients, and its random draws."""
    gradients = [x.grad for x in recording.gradients_before]
    found = [*(buffer for buffer, _ in recording.before.values()), *leaves(result), *gradients]
    return [x.detach() for x in found if isinstance(x, Tensor)] + recording.generator_states()


def _agree(ours: list[Tensor], theirs: list[Tensor], recording: GpuRecording) -> bool:
    """The same kernels should give the same bits. If not, a buffer is judged by its change, which may be small."""
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    starts = [before for _, before in recording.before.values()]
    for n, (mine, expected) in enumerate(zip(ours, theirs)):
        if not torch.equal(mine, expected):
            start = starts[n].double() if n < len(starts) else 0.0
            if not mine.is_floating_point() or not agree([(mine.double() - start, expected.double() - start)]):
                return False
    return True


def _recover(recording: GpuRecording) -> None:
    """After a capture that broke, older versions of PyTorch draw no random numbers until another has ended well."""
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        graph = recording.cuda.CUDAGraph()
        for generator in recording.generators:
            graph.register_generator_state(generator)
        graph.capture_begin(capture_error_mode="thread_local")
        graph.capture_end()


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """CUDA cannot capture its default stream. A recording uses this one too, so that cuBLAS is set up for it."""
    cuda, side = torch.get_device_module(device), _side_stream(device)
    main = cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
