"""Keeps training whole when the user's loop touches the live policy between iterations."""

import math
import warnings

import torch
from torch import nn

from tropism.errors import UsageError
from tropism.policy import Policy


class Guard:
    def __init__(self, policy: Policy, fused: bool) -> None:
        self.policy, self._device, self._fused = policy, policy.device, fused
        self._parts = {name: (part, _contents(part)) for name, part in policy.named_modules()}
        self._weights = dict(policy.named_parameters())

    def before_iteration(self) -> None:
        """Undo a move or a conversion. Refuse what the optimiser or the kernels would not follow."""
        for name, (part, contents) in self._parts.items():
            if _contents(part) != contents:
                raise UsageError(
                    f"A layer or a parameter of run.policy{name and '.'}{name} was replaced, and training would go on "
                    "with the old one. Change weights in place, or work on copy.deepcopy(run.policy)."
                )
            if self._fused and (part._forward_hooks or part._forward_pre_hooks):
                self._fused = False
                warnings.warn(
                    f"run.policy{name and '.'}{name} has a hook, which the fused path does not call in training. "
                    "If it should, start the run with fused=False.",
                    stacklevel=1,
                )
        if (self.policy.device, self.policy.dtype) != (self._device, torch.float32):
            self.policy.to(self._device, torch.float32)

    def first_bad_weight(self) -> tuple[str, float] | None:
        """The name and the sum of a parameter that is no longer finite."""
        for name, weights in self._weights.items():
            values = weights.detach()
            quick = values.is_cpu and values.dtype == torch.float32  # NumPy sums it in a third of PyTorch's time
            if not math.isfinite(total := float((values.numpy() if quick else values).sum())):
                return name, total
        return None


def _contents(module: nn.Module) -> list[int]:
    return [*map(id, module._modules.values()), *map(id, module._parameters.values())]
