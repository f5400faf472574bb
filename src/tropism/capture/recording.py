"""Runs a function for real, and notes each operation that reaches ATen, PyTorch's library of tensor operations."""

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tropism.capture import optimizers
from tropism.capture.trees import leaves, mapped
from tropism.capture.watch import Watch, unwatched, users_line

aten = torch.ops.aten
_BLANKS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_FACTORIES = {
    *_BLANKS,
    "lift_fresh",
    *(form.format(x) for x in ("zeros", "ones", "full") for form in ("new_{}", "{}_like")),
}
"""Their results depend on no tensor's numbers."""
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__repr__", "__reduce_ex__"}
_CONVERTS = {"__float__", "__int__", "__index__"}
_TAKE_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}
"""PyTorch reads the values of any tensors in the list, and does not report it."""
_ATTENTION = {functional.scaled_dot_product_attention, functional.multi_head_attention_forward}
_MOST_STEPS, _MOST_BYTES = 50_000, 2**29
_MOST_CONVOLVED = 3e6  # products in one convolution. Beyond that, PyTorch's own overhead no longer matters
_WIDEST = 768  # of a matrix product's three sides. Beyond that, PyTorch's is the faster


_thread = threading.local()


def current_recording() -> "Recording | None":
    """The one that this thread is making, if any."""
    return getattr(_thread, "recording", None)


def home(x: Tensor) -> int:
    """Which buffer a tensor is a view of."""
    return x.untyped_storage().data_ptr()


def place(x: Tensor) -> tuple:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def whole(x: Tensor) -> Tensor:
    """All of the buffer that a tensor is a view of."""
    return x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


@dataclass(frozen=True, eq=False)
class Ref:
    """A tensor in a recording."""

    tensor: Tensor = field(repr=False)
    home: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype


class Step(NamedTuple):
    operation: Any  # one of ATen's, an optimiser, or an `OwnKernel`
    args: Any  # with a `Ref` for each tensor, as the next two have
    kwargs: dict[str, Any]
    result: Any
    written: list[Ref]
    line: str
    outcome: list[Tensor] | None = None  # what a random draw gave, or an optimiser's new weights


