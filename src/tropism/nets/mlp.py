"""The built-in multilayer perceptron."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from tropism.nets.batch_norm import BatchNorm
from tropism.nets.lookup import Id, Lookup
from tropism.settings.policy import PolicySettings

ACTIVATIONS = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}


class MLP(nn.Sequential):
    """Linear layers of the given sizes (the input's first), each but the last followed by a nonlinearity.

    `gain` scales the last layer's initial weights; without one, the last layer is a hidden layer like the others.
    Weights start orthogonal (Saxe et al. 2014), or as PyTorch draws them, which is smaller, if not `orthogonal`.
    If the input begins with `ids`, a `Lookup` comes before the rest. `batch_norm` takes the place of any LayerNorm.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        settings: PolicySettings,
        gain: float | None,
        orthogonal: bool = True,
        ids: Sequence[Id] = (),
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        if ids:
            self.append(lookup := Lookup(ids, sizes[0]))
            sizes = [lookup.out_features, *sizes[1:]]
            self.sizes = (lookup.in_features, *sizes)
        hidden_layers = len(sizes) - 1 - (gain is not None)
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            linear = nn.Linear(inputs, outputs)
            hidden = index < hidden_layers
            if orthogonal:
                nn.init.orthogonal_(linear.weight, math.sqrt(2) if hidden or gain is None else gain)
                if index or not hidden:  # with no bias at all, an input of 0 would give most weights no gradient
                    nn.init.zeros_(linear.bias)
            self.append(linear)
            if hidden and (batch_norm or settings.layer_norm):
                self.append(BatchNorm(outputs) if batch_norm else nn.LayerNorm(outputs))
            if hidden:
                self.append(ACTIVATIONS[settings.activation]())

    @property
    def lookup(self) -> Lookup | None:
        first = next(iter(self), None)
        return first if isinstance(first, Lookup) else None

    def normalised_weights(self) -> list[Tensor]:
        """The matrices whose outputs are normalised, so that their size changes nothing but how fast they learn."""
        pairs = pairwise(self)
        return [a.weight for a, b in pairs if isinstance(a, nn.Linear) and isinstance(b, BatchNorm | nn.LayerNorm)]
