"""Keeps a trained policy near where it started, for as long as straying costs it return.

A fresh critic knows only the actions that the policy takes, and is wrong about the rest. A policy that follows it
freely is wrecked within a thousand steps. On a tether it strays a little, which shows the critic its mistakes.
"""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import nn

from tropism.experience.rollout import Episode

_SHORTEST = 0.003  # as a share of the length of all the weights together. At 1 the tether is cut
_LONGER, _SHORTER = 1.3, 0.7  # after a good episode, and after a bad one
_LASTS = 20  # warm-ups, at the most


class Tether:
    def __init__(self, policy: nn.Module, warmup: int) -> None:
        self._weights, self._warmup = [p for p in policy.parameters() if p.requires_grad], warmup
        self._start = [weights.detach().clone() for weights in self._weights] if warmup else []
        self._length, self._returns = _SHORTEST, list[float]()  # those of the policy as it came

    @torch.no_grad()
    def pull(self, steps: int, episodes: Sequence[Episode]) -> None:
        """After an iteration's updates. `steps` count from when the critic began to learn."""
        if self._length >= 1 or steps >= _LASTS * self._warmup:
            self._start = []
        if not self._start:
            return
        returns = [episode.total_reward for episode in episodes]
        if steps <= self._warmup or not self._returns:
            self._returns += returns
        elif returns:
            usual = fmean(self._returns)
            good = fmean(returns) >= usual - max(pstdev(self._returns), 0.1 * abs(usual))
            self._length = max(self._length * (_LONGER if good else _SHORTER), _SHORTEST)
        allowed = self._length * _size(self._start)
        strayed = _size([weights - start for weights, start in zip(self._weights, self._start)])
        if strayed > allowed:
            for weights, start in zip(self._weights, self._start):
                weights.copy_(start.lerp(weights, allowed / strayed))

    def state(self) -> dict[str, Any]:
        return {"start": self._start, "length": self._length, "returns": self._returns}

    def restore(self, state: dict[str, Any]) -> None:
        self._start = [start.to(weights) for start, weights in zip(state["start"], self._weights)]
        self._length, self._returns = state["length"], list(state["returns"])


def _size(tensors: Sequence[torch.Tensor]) -> float:
    return math.sqrt(sum(tensor.square().sum().item() for tensor in tensors))
