"""The built-in optimiser on a GPU. Its rates and its count of steps are tensors there, so a graph can hold its step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import in_tiles
from tropism.devices import upload
from tropism.errors import UsageError
from tropism.kernels.adam import BETAS
from tropism.nets.lookup import Lookup

_TILE = 1024  # weights


class GpuAdam:
    """It does what `FlatAdam` does, and has the same state, so that a run can change device."""

    def __init__(
        self,
        rates: dict[nn.Parameter, float],
        lr: float,
        max_norm: float,
        epsilon: float,
        lookups: Sequence[Lookup] = (),
    ) -> None:
        self._parameters, self._epsilon, self._device = list(rates), epsilon, next(iter(rates)).device
        self._sizes = [weights.numel() for weights in rates]
        self._strides = [torch.empty_like(weights, device="meta").stride() for weights in rates]
        self._size = sum(self._sizes)
        self._gradient, self._rate, self._mean, self._square = (
            torch.zeros(self._size + -self._size % _TILE, device=self._device) for _ in range(4)
        )
        self._scale, self._max_norm = (torch.ones((), device=self._device) for _ in range(2))
        self._steps = torch.zeros((), dtype=torch.float64, device=self._device)
        self._in_force: list[float] = []  # the rates that `_rate` holds
        self._tables = [n for n, weights in enumerate(rates) if any(weights is each.table for each in lookups)]
        self.retune(rates, lr, max_norm)
        self.discard()

    def _views(self, vector: Tensor) -> list[Tensor]:
        """Consecutive stretches, with the parameters' shapes and memory formats."""
        parts = zip(vector[: self._size].split(self._sizes), self._parameters, self._strides)
        return [part.as_strided(weights.shape, strides) for part, weights, strides in parts]

    def schedule(self, scale: float) -> None:
        self._scale.fill_(scale)

    def retune(self, rates: dict[nn.Parameter, float], lr: float, max_norm: float) -> None:
        """The rates count from the next `discard` on."""
        self.lr, self._rates = lr, [rates[weights] for weights in self._parameters]
        self._max_norm.fill_(min(max_norm, 1e30))

    @torch.no_grad()
    def step(self) -> Tensor:
        """Gives the gradient's norm before clipping. The weights stay as they are unless that is finite."""
        norm = torch.linalg.vector_norm(self._gradient)
        moves = norm < math.inf
        self._steps.add_(moves)
        moves = moves.expand(len(self._gradient))
        if self._tables:  # their rows move only where they have a gradient
            moves = moves.clone()
            for n in self._tables:
                self._views(moves)[n].logical_and_(self._views(self._gradient)[n].ne(0).any(1, keepdim=True))
        vectors = self._gradient, self._mean, self._square, self._rate, moves
        *moments, change = in_tiles(self._moved, vectors, norm, size=_TILE)
        torch._foreach_copy_([self._mean, self._square], moments)
        torch._foreach_sub_([*self._parameters], self._views(change))
        self._gradient.zero_()
        return norm

    def _moved(self, vectors: tuple[Tensor, ...], norm: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new moments, and what is taken from the weights."""
        gradient, mean, square, rate, moves = vectors
        clipped = gradient * (self._max_norm / (norm + 1e-6)).clamp(max=1)
        mean = mean.lerp(clipped, 1 - BETAS[0]).where(moves, mean)
        square = square.lerp(clipped.square(), 1 - BETAS[1]).where(moves, square)
        first, second = (-self._steps.float().mul(math.log(beta)).expm1() for beta in BETAS)
        change = rate * (self._scale / first) * mean / ((square / second).sqrt() + self._epsilon)
        return mean, square, change.where(moves, 0.0)

    def discard(self) -> None:
        """Zero the gradient without a step. A user's loop may have frozen weights, or moved their gradients."""
        self._gradient.zero_()
        for weights, gradient in zip(self._parameters, self._views(self._gradient)):
            if weights.requires_grad and (weights.grad is None or weights.grad.data_ptr() != gradient.data_ptr()):
                weights.grad = gradient
        rates = [rate * weights.requires_grad for weights, rate in zip(self._parameters, self._rates)]
        if rates != self._in_force:
            self._in_force = rates
            self._rate[: self._size].copy_(upload(np.repeat(np.array(rates, np.float32), self._sizes), self._device))

    def state(self) -> dict[str, Any]:
        moments = torch.stack([self._mean[: self._size], self._square[: self._size]])
        return {"moments": moments.numpy(force=True), "steps": int(self._steps)}

    def restore(self, state: dict[str, Any]) -> None:
        if "moments" not in state:
            raise UsageError("This run was trained with your own optimizer=. Supply the same.")
        for moment, saved in zip((self._mean, self._square), state["moments"]):
            moment[: self._size].copy_(upload(saved, self._device))
        self._steps.fill_(state["steps"])
