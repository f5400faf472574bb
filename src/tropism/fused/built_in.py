"""Which policies are made wholly of built-in parts, and which operation of `kernels/operations.py` each layer is."""

import numpy as np
import torch
from torch import nn

from tropism.kernels.activations import LEAK, LEAKY_RELU, RELU, TANH
from tropism.kernels.layers import Layer
from tropism.kernels.lookup import WIDTH
from tropism.kernels.operations import LAYER_NORM, LINEAR, LOOKUP, NORM_EPSILON
from tropism.nets.cores import Core
from tropism.nets.encoder import Encoder
from tropism.nets.heads import CategoricalHead, GaussianHead, MixedHead
from tropism.nets.lookup import Lookup
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.observer import Observer

_WITHOUT_OPTIONS = {nn.Tanh: TANH, nn.ReLU: RELU}


def kind_of(layer: nn.Module) -> int | None:
    """The operation that computes just what this layer does, if there is one."""
    if type(layer) is nn.Linear and layer.bias is not None:
        return LINEAR
    if type(layer) is Lookup and layer.table.shape[1] == WIDTH:
        return LOOKUP
    if type(layer) is nn.LayerNorm and layer.bias is not None and np.float32(layer.eps) == NORM_EPSILON:
        return LAYER_NORM
    if type(layer) is nn.LeakyReLU and np.float32(layer.negative_slope) == LEAK:
        return LEAKY_RELU
    return _WITHOUT_OPTIONS.get(type(layer))


def layers_of(mlp: nn.Module) -> list[Layer]:
    """The operations for a list of layers that have them, and that begins with a linear one or a lookup."""
    layers, units = [], 0
    assert isinstance(mlp, nn.Sequential)
    for layer in mlp:
        inputs = units
        if isinstance(layer, nn.Linear | Lookup):
            inputs, units = layer.in_features, layer.out_features
        kind = kind_of(layer)
        assert kind is not None
        layers.append(Layer(kind, inputs, units, sum(parameter.numel() for parameter in layer.parameters())))
    return layers


def applies(policy: nn.Module, wanted: bool = True, anywhere: bool = False) -> bool:
    """Not with a user's module, an image or a set, a layer with no operation, a hook, or tied weights.

    The weights must be on the CPU, unless they may be `anywhere`.
    """
    return (
        wanted
        and all(map(_is_built_in, policy.children()))
        and len(list(policy.parameters())) == len(list(policy.named_parameters(remove_duplicate=False)))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules())
        and all(weights.dtype == torch.float32 and (anywhere or weights.is_cpu) for weights in policy.parameters())
    )


def _is_built_in(part: nn.Module) -> bool:
    """Types are compared exactly, since a subclass may compute anything."""
    if type(part) is MLP:
        kinds = [type(layer) for layer in part]
        in_order = kinds[:1] in ([], [nn.Linear], [Lookup]) and Lookup not in kinds[1:]
        return in_order and all(kind_of(layer) is not None for layer in part)
    if type(part) is Observer:
        return not (part.images or part.items)
    if type(part) in (Encoder, Memory, MixedHead, nn.ModuleList):
        return all(map(_is_built_in, part.children()))
    return type(part) in (Core, CategoricalHead, GaussianHead)
