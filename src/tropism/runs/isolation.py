"""Keeping a run and the program around it from affecting one another: random state and threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tropism.errors import UsageError
from tropism.threads import limited


def find_device(name: str) -> torch.device:
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"device={name!r} is not available here: {str(error).splitlines()[0]}") from error


class Sandbox:
    """A private copy of PyTorch's global generators, which initialisation and dropout draw from."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        kinds = dict.fromkeys(["cpu", device.type])
        self.states = {kind: torch.Generator(kind).manual_seed(seed).get_state() for kind in kinds}

    @contextmanager
    def entered(self, threads: int) -> Iterator[None]:
        outside = self._swap(self.states)
        try:
            with limited(threads), torch.inference_mode(False), torch.enable_grad():
                yield
        finally:
            self.states = self._swap(outside)

    def _swap(self, states: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        before = {"cpu": torch.get_rng_state()}
        torch.set_rng_state(states["cpu"])
        if (kind := self._device.type) != "cpu":
            module = torch.get_device_module(self._device)
            before[kind] = module.get_rng_state(self._device)
            module.set_rng_state(states[kind], self._device)
        return before
