"""Runs a function on a GPU for real, and notes what a graph of it must know, and whatever a graph could not hold."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tropism.capture.one_row import unvalidated
from tropism.capture.recording import Recording, Ref, Step, current_recording, home, written_by
from tropism.capture.trees import leaves
from tropism.capture.watch import Watch, unwatched

_WAITS = "called a synchronizing CUDA operation"


class GpuRecording(Recording):
    """CUDA records the operations, so this keeps only the outside tensors that each one reads and writes."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        watch: Watch,
        device: torch.device,
        tiled: bool = False,
    ) -> None:
        """Unless it is `tiled`, `in_tiles` only calls its function, and says that it `wants_tiles`."""
        self.device, self.cuda = device, torch.get_device_module(device)
        self.function, self.args, self.kwargs, self.is_grad_enabled = function, args, kwargs, torch.is_grad_enabled()
        self.generators: dict[torch.Generator, Tensor] = {}  # those that it named, and their states before
        self.tiles: dict[tuple, Any] | None = {} if tiled else None  # each function's kernel, or why it has none
        self.wants_tiles = False
        self._default_generator = self.cuda.get_rng_state(device)
        with self._noticing_waits(), as_in_a_graph():
            super().__init__(function, args, kwargs, watch)
        self.may_pass |= self.refusal is not None  # a first call may send constants to the GPU

    def generator_states(self) -> list[Tensor]:
        return [self.cuda.get_rng_state(self.device), *(generator.get_state() for generator in self.generators)]

    def undo(self) -> None:
        super().undo()
        for x, gradient in self.gradients_before.items():
            x.grad = gradient
        self.cuda.set_rng_state(self._default_generator, self.device)
        for generator, state in self.generators.items():
            generator.set_state(state)

    def has_made(self, ref: Ref) -> bool:
        return ref.home in self._made

    def note_use(self, operation: Any, used: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        refs, changed = (
            [ref for x in each if (ref := self._known(x)) and ref.home in self._outside_homes]
            for each in (used, written)
        )
        for ref in changed:
            self._before_writing(ref)
        if refs:
            self.steps.append(Step(operation, refs, {}, None, changed, ""))

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = operation.overloadpacket.__name__, list(leaves((args, kwargs)))
        used = [] if name == "lift_fresh" else [x for x in given if isinstance(x, Tensor)]
        self.note_use(operation, used, written_by(operation, args, kwargs))
        for generator in (x for x in given if isinstance(x, torch.Generator)):
            self.generators.setdefault(generator, generator.get_state())
        is_on_gpu = not all(x.is_cpu for x in used)
        if is_on_gpu and torch.Tag.data_dependent_output in operation.tags:
            self.refuse("it reads a tensor's value into Python, as `.item()` and `if` do")
        elif torch.Tag.dynamic_output_shape in operation.tags and name in ("nonzero", "masked_select"):
            self.refuse("a tensor's shape depends on its values")
        result = operation(*args, **kwargs)
        made = [x for x in leaves(result) if isinstance(x, Tensor) and self._is_plain(x)]
        self._made |= set(map(home, made)) - self._outside_homes
        on_host = [x for x in (*used, *made) if x.is_cpu and x.numel()]
        if on_host and not all(x.is_cpu for x in (*used, *made)):  # a lone number may be passed to a kernel by value
            if name in ("copy_", "_to_copy") or any(x.ndim for x in on_host):
                self.refuse("it copies a tensor between the CPU and the GPU")
        elif on_host and torch.Tag.nondeterministic_seeded in operation.tags:
            self.refuse("it draws random numbers on the CPU")
        elif name == "set_":
            self.refuse(f"it uses {operation}")
        return result

    def _is_plain(self, x: Tensor) -> bool:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            self.refuse("it uses a tensor that is sparse, nested or of a subclass")
        return not self.refusal

    def _known(self, x: Tensor) -> Any:
        if not self._is_plain(x):
            return None
        self.note_gradient(x)
        ref = Ref(x.detach(), home(x))
        if x.numel() and ref.home not in self._made and ref.home not in self._outside_homes:
            if x.device != self.device:
                self.refuse(f"it uses a tensor that is on {x.device}, and not on {self.device}")
            self._outside_homes.add(ref.home)
            self.outside[ref] = x
        return ref

    @contextmanager
    def _noticing_waits(self) -> Iterator[None]:
        """Some operations wait for the GPU deep inside. That would break a capture, which is hard to recover from."""
        show, mode = warnings.showwarning, self.cuda.get_sync_debug_mode()

        def notice(message: Any, *rest: Any) -> None:
            if _WAITS not in str(message):
                show(message, *rest)
            elif not self._paused:
                self.refuse("it waits for the GPU, as a copy to or from the CPU or a shape that depends on values does")

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", f".*{_WAITS}")
            warnings.showwarning = notice  # type: ignore[assignment]
            self.cuda.set_sync_debug_mode(1)
            try:
                yield
            finally:
                self.cuda.set_sync_debug_mode(mode)


@contextmanager
def as_in_a_graph() -> Iterator[None]:
    """Distributions do not wait to check their arguments, and a backward pass stays on the thread that is watched."""
    with unvalidated(), torch.autograd.set_multithreading_enabled(False):
        yield


def launch(kernel: Callable[..., None], *args: Any, writes: Any) -> None:
    """Call a GPU kernel that is not PyTorch's. Of the tensors among its arguments, it changes those in `writes`."""
    with unwatched(), torch._C.DisableTorchFunction():
        if isinstance(recording := current_recording(), GpuRecording) and not recording._paused:
            with recording._pause():
                recording.note_use(kernel, [x for x in leaves(args) if isinstance(x, Tensor)], list(leaves(writes)))
        kernel(*args)
