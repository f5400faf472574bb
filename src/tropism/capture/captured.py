"""Chooses, on each call of a function, between a tape or a graph, a new recording and plain PyTorch."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tropism.capture.calls import ReplayError
from tropism.capture.gpu_recording import GpuRecording
from tropism.capture.graph import on_side_stream
from tropism.capture.pace import Pace
from tropism.capture.precompiling import finish_precompiling
from tropism.capture.recording import Recording
from tropism.capture.replay import Replay, as_tensor, copy_back, written_inputs
from tropism.capture.schedule import Partner
from tropism.capture.trees import Copied, leaves, mapped
from tropism.capture.watch import PLAIN, Refused, Watch, is_following
from tropism.devices import current_gpu, is_gpu, upload
from tropism.errors import RunError
from tropism.kernels.two_threads import CAN_WATCH

_MOST_TAPES = 64  # signatures
_MOST_ALIKE = 3  # tapes for one signature, as of a module in train mode and in eval mode
_MOST_IN_A_ROW = 40  # recordings with no replay between them
_WORTH_RECORDING = 20  # replays. With fewer for each recording, PyTorch would be faster
_MOST_TRIES = 3  # where a call changed Python's state, as one that fills a cache does
_NUMBERS = np.ndarray | Tensor | float | np.floating


def capture(function: Callable[..., Any]) -> "Captured":
    """A function that does what `function` does, and from its second call on is replayed in compiled kernels.

    It may call `backward`, clip gradients, step an optimiser and draw random numbers. Arrays, tensors and floats among
    its arguments reach it as tensors, and may differ from call to call. It is recorded again for other shapes, for
    other values of any other argument, and whenever a variable, an attribute or a hook that it could read has changed.
    What cannot be replayed, such as `.item()`, runs in PyTorch as it is, with a warning that names the line.

    In a run on a GPU, or given a tensor on one, arrays and floats reach it there, and it is replayed as a CUDA graph.
    """
    return Captured(function)


class Captured:
    def __init__(
        self, function: Callable[..., Any], name: str | None = None, warn: bool = True, threads: int = 1
    ) -> None:
        """A second of the `threads` helps only inside `trusting`."""
        self._warn, self._threads, self._partner = warn, threads if CAN_WATCH else 1, cast(Partner | None, None)
        self.function, self._name = function, name or getattr(function, "__qualname__", "A captured function")
        self.refusal: str | None = None
        """Why it runs in plain PyTorch, if it does."""
        self._replays: dict[Any, list[Replay]] = {}  # by the arguments' signature
        self._trusted: set[Replay] | None = None
        self._quick: dict[Any, dict[tuple, Replay]] = {}  # those of them that `over` has used
        self._latest: Any = None
        self._pace, self._replayed, self._recorded = Pace(), 0, False  # the last two in this `trusting`
        self._recordings_in_a_row, self._tries, self._change = 0, 0, "an argument"
        self._waste, self._named_waste = 0, False  # what recording again has cost, in replays
        self._lock = threading.RLock()  # a tape's memory serves one call at a time

    @property
    def taped(self) -> bool:
        """Whether kernels replay it."""
        return bool(self._replays) and not self.refusal

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a decorator of a method, it gives each instance its own tapes."""
        if instance is None:
            return self
        bound = vars(instance).get(self._attribute)
        if bound is None or bound.function.__self__ is not instance:
            bound = vars(instance)[self._attribute] = Captured(MethodType(self.function, instance), self._name)
        return bound

    def __set_name__(self, owner: Any, name: str) -> None:
        self._attribute = f"_{owner.__qualname__}__{name}"

    def __reduce__(self) -> tuple:
        """A copy records for itself, since a tape holds addresses."""
        return Captured, (self.function, self._name, self._warn, self._threads)

    @contextmanager
    def trusting(self) -> Iterator[None]:
        """Surrounds calls between which only tensors' values change, so that nothing else is checked twice."""
        self._trusted, self._replayed, began = set(), 0, time.perf_counter()
        self._partner = Partner() if self._threads > 1 and self._pace.shares() else None
        try:
            yield
            if self._replayed and not self._recorded:
                self._pace.note(self._partner is not None, (time.perf_counter() - began) / self._replayed)
        finally:
            if self._partner:
                self._partner.dismiss()
            self._trusted, self._partner, self._recorded = None, None, False
            self._quick.clear()

    def over(self, stacked: tuple, others: Sequence[tuple]) -> list[Any]:
        """Many calls of a function that gives one tensor, in the least time. Use it inside `trusting`.

        Call k gets row k of each array in `stacked`, and then the arguments `others[k]`, which hold no arrays. The
        results are arrays, or on a GPU tensors that it may still be working out.
        """
        if gpu := current_gpu():
            sent = mapped(partial(upload, device=gpu), np.ndarray, stacked)
            return [self(*_row(sent, k), *own).detach() for k, own in enumerate(others)]
        arrays, results = [x for x in leaves(stacked) if isinstance(x, np.ndarray)], []
        shapes = tuple([(x.shape[1:], x.dtype) for x in arrays])
        quick = self._quick.setdefault(shapes, {})
        self._replayed += len(others)
        self._waste = max(self._waste - len(others), 0)
        for k, own in enumerate(others):
            try:
                if replay := quick.get(own):
                    results.append(replay.numbers([x[k] for x in arrays], self._partner))
                    continue
            except ReplayError as error:
                results.append(self._after_failure(error, (*_row(stacked, k), *own), {}).numpy(force=True))
                continue
            results.append(self(*_row(stacked, k), *own).numpy(force=True))
            if self._trusted and self._latest in self._trusted and self._latest.is_plain:
                quick[own] = self._latest
        return results

    def _after_failure(self, error: ReplayError, args: tuple, kwargs: dict[str, Any]) -> Any:
        if error.args[0]:
            raise RunError(_FAILED.format(self._name)) from None
        return self._eagerly(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._replayed += 1
            return self._call(args, kwargs)

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._latest = failure = None
        if self.refusal or is_following():
            return self._eagerly(args, kwargs)
        with torch._C.DisableTorchFunction():
            numbers: list[Any] = []
            key = _signature((args, kwargs) if kwargs else args, numbers), torch.is_grad_enabled()
            if replay := next(filter(self._is_current, self._replays.get(key, ())), None):
                self._recordings_in_a_row, self._latest, self._waste = 0, replay, max(self._waste - 1, 0)
                try:
                    self._replays[key] = self._replays.pop(key)  # the least recently used is the first to go
                    return replay(numbers, partner=self._partner)
                except ReplayError as error:
                    failure = error
        if failure:
            return self._after_failure(failure, args, kwargs)
        gpu = _gpu_for(numbers)
        if torch.is_autocast_enabled(gpu.type if gpu else "cpu") or torch.is_inference_mode_enabled():
            return self._eagerly(args, kwargs)
        if not gpu:
            return self._record(key, args, kwargs, numbers, None)
        with on_side_stream(gpu):
            return self._record(key, args, kwargs, numbers, gpu)

    def _is_current(self, replay: "Replay") -> bool:
        if self._trusted is not None and replay in self._trusted and replay.keeps_gradients:
            return True
        if change := replay.changed():
            self._change = f"`{change}`"
            return False
        if self._trusted is not None:
            self._trusted.add(replay)
        return True

    def _eagerly(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        gpu = _gpu_for(given := list(leaves((args, kwargs))))
        own = mapped(partial(as_tensor, gpu=gpu), _NUMBERS, (args, kwargs))
        sent = [(x, y, y._version) for x, y in zip(given, leaves(own)) if isinstance(x, np.ndarray)] if gpu else []
        copied, result = Copied((args, kwargs), own), self.function(*own[0], **own[1])
        copied.pass_back()
        for array, tensor, version in sent:
            if tensor._version != version:
                array[...] = tensor.numpy(force=True)
        return result

    def _record(
        self, key: Any, args: tuple, kwargs: dict[str, Any], numbers: list[Any], gpu: torch.device | None
    ) -> Any:
        self._recordings_in_a_row += 1
        if self._recordings_in_a_row > _MOST_IN_A_ROW:
            self._refuse(f"{self._change} changes at every call. A number that does should be an argument, as a float")
        elif any(isinstance(x, Tensor) and (not (x.is_cpu or gpu) or x.grad_fn) for x in numbers):
            self.refusal = "it is given a tensor that is not on the CPU or a GPU, or that autograd follows"
        if self.refusal:
            return self._eagerly(args, kwargs)
        self._count_waste(key)
        finish_precompiling()
        self._recorded = True
        inputs = [as_tensor(x, gpu).clone(memory_format=torch.contiguous_format) for x in numbers]
        own = iter(inputs)
        given = mapped(lambda x: x if _is_parameter(x) else next(own), _NUMBERS, (args, kwargs))
        watch = Watch(self.function, *(x for x in leaves(given) if not isinstance(x, Tensor)))
        copied, call = Copied((args, kwargs), given), (self.function, given[0], given[1], watch)
        recording = GpuRecording(*call, gpu) if gpu else Recording(*call)
        if copied.pass_back():
            recording.refusal = recording.refusal or "it changes a list or a dict that it is given"
        try:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                replay = Replay(recording, watch, inputs, self._threads)
                result = replay.first(recording, numbers)
        except Refused as refusal:
            self._tries += 1
            if recording.is_heavy:
                self.refusal = str(refusal)
            elif not (recording.may_pass and self._tries < _MOST_TRIES):
                self._refuse(str(refusal))
            copy_back(inputs, numbers, range(len(inputs)) if recording.refusal else written_inputs(recording, inputs))
            return recording.result
        self._tries, self._replays[key] = 0, [replay, *self._replays.pop(key, [])][:_MOST_ALIKE]
        if len(self._replays) > _MOST_TAPES:
            del self._replays[next(iter(self._replays))]
        return result

    def _count_waste(self, key: Any) -> None:
        """It goes on recording, since PyTorch rounds otherwise, and a resumed run would turn to it at another step."""
        self._waste += _WORTH_RECORDING * (key in self._replays)
        if self._warn and not self._named_waste and self._waste > _WORTH_RECORDING * _MOST_IN_A_ROW:
            self._named_waste = True
            warnings.warn(
                f"{self._name} is recorded again whenever {self._change} changes, which is slow. Keep a number that "
                "changes often in a tensor, and change that in place.",
                stacklevel=5,
            )

    def _refuse(self, cause: str) -> None:
        self.refusal, self._replays = cause, {}
        if self._warn:
            warnings.warn(f"{self._name} runs in plain PyTorch, which is slower, because {cause}.", stacklevel=5)


_FAILED = (
    "{} met an index that is out of range, an argument that its distribution does not allow (such as NaN), or an "
    "integer over 2**24, after it had begun to change its tensors. To see which, call it without capture, or train "
    "with fused=False."
)


def _row(stacked: tuple, k: int) -> tuple:
    return mapped(lambda x: x[k], np.ndarray | Tensor, stacked)


def _gpu_for(arguments: list[Any]) -> torch.device | None:
    return current_gpu() or next((x.device for x in arguments if isinstance(x, Tensor) and is_gpu(x.device)), None)


def _is_parameter(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and x.is_leaf


class _Identity:
    """An argument in a signature, which is equal only to itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _signature(x: Any, numbers: list[Any]) -> Any:
    """What must be equal for two calls to share a tape. The rest is added to `numbers`."""
    if (kind := type(x)) is np.ndarray:
        numbers.append(x)
        return x.shape, x.dtype
    if kind is float or isinstance(x, float | np.floating):
        numbers.append(x)
        return float
    if kind is bool or x is None:
        return x
    if isinstance(x, tuple | list):
        return kind, *[_signature(part, numbers) for part in x]
    if isinstance(x, np.ndarray | Tensor) and not _is_parameter(x):
        numbers.append(x)
        return x.shape, x.dtype, x.device, getattr(x, "requires_grad", False)
    if isinstance(x, dict):
        return type(x), *x, *[_signature(part, numbers) for part in x.values()]
    if isinstance(x, MethodType):
        return x.__func__, _Identity(x.__self__)
    return (type(x), repr(x) if isinstance(x, slice) else x) if isinstance(x, PLAIN) else _Identity(x)