class Recording(TorchDispatchMode):
    """It notes a `refusal` where a tape could not follow, and never interrupts the function."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:  # or else the first operation imports torch._dynamo, which takes a second
        return False

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], watch: Watch) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self.is_heavy = False  # whether it is refused only because PyTorch would be as fast
        self.may_pass = False  # whether the next call may not be
        self.outside: dict[Ref, Tensor] = {}  # what it used and did not make
        self.constants: dict[Ref, Tensor] = {}  # what it made from nothing, as they were at first
        self.last_write: dict[int, int] = {}  # home: step
        self.before: dict[int, tuple[Tensor, Tensor]] = {}  # home: an outside buffer, and what it held
        self.states_before: dict[Optimizer, Any] = {}
        self.gradients_before: dict[Tensor, Tensor | None] = {}  # of each parameter that it used
        self.spent: set[Any] = set()  # autograd's nodes that a backward pass has freed
        self._scribbled: dict[int, tuple[Tensor, Tensor]] = {}  # as `before`, for what optimisers wrote to
        self._settings: list[tuple[Optimizer, list[Any]]] = []  # at each step
        self._refs: dict[tuple, Ref] = {}  # while they keep their tensors, no address is used twice
        self._made: set[int] = set()
        self._outside_homes: set[int] = set()
        self._constant: set[int] = set()
        self._validities: set[Ref] = set()
        self._bytes, self._paused = 0, False
        self._depth = 0  # of optimisers' steps, which may call one another
        with ExitStack() as entered:
            entered.enter_context(_Functions(self))
            entered.enter_context(self)
            entered.callback(setattr, _thread, "recording", current_recording())
            _thread.recording = self
            self.result = watch.follow(lambda: function(*args, **kwargs))
        with self._pause():
            self._note_results()

    def _note_results(self) -> None:
        if not all(all(map(is_, _settings_of(optimizer), then)) for optimizer, then in self._settings):
            self.refusal = self.refusal or "it changes its optimiser's settings"
        self.outputs = mapped(self._known, Tensor, self.result)
        self.new_gradients = {
            x: None if x.grad is None else self._known(x.grad)
            for x, before in list(self.gradients_before.items())
            if x.grad is not before
        }

    def refuse(self, cause: str) -> None:
        self.refusal = self.refusal or f"{cause} ({users_line()})"

    def needs_gradient(self, x: Any) -> bool:
        """Whether a caller could still call `backward` on a result."""
        return isinstance(x, Tensor) and x.grad_fn is not None and not _graph(x) & self.spent

    def note_gradient(self, x: Tensor) -> None:
        if torch.nn.parameter.is_lazy(x):
            return
        if x.is_leaf and x.requires_grad and x.layout == torch.strided and home(x) not in self._made:
            self.gradients_before.setdefault(x, x.grad)

    def as_one_step(self, operation: Any, inputs: list[Tensor], changes: Any, run: Callable[[], list[Tensor]]) -> Any:
        """Note a kernel of our own. Its `outcome` has its inputs and what it changes, and then that and its results."""
        with self._pause(), unwatched():
            given, changed = mapped(self._known, Tensor, (inputs, [*changes]))
            if self.refusal:
                return run()
            for ref in changed:
                self._before_writing(ref)
            before, results = [x.detach().clone() for x in (*inputs, *changes)], run()
            outcome = [*before, *(x.detach().clone() for x in (*changes, *results))]
            self.steps.append(Step(operation, given, {}, [*map(self._new, results)], changed, users_line(), outcome))
        return results

    def undo(self) -> None:
        """Put back everything outside that it wrote to."""
        for buffer, before in [*self._scribbled.values(), *self.before.values()]:
            buffer.copy_(before)
        for states in self.states_before.values():
            for state, before in states:
                for name, value in before.items():
                    is_tensor = isinstance(value, Tensor) and isinstance(state.get(name), Tensor)
                    state[name] = state[name].copy_(value) if is_tensor else copy.deepcopy(value)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._depth and not self.refusal:
            with self._pause():
                self._note_in_optimizer(operation, args, kwargs)
        if self._paused or self.refusal or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._note(operation, args, kwargs)

    def _note_in_optimizer(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Its step is undone and taken again, which must leave no trace."""
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.refuse("its optimiser draws random numbers")
        for x in written_by(operation, args, kwargs):
            if x.layout == torch.strided and home(x) not in self._scribbled:
                self._scribbled[home(x)] = whole(x), whole(x).clone()

    def _note(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        if name in _FACTORIES:
            return self._as_constants(operation(*args, **kwargs), blank=name in _BLANKS)
        refs, keyword_refs = mapped(self._known, Tensor, (args, kwargs))
        if self.refusal:
            return operation(*args, **kwargs)
        used = [x for x in leaves((refs, keyword_refs)) if isinstance(x, Ref)]
        written = written_by(operation, refs, keyword_refs)
        for ref in written:
            self._before_writing(ref)
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        result = operation(*args, **kwargs)
        made = [x for x in leaves(result) if isinstance(x, Tensor)]
        is_view = any(home(x) == ref.home for x in made for ref in used if x.numel())
        is_certain = not (is_random or written or is_view) and all(ref.home in self._constant for ref in used)
        if is_certain and operation.namespace == "aten":
            return self._as_constants(result)
        if not made and not written:
            if not (used and used[0] in self._validities and result is True):
                self.refuse("it reads a tensor's value into Python, as `.item()` and `if` do")
            return result
        self._check(operation, name, args, made)
        outcome = [x.clone() for x in made] if is_random else None
        step = Step(operation, refs, keyword_refs, mapped(self._new, Tensor, result), written, users_line(), outcome)
        self.steps.append(step)
        if name == "_is_all_true":  # how `torch.distributions` validates its arguments
            self._validities.add(step.result)
        return result

    def _check(self, operation: Any, name: str, args: Any, made: list[Tensor]) -> None:
        by_numbers = name == "index" and all(x is None or x.dtype not in (torch.bool, torch.uint8) for x in args[1])
        if torch.Tag.dynamic_output_shape in operation.tags and not by_numbers:
            self.refuse("a tensor's shape depends on its values")
        elif operation.namespace != "aten" or name in ("set_", "resize_", "resize_as_", "_pack_padded_sequence"):
            self.refuse(f"it uses {operation}")
        is_wide = name in ("mm", "addmm") and min(*args[-1].shape, len(args[-2])) > _WIDEST
        is_convolved = name == "convolution" and made[0].numel() * args[1][0].numel() > _MOST_CONVOLVED
        if not self.refusal and (is_wide or is_convolved or self._bytes > _MOST_BYTES or len(self.steps) > _MOST_STEPS):
            self.is_heavy = True
            self.refuse("it is too large to gain")

    def _as_constants(self, result: Any, blank: bool = False) -> Any:
        for x in leaves(result):
            if isinstance(x, Tensor) and place(x) not in self._refs and self._is_plain(x):
                self.constants[ref := self._new(x)] = torch.zeros_like(x) if blank else x.clone()
                self._constant.add(ref.home)
        return result

    def _is_plain(self, x: Tensor) -> bool:
        is_usual = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested
        if not (is_usual and self._is_on_its_device(x)):
            self.refuse("it uses a tensor that is sparse, nested, of a subclass or not on the CPU")
        elif (x.is_floating_point() and x.element_size() < 4) or x.is_complex() or x.is_quantized:
            self.refuse(f"it uses {x.dtype}")
        return not self.refusal

    def _is_on_its_device(self, x: Tensor) -> bool:
        return x.is_cpu

    def _new(self, x: Tensor) -> Any:
        if not self._is_plain(x):
            return None
        if home(x) not in self._made and home(x) not in self._outside_homes:
            self._made.add(home(x))
            self._bytes += x.untyped_storage().nbytes()
        return self._refs.setdefault(place(x), Ref(x.detach(), home(x)))

    def _known(self, x: Tensor) -> Any:
        if not self._is_plain(x):
            return None
        self.note_gradient(x)
        if place(x) not in self._refs:
            if not x.numel():
                self._as_constants(x)
            elif home(x) in self._made:
                self.refuse("it views a tensor in a way that PyTorch does not report")
                return None
            else:
                self._outside_homes.add(home(x))
                self.outside[self._new(x)] = x
        return self._refs[place(x)]

    def _before_writing(self, ref: Ref) -> None:
        self.last_write[ref.home] = len(self.steps)
        self._constant.discard(ref.home)
        if ref.home in self._made and ref.tensor.is_cpu and not ref.tensor.untyped_storage().resizable():
            self.refuse("it writes to a NumPy array")
        if ref.home in self._outside_homes and ref.home not in self.before:
            self.before[ref.home] = whole(ref.tensor), whole(ref.tensor).clone()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        with torch._C.DisableTorchFunction():
            yield
        self._paused = paused

    def before_optimizer(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> None:
        """Its step is one operation, which reads the gradients and writes the weights."""
        if self._depth or self.refusal:
            self._depth += 1
            return
        with self._pause():
            self._settings.append((optimizer, _settings_of(optimizer)))
            if optimizers.has_hooks(optimizer):
                self.refuse("its optimiser has a hook")
            parameters = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
            if any(x is not None for x in (*args[1:], *kwargs.values())):
                self.refuse("it gives its optimiser a closure")
            weights, gradients = mapped(self._known, Tensor, (parameters, [x.grad for x in parameters]))
            if self.refusal:
                self._depth += 1
                return
            for ref in weights:
                self._before_writing(ref)
            states = [(state, copy.deepcopy(state)) for state in optimizer.state.values()]
            self.states_before.setdefault(optimizer, states)
            self._stepping = Step(optimizer, gradients, {"parameters": parameters}, None, weights, users_line())
            self._stateless = [x for x in parameters if x not in optimizer.state]
        self._paused, self._depth = True, 1

    def after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth or not self._paused:
            return
        with self._pause():
            self.steps.append(self._stepping._replace(outcome=[ref.tensor.clone() for ref in self._stepping.written]))
            self.may_pass = any(optimizer.state.get(x) for x in self._stateless)
            if self.may_pass:
                self.refuse("its optimiser made new state")
        self._paused = False


def _if_recording(method: str, *args: Any) -> None:
    if recording := current_recording():
        getattr(recording, method)(*args)


optimizers.on_every_step(
    before=partial(_if_recording, "before_optimizer"), after=partial(_if_recording, "after_optimizer")
)


class _Functions(TorchFunctionMode):
    """Sees what ATen does not, and has PyTorch spell out the layers that it would do in one opaque operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs, name, recording = kwargs or {}, getattr(function, "__name__", ""), self._recording
        if not recording._paused and self._escapes(name, args, kwargs):
            recording.refuse("it reads a tensor's values into Python")
        elif name == "__set__" and getattr(function, "__self__", None) is Tensor.data:
            recording.refuse("it replaces a tensor's `.data`")
        elif getattr(function, "__self__", None) is Tensor.grad:
            recording.note_gradient(args[0])
        elif name in ("backward", "grad"):
            if not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
                recording.spent.update(*(_graph(x) for x in leaves(args[0]) if isinstance(x, Tensor)))
        elif name == "all" and sys._getframe(1).f_globals.get("__name__") == "torch.distributions.distribution":
            return torch._is_all_true(args[0])  # as PyTorch itself validates arguments in later versions
        elif function in _ATTENTION:
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs)
        elif function is torch.lstm:
            enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
            try:
                return function(*args, **kwargs)
            finally:
                torch.backends.mkldnn.enabled = enabled
        elif function is functional.one_hot and (code := _one_hot(*args, **kwargs)) is not None:
            return code
        return function(*args, **kwargs)

    def _escapes(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        if name in _TAKE_LISTS:
            given = [*args, *kwargs.values()]
            if name.endswith("item__") and isinstance(args[1], tuple):
                given[1:2] = args[1]
            read = leaves([each for each in given if isinstance(each, list | tuple)])
            return any(isinstance(x, Tensor) and home(x) not in self._recording._constant for x in read)
        return name in _ESCAPES or (name in _CONVERTS and home(args[0]) not in self._recording._constant)


def _graph(x: Tensor) -> set[Any]:
    """Autograd's nodes behind a tensor, but for those of the parameters, which all graphs share."""
    found, waiting = set[Any](), [x.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node.next_functions:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found


def _settings_of(optimizer: Optimizer) -> list[Any]:
    return [value for group in optimizer.param_groups for value in group.values()]


def written_by(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if operation is aten.native_batch_norm.default:  # its schema does not say so
        return [x for x in args[3:5] if x is not None] if args[5] else []
    if not operation._schema.is_mutable or torch.Tag.inplace_view in operation.tags:
        return []
    arguments = operation._schema.arguments
    given = dict(zip((each.name for each in arguments), args)) | kwargs
    names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    return [x for x in leaves([given.get(name) for name in names]) if isinstance(x, Ref | Tensor)]


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor | None:
    """On the CPU, PyTorch's own reads the values into Python, to check them."""
    is_usual = tensor.is_cpu and num_classes > 0 and tensor.dtype == torch.int64
    if is_usual and torch._is_all_true((tensor >= 0) & (tensor < num_classes)):
        return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()
    return None
