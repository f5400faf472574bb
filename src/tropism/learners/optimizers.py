"""Optimisers behind one interface: `step` clips the gradient, moves the weights and zeroes the gradient."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from tropism.errors import RunError, UsageError
from tropism.kernels.adam import adam
from tropism.learners.protocol import OptimizerFactory
from tropism.nets.cores import Core
from tropism.nets.flat import flat_gradients, flat_weights

Rates = dict[nn.Parameter, float]


class FlatAdam:
    """Adam in one kernel call. It serves the autograd path too, where it spares a dispatch for every tensor."""

    def __init__(self, rates: Rates, lr: float, max_norm: float, epsilon: float) -> None:
        self.weights, self.gradient = flat_weights(rates).numpy(), flat_gradients(rates).numpy()
        self.lr, self.max_norm, self.epsilon = lr, max_norm, epsilon
        self._views = [(parameter, parameter.detach(), parameter.grad) for parameter in rates]
        self.moments, self.steps = np.zeros((2, len(self.weights)), np.float32), 0
        self._stretches, self._rates = np.cumsum([0, *(p.numel() for p in rates)]), np.array([*rates.values()], float)

    def step(self, scale: float = 1.0) -> float:
        """Take a step at `scale` times the learning rate. Returns the gradient's norm before clipping."""
        self.steps += 1
        schedule = self._stretches, self._rates, float(scale), self.steps
        return _finite(adam(self.weights, self.gradient, self.moments, *schedule, self.epsilon, self.max_norm))

    def discard(self) -> None:
        """Zero the gradient without a step, and make the parameters views of the flat vectors again.

        Learners begin each iteration with this, since a user's loop may have called `backward` or `zero_grad`.
        """
        self.gradient.fill(0)
        for parameter, weights, gradient in self._views:
            if parameter.data_ptr() != weights.data_ptr():
                parameter.data = weights.copy_(parameter.detach())
            parameter.grad = gradient

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments, "steps": self.steps}

    def restore(self, state: dict[str, Any]) -> None:
        if "moments" not in state:
            raise UsageError("This run was trained with your own optimizer=, or on another device. Supply the same.")
        self.moments[:], self.steps = state["moments"], state["steps"]


class TorchOptimizer:
    """A user's optimiser, or PyTorch's Adam off the CPU. Schedules scale the rates that it was made with."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.optimizer, self.max_norm = optimizer, max_norm
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self.lr = float(self._rates[0])
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.discard()

    def step(self, scale: float = 1.0) -> float:
        norm = _finite(float(nn.utils.clip_grad_norm_(self._parameters, min(self.max_norm, 1e30))))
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
    modules: Iterable[nn.Module],
    lr: float,
    core_lr: float | None,
    max_norm: float | None,
    epsilon: float,
    factory: OptimizerFactory | None,
) -> FlatAdam | TorchOptimizer:
    """An optimiser of the modules' parameters, with `core_lr` (if given) for those of recurrent cores."""
    everything = nn.ModuleList(modules)
    rates = {parameter: lr for parameter in everything.parameters() if parameter.requires_grad}
    if not rates:
        raise UsageError("There is nothing to train: no parameter of the given modules requires a gradient.")
    for core in everything.modules():
        if isinstance(core, Core) and core_lr is not None:
            rates |= dict.fromkeys(core.parameters(), core_lr)
    max_norm = math.inf if max_norm is None else max_norm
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


def _finite(norm: float) -> float:
    if not math.isfinite(norm):
        raise RunError(
            "The loss diverged: its gradient is NaN or infinite. That step was not taken, and the last checkpoint is "
            "intact. Try a lower lr, or scale the rewards down."
        )
    return norm
