"""Optimisers behind one interface: `step` clips the gradient, moves the weights and zeroes the gradient."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tropism.errors import DivergenceError, UsageError
from tropism.fused import FlatAdam
from tropism.learners.gradient_settings import GradientSettings
from tropism.learners.protocol import OptimizerFactory
from tropism.nets.cores import Core
from tropism.nets.encoder import set_training


class TorchOptimizer:
    """A user's optimiser, or PyTorch's Adam off the CPU. Schedules scale the rates that it was made with."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.optimizer, self.max_norm = optimizer, max_norm
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self.lr = float(self._rates[0])
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.discard()

    def step(self, scale: float = 1.0) -> float:
        norm = DivergenceError.unless_finite(
            float(nn.utils.clip_grad_norm_(self._parameters, min(self.max_norm, 1e30)))
        )
        for group, rate in zip(self.optimizer.param_groups, self._rates):
            group["lr"] = scale * rate
        self.optimizer.step()
        self.discard()
        return norm

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"torch": self.optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        if "torch" not in state:
            raise UsageError("This run was trained with the built-in optimiser on the CPU, and must go on with it.")
        self.optimizer.load_state_dict(state["torch"])


def make_optimizer(
    modules: Iterable[nn.Module], settings: GradientSettings, epsilon: float, factory: OptimizerFactory | None
) -> FlatAdam | TorchOptimizer:
    """An optimiser of the modules' parameters, with `core_lr` (if given) for those of recurrent cores."""
    lr, core_lr, max_norm = settings.lr, settings.core_lr, settings.max_grad_norm or math.inf
    everything = nn.ModuleList(modules)
    rates = {parameter: lr for parameter in everything.parameters() if parameter.requires_grad}
    if not rates:
        raise UsageError("There is nothing to train: no parameter of the given modules requires a gradient.")
    for core in everything.modules():
        if isinstance(core, Core) and core_lr is not None:
            rates |= dict.fromkeys(core.parameters(), core_lr)
    if factory is not None:
        optimizer = factory(list(rates)) if callable(factory) else factory
        if optimizer is factory or not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                "optimizer= takes a function of the parameters, such as lambda p: torch.optim.SGD(p, 0.1)."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UsageError("optimizer= cannot be LBFGS, which needs to evaluate the loss again within a step.")
        return TorchOptimizer(optimizer, max_norm)
    if all(parameter.is_cpu and parameter.dtype == torch.float32 for parameter in rates):
        return FlatAdam(rates, lr, max_norm, epsilon)
    groups = [{"params": [p for p in rates if rates[p] == rate], "lr": rate} for rate in dict.fromkeys(rates.values())]
    return TorchOptimizer(torch.optim.Adam(groups, eps=epsilon), max_norm)


@contextmanager
def learning(*networks: nn.Module) -> Iterator[None]:
    """Train mode for some gradient steps, and then eval mode, in which a policy acts."""
    set_training(*networks)
    yield
    for network in networks:
        network.eval()
