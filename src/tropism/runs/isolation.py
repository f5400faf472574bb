"""Keeping a run and the program around it from affecting one another: random numbers, gradient mode and threads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tropism.devices import running_on
from tropism.errors import UsageError
from tropism.policy import Policy
from tropism.randomness import Draws, hides_draws, learning_thread
from tropism.threads import limited


def find_device(name: str) -> torch.device:
    try:
        device = torch.empty(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
        cause = "PyTorch knows no such name" if "device string" in cause else cause
        raise UsageError(
            f"device={name!r} is not available here: {cause}. A GPU is 'cuda', and needs NVIDIA's driver and PyTorch's "
            "CUDA build. Give device='cpu' to train without one."
        ) from error
    if device.type == "mps":
        raise UsageError("device='mps' has no float64, which observation statistics are kept in. Use device='cpu'.")
    return device


class Sandbox:
    """A generator of its own for initialisation and dropout. On a CPU, other threads see no change."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.draws, self._device = Draws(seed), device
        self._may_draw, self._hidden = True, False

    @classmethod
    def to_play(cls, policy: Policy, seed: int) -> "Sandbox":
        """For acting with a policy, whose own modules may draw random numbers even in eval mode."""
        sandbox = cls(seed, policy.device)
        sandbox.expect(bool(policy.user_modules), [policy])
        return sandbox

    def expect(self, may_draw: bool, modules: list[nn.Module]) -> None:
        """Say what will run inside. Watching for draws slows each PyTorch call, and some modules hide theirs."""
        self._may_draw, self._hidden = may_draw, hides_draws(*modules)

    @contextmanager
    def entered(self, threads: int) -> Iterator[None]:
        with limited(threads), running_on(self._device):
            if self._hidden:
                with self.draws.lent(self._device), learning_thread(None):
                    yield
            else:
                with learning_thread(self.draws if self._may_draw else None):
                    yield
