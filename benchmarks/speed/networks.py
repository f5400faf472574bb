"""The plain PyTorch modules that the scripts share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp(sizes: Sequence[int], activation: type[nn.Module], layer_norm: bool = False) -> nn.Sequential:
    """Initialised as Tropism's policies are, so that episodes start out equally long."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [_linear(inputs, outputs, 2**0.5), *[nn.LayerNorm(outputs)] * layer_norm, activation()]
    return nn.Sequential(*layers, _linear(*sizes[-2:], 0.01))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear
