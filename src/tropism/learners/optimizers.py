"""Optimisers behind one interface: `step` clips the gradient, moves the weights, zeroes it, and gives its norm."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.devices import current_gpu, is_gpu, without_cudnn
from tropism.errors import UsageError
from tropism.fused import FlatAdam, views_like
from tropism.gpu import GpuAdam
from tropism.learners.gradient_settings import OptimizerSettings
from tropism.learners.protocol import OptimizerFactory
from tropism.nets.encoder import set_mode, set_training
from tropism.nets.lookup import Lookup

RATES = "lr", "core_lr", "max_grad_norm"
"""The settings that `set_rates` follows."""


class TorchOptimizer:
    """A user's optimiser. Schedules scale the rates that it was made with."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
        self.optimizer, self.max_norm = optimizer, max_norm
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self.lr = float(self._rates[0])
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.discard()

    def schedule(self, scale: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates):
            group["lr"] = scale * rate

    def retune(self, rates: dict[nn.Parameter, float], lr: float, max_norm: float) -> None:
        """Its rates are its own."""
        self.max_norm = max_norm

    def step(self) -> Tensor:
        norm = nn.utils.clip_grad_norm_(self._parameters, min(self.max_norm, 1e30))
        if is_gpu(norm.device):  # a test would wait for it. The norm ends the run, and the weights must stay finite
            for weights in self._parameters:
                if weights.grad is not None and not weights.grad.is_sparse:
                    weights.grad.nan_to_num_(0.0, 0.0, 0.0)
        if is_gpu(norm.device) or torch._is_all_true(norm < math.inf):  # the one test of a tensor that a tape can hold
            self.optimizer.step()
        self.discard()
        return norm

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"torch": self.optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        if "torch" not in state:
            raise UsageError("This run was trained with the built-in optimiser, and must go on with it.")
        stored, own = state["torch"]["param_groups"][0].keys() - {"params"}, self.optimizer.defaults.keys()
        if stored - own and own - stored:
            raise UsageError(
                f"This run was trained with another kind of optimiser than {type(self.optimizer).__name__}, one with "
                f"{', '.join(sorted(stored - own))}, and must go on with it. To change it, use init_from."
            )
        self.optimizer.load_state_dict(state["torch"])


class DeviceAdam(TorchOptimizer):
    """PyTorch's Adam, for weights that kernels cannot reach. Its state is `FlatAdam`'s, so a run can change device."""

    def __init__(self, rates: dict[nn.Parameter, float], max_norm: float, epsilon: float) -> None:
        groups = [{"params": [p for p in rates if rates[p] == lr], "lr": lr} for lr in dict.fromkeys(rates.values())]
        super().__init__(torch.optim.Adam(groups, eps=epsilon), max_norm)
        self._order = list(rates)

    def retune(self, rates: dict[nn.Parameter, float], lr: float, max_norm: float) -> None:
        self._rates = [rates[group["params"][0]] for group in self.optimizer.param_groups]
        self.lr, self.max_norm = lr, max_norm

    def state(self) -> dict[str, Any]:
        moments, steps = np.zeros((2, sum(p.numel() for p in self._order)), np.float32), 0
        for parameter, first, second in zip(self._order, *(views_like(self._order, row) for row in moments)):
            if own := self.optimizer.state.get(parameter):
                first.copy_(own["exp_avg"])
                second.copy_(own["exp_avg_sq"])
                steps = max(steps, int(own["step"]))
        return {"moments": moments, "steps": steps}

    def restore(self, state: dict[str, Any]) -> None:
        if "torch" in state:  # as format 1 has it
            return super().restore(state)
        moments = state["moments"].copy()
        for parameter, first, second in zip(self._order, *(views_like(self._order, row) for row in moments)):
            step = torch.tensor(float(state["steps"]))
            self.optimizer.state[parameter] = {
                "step": step,
                "exp_avg": first.to(parameter),
                "exp_avg_sq": second.to(parameter),
            }
        return None


Optimizer = FlatAdam | GpuAdam | TorchOptimizer


def make_optimizer(
    modules: Iterable[nn.Module], settings: OptimizerSettings, epsilon: float, factory: OptimizerFactory | None
) -> Optimizer:
    """An optimiser of the modules' parameters, with `core_lr` (if given) for those of recurrent cores."""
    lr, max_norm, everything = settings.lr, settings.max_grad_norm or math.inf, nn.ModuleList(modules)
    rates = {parameter: rate for parameter, rate in _rates(everything, settings).items() if parameter.requires_grad}
    if not rates:
        raise UsageError("There is nothing to train: no parameter of the given modules requires a gradient.")
    if factory is not None:
        optimizer = factory(list(rates))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                "optimizer= takes a function of the parameters, such as lambda p: torch.optim.SGD(p, 0.1)."
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UsageError("optimizer= cannot be LBFGS, which needs to evaluate the loss again within a step.")
        return TorchOptimizer(optimizer, max_norm)
    lookups = [part for part in everything.modules() if isinstance(part, Lookup) and part.table.requires_grad]
    return adam(rates, lr, max_norm, epsilon, lookups)


def adam(
    rates: dict[nn.Parameter, float], lr: float, max_norm: float, epsilon: float, lookups: Sequence[Lookup] = ()
) -> Optimizer:
    """The built-in optimiser, in the form that suits these weights."""
    if all(map(_kernels_reach, rates)):
        return FlatAdam(rates, lr, max_norm, epsilon, lookups)
    if all(is_gpu(weights.device) and weights.dtype == torch.float32 for weights in rates):
        return GpuAdam(rates, lr, max_norm, epsilon, lookups)
    return DeviceAdam(rates, max_norm, epsilon)


def set_rates(optimizer: Optimizer, modules: Iterable[nn.Module], settings: OptimizerSettings) -> None:
    """After a change to the settings that it was made with."""
    optimizer.retune(_rates(nn.ModuleList(modules), settings), settings.lr, settings.max_grad_norm or math.inf)


def _rates(modules: nn.Module, settings: OptimizerSettings) -> dict[nn.Parameter, float]:
    rates = dict.fromkeys(modules.parameters(), settings.lr)
    for part in modules.modules() if settings.core_lr is not None else ():
        if isinstance(part, nn.RNNBase | nn.RNNCellBase):
            rates |= dict.fromkeys(part.parameters(), settings.core_lr)  # type: ignore[arg-type]
    return rates


def _kernels_reach(parameter: nn.Parameter) -> bool:
    return parameter.is_cpu and parameter.dtype == torch.float32


@contextmanager
def learning(*networks: nn.Module) -> Iterator[None]:
    """Train mode for some gradient steps, and then eval mode, in which a policy acts."""
    set_training(*networks)
    gpu, parts = current_gpu(), (part for network in networks for part in network.modules())
    has_frozen_memory = gpu and any(isinstance(part, nn.RNNBase) and not part.training for part in parts)
    with without_cudnn(gpu) if gpu and has_frozen_memory else nullcontext():
        yield
    with torch._C.DisableTorchFunction():
        for network in networks:
            set_mode(network, training=False)
