"""The device that a run is on: what holds while it works there, and how arrays reach it."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
from torch import Generator, Tensor

from tropism.errors import RunError

_thread = threading.local()
_MANY = 1 << 14  # random numbers, which the CPU would keep a GPU waiting for


def is_gpu(device: torch.device) -> bool:
    """Whether it is a device that has CUDA graphs."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "CUDAGraph")


def current_gpu() -> torch.device | None:
    """That of the run which this thread is working for, if it has one."""
    return getattr(_thread, "gpu", None)


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """On a GPU, PyTorch adds in a fixed order, as exact resume needs, and a lack of memory gets a clear error."""
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "gpu", current_gpu())
        _thread.gpu = device if is_gpu(device) else None
        if _thread.gpu:
            stack.enter_context(torch.get_device_module(device).device(device))
            stack.enter_context(torch.autocast(device.type, enabled=False))
            _be_deterministic(stack)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{device} has too little free memory: {str(error).partition('. GPU')[0]}. Any checkpoint is intact. "
                "Free some and resume, resume with device='cpu', or start with a lower num_envs or minibatch_size."
            ) from error


def _be_deterministic(stack: ExitStack) -> None:
    if torch.are_deterministic_algorithms_enabled():
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older versions of PyTorch ask for it
    for owner, name in (torch.backends.cudnn, "benchmark"), (torch.utils.deterministic, "fill_uninitialized_memory"):
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, False)
    stack.callback(torch.use_deterministic_algorithms, False)
    torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def without_cudnn(device: torch.device) -> Iterator[None]:
    """For a backward pass in eval mode, or a second one, which cuDNN's recurrent layers refuse."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not is_gpu(device)  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def pinned(x: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(x, requirements=["C", "W"])).pin_memory()


def widened(x: np.ndarray) -> np.ndarray:
    """A GPU cannot index unsigned numbers that are longer than a byte, such as a depth image's."""
    return x.astype(np.promote_types(x.dtype, np.int8)) if x.dtype.kind == "u" and x.itemsize > 1 else x


def upload(x: np.ndarray | Tensor | float, device: torch.device) -> Tensor:
    """`x` on a GPU, in its own dtype or `widened`. It goes by pinned memory, so the host does not wait for it."""
    if isinstance(x, np.ndarray):
        return pinned(widened(x)).to(device, non_blocking=True)
    return x.to(device) if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float32, device=device)


def downloaded(vectors: list[Any]) -> list[np.ndarray]:
    """Some arrays and tensors of one dimension, all as arrays. The host waits for a GPU only once."""
    if not (tensors := [x for x in vectors if isinstance(x, Tensor)]):
        return vectors
    parts = iter(np.split(torch.cat(tensors).numpy(force=True), np.cumsum([len(x) for x in tensors])))
    return [next(parts) if isinstance(x, Tensor) else x for x in vectors]


def generator_for(count: int, rng: np.random.Generator, device: torch.device) -> Generator | None:
    """A GPU's generator, seeded from `rng`, for so many numbers. None if they are few, and `rng` should draw them."""
    return Generator(device).manual_seed(int(rng.integers(2**63))) if count >= _MANY else None


def shuffled(units: Any, columns: int, rng: np.random.Generator) -> Any:
    """An array, or a tensor on a GPU, in a random order.

    Of many units there, each column is shuffled by itself, which is several times as fast as one long sort.
    """
    if isinstance(units, np.ndarray):
        return rng.permutation(units)
    if generator := generator_for(len(units), rng, units.device):
        keys = torch.rand(columns, len(units) // columns, generator=generator, device=units.device)
        return units.view(-1, columns).gather(0, keys.argsort(1).T).flatten()
    return units[upload(rng.permutation(len(units)), units.device)]


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    """A vector that never changes. It is sent to a GPU only once, since a graph cannot hold that."""
    return (
        _kept(tuple(values.tolist()), values.dtype, device)
        if is_gpu(device)
        else torch.as_tensor(values, device=device)
    )


@cache
def _kept(values: tuple, dtype: Any, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.as_tensor(np.array(values, dtype), device=device)
