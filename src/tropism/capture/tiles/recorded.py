"""Records a function on one tile of its rows, and from then on launches a kernel in its place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from numba.core import event
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tropism.capture.calls import OnTape
from tropism.capture.gpu_recording import GpuRecording, launch
from tropism.capture.primitives import compact
from tropism.capture.recording import Recording, Ref, current_recording, home, whole
from tropism.capture.tape import agree
from tropism.capture.tiles import nvrtc
from tropism.capture.tiles.memory import Memory
from tropism.capture.tiles.plan import Plan
from tropism.capture.tiles.rows import are_independent
from tropism.capture.tiles.source import Place, Source
from tropism.capture.trees import leaves, mapped
from tropism.capture.watch import Refused, unwatched

FEWEST_ROWS = 256  # for which compiling pays
THREADS = 256
ROUGH_ROWS = 1 << 14  # from which a gradient's products are TensorFloat-32, whose rounding is far below its noise
_MOST_SUMS, _FEW_SUMS = 160, 48  # for each thread, whose registers hold them. With few, two blocks fit at once
_MOST_PASSES = 400


def in_tiles(function: Callable[..., Any], rows: Any, *shared: Any, size: int, summed: bool = False) -> Any:
    """`function(rows, *shared)`, where the first dimension of each tensor in `rows` counts independent rows.

    Its results have a row for each, or if `summed`, they and any gradients are sums over the rows. Inside a function
    that is captured on a GPU this is one kernel, with up to `size` rows in a tile, wherever one can do it all.
    """
    recording, count = current_recording(), len(next(leaves(rows)))
    if count < max(size, FEWEST_ROWS) or not (recording and hasattr(recording, "tiles")):
        return function(rows, *shared)
    if (known := recording.tiles) is None:
        recording.wants_tiles = True  # type: ignore[attr-defined]
        return function(rows, *shared)
    with unwatched(), torch._C.DisableTorchFunction():
        key = function, *map(_layout, leaves((rows, shared)))
    if key not in known and isinstance(recording, GpuRecording) and not recording.refusal:
        known[key] = _tiles_for(recording, function, rows, shared, size, summed)
    if not isinstance(tiles := known.get(key), Tiles):
        return function(rows, *shared)
    done = count - count % tiles.size
    results = tiles(rows, shared, done // tiles.size)
    if done == count:
        return results
    rest = iter(leaves(function(mapped(lambda x: x[done:], Tensor, rows), *shared)))
    return mapped(lambda x: x + next(rest) if summed else torch.cat([x, next(rest)]), Tensor, results)


def _layout(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def _tiles_for(
    outer: GpuRecording, function: Callable[..., Any], rows: Any, shared: tuple, size: int, summed: bool
) -> "Tiles | str":
    """With the largest tile that fits, or else why there are none."""
    compiling = event.trigger_event("numba:compiler_lock")  # for which a run's clock stands still
    with outer._pause(), torch._C._EnableTorchFunction(), unwatched(), compiling:
        try:
            for fewer in dict.fromkeys([size, max(size // 2, 1), max(size // 4, 1)]):
                given = mapped(lambda x, n=fewer: _copy(x[:n]), Tensor, rows), *mapped(_copy, Tensor, shared)  # type: ignore[misc]
                recording = _TileRecording(function, given)
                with _unseen():
                    tiles = Tiles.that_fit(recording, given, summed, outer, len(next(leaves(rows))) >= ROUGH_ROWS)
                if tiles:
                    return tiles if tiles.agree_with(function, rows, shared) else "they differ from PyTorch"
        except Refused as refusal:
            return str(refusal)
    return "no tile fits in shared memory"


@contextmanager
def _unseen() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def _copy(x: Tensor) -> Tensor:
    """In a buffer of its own, with the same strides."""
    values = compact(x)
    copy = torch.empty_strided(values.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(values)
    return copy.as_strided(x.shape, x.stride())


class _TileRecording(Recording):
    """It leaves no trace: it stops the function before a draw or a write, and sets the present gradients aside."""

    def __init__(self, function: Callable[..., Any], args: tuple) -> None:
        self.set_aside: dict[Tensor, Tensor | None] = {}
        already_watched: Any = SimpleNamespace(follow=lambda call: call())
        try:
            super().__init__(function, args, {}, already_watched)
        finally:
            with torch._C.DisableTorchFunction():  # the outer recording must not see that they were away
                for x, gradient in self.set_aside.items():
                    x.grad = gradient

    def _is_on_its_device(self, x: Tensor) -> bool:
        return True

    def refuse(self, cause: str) -> None:
        raise Refused(cause)

    def note_gradient(self, x: Tensor) -> None:
        if x.is_leaf and x.requires_grad and home(x) not in self._made and x not in self.set_aside:
            if x._backward_hooks or x._post_accumulate_grad_hooks:
                self.refuse("a gradient has a hook")
            self.set_aside[x] = x.grad
            x.grad = self.gradients_before[x] = None

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in operation.tags or "batch_norm" in operation.__name__:
            self.refuse(f"it uses {operation}")
        return super()._note(operation, args, kwargs)

    def _before_writing(self, ref: Ref) -> None:
        if ref.home in self._outside_homes:
            self.refuse("it writes to a tensor that it did not make")
        super()._before_writing(ref)


class Tiles:
    @classmethod
    def that_fit(
        cls, recording: Recording, given: tuple, summed: bool, outer: GpuRecording, rough: bool
    ) -> "Tiles | None":
        """None if there is too little shared memory for a tile of this size."""
        tile, chip = [x for x in leaves(given[0]) if x.numel()], nvrtc.chip_of(outer.device)
        arguments = {home(x) for x in leaves(given) if isinstance(x, Tensor)}
        if any(outer.has_made(ref) for ref in recording.outside if ref.home not in arguments):
            raise Refused("it reads a tensor that is not an argument, and does not last")
        for copy_weights in True, False:
            plan = Plan(recording, [*map(home, tile)], chip.capability, copy_weights, rough)
            outputs = [x for x in plan.outputs if x.numel()]
            if len(plan.running) > _MOST_PASSES or (summed and sum(map(Tensor.numel, outputs)) > _MOST_SUMS * THREADS):
                raise Refused("it is too large to gain")
            if 4 * (memory := Memory(plan, THREADS)).size <= chip.shared_bytes:
                if not are_independent(plan.ops, tile, [] if summed else outputs):
                    raise Refused("its rows depend on one another")
                return cls(recording, plan, memory, given, summed, outer.device)
        return None

    def __init__(
        self, recording: Recording, plan: Plan, memory: Memory, given: tuple, summed: bool, device: torch.device
    ) -> None:
        self.size, self._summed, self._device = len(next(leaves(given))), summed, device
        self._results, self._shapes = plan.results, [x.shape for x in plan.outputs]
        self._parameters = [x for x, gradient in plan.gradients.items() if gradient is not None]
        rows, arguments = [*leaves(given[0])], [x for x in leaves(given) if isinstance(x, Tensor)]
        places = {
            home(x): Place(n, each_tile=self.size * x.stride(0) if n < len(rows) else 0)
            for n, x in enumerate(arguments)
        }
        sizes = [x.numel() for x in plan.outputs]
        for n, (x, start) in enumerate(zip(plan.outputs, accumulate(sizes, initial=0))):
            own = (
                Place(len(arguments), start, each_block=sum(sizes))
                if summed
                else Place(len(arguments) + n, 0, sizes[n])
            )
            places[home(x)] = own
        self._lasting: list[Tensor] = []  # whole buffers: of weights, of tables and of constants
        first, outside = len(arguments) + (1 if summed else len(sizes)), {ref.home for ref in recording.outside}
        for op in plan.ops:
            for x in (x for x in op.ins if home(x) not in plan.scratch and home(x) not in places):
                if home(x) in outside or op.name in ("gather", "move") or len(whole(x).unique()) > 1:
                    places[home(x)] = Place(first + len(self._lasting))
                    self._lasting.append(whole(x).to(device))
        two_fit = 8 * memory.size < nvrtc.chip_of(device).shared_bytes and sum(sizes) * summed <= _FEW_SUMS * THREADS
        self.source = Source(plan, memory, places, THREADS, blocks=2 if two_fit else 1).text
        try:
            self._kernel = nvrtc.Kernel(self.source, THREADS, 4 * memory.size, device)
        except (ImportError, RuntimeError) as error:
            raise Refused(f"it cannot be compiled: {error}") from error

    def __call__(self, rows: Any, shared: tuple, tiles: int) -> Any:
        outputs = self._outputs(rows, shared, tiles)
        gradients = dict(zip(self._parameters, outputs))
        if adding := [x for x in gradients if x.grad is not None]:
            torch._foreach_add_([x.grad for x in adding], [gradients.pop(x) for x in adding])  # type: ignore[misc]
        for x, gradient in gradients.items():
            x.grad = gradient
        results = iter(outputs[len(self._parameters) :])
        return mapped(lambda _: next(results), OnTape, self._results)

    def _outputs(self, rows: Any, shared: tuple, tiles: int) -> list[Tensor]:
        blocks, new = (
            min(tiles, self._kernel.most_blocks),
            partial(torch.empty, dtype=torch.float32, device=self._device),
        )
        sizes = [shape.numel() for shape in self._shapes]
        outputs = [new(blocks, sum(sizes))] if self._summed else [new(tiles * n, *rest) for n, *rest in self._shapes]
        arguments = [x for x in leaves((rows, shared)) if isinstance(x, Tensor)]
        launch(partial(self._kernel, blocks, tiles), *arguments, *outputs, *self._lasting, writes=outputs)
        if self._summed:  # in a fixed order, so that a run repeats exactly
            return [x.view(shape) for x, shape in zip(outputs[0].sum(0).split(sizes), self._shapes)]
        return outputs

    def agree_with(self, function: Callable[..., Any], rows: Any, shared: tuple) -> bool:
        tiles, before = len(next(leaves(rows))) // self.size, {x: x.grad for x in self._parameters}
        ours = self._outputs(rows, shared, tiles)
        try:
            for x in before:
                x.grad = None
            results = function(mapped(lambda x: x[: tiles * self.size], Tensor, rows), *shared)
            return agree([*zip(ours, [*(x.grad for x in before), *leaves(results)], strict=True)])
        finally:
            for x, gradient in before.items():
                x.grad = gradient
