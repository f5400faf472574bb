"""Keeps a trained policy from following a critic that has not learnt yet."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def held_back(policy: nn.Module, share: float) -> Iterator[None]:
    """Afterwards the policy keeps only a `share` of how far it moved, whatever the optimiser."""
    before = [parameter.detach().clone() for parameter in policy.parameters()] if share < 1 else []
    yield
    with torch.no_grad():
        for parameter, start in zip(policy.parameters(), before):
            parameter.copy_(start.lerp(parameter, share))
