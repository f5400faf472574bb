"""The one decision of whether kernels may stand in for autograd."""

from collections.abc import Iterable

import torch
from torch import nn

from tropism.fused.adam import FlatAdam
from tropism.fused.layers import kind_of
from tropism.nets.cores import Core
from tropism.nets.encoder import Encoder
from tropism.nets.heads import CategoricalHead, GaussianHead, MixedHead
from tropism.nets.lookup import Lookup
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.observer import Observer


def applies(*networks: nn.Module, wanted: bool = True, optimizers: Iterable[object] = ()) -> bool:
    """Whether a policy, and any critics given with it, are made wholly of parts that have twins.

    Anything else sends the run to autograd: a user's module, an image, a layer with no operation, a hook that a twin
    would not call, weights that are tied or are not float32 on the CPU, or an optimiser that does not keep them in
    one vector.
    """
    modules = [module for network in networks for module in network.modules()]
    return (
        wanted
        and all(isinstance(optimizer, FlatAdam) for optimizer in optimizers)
        and all(_has_twin(part) for network in networks for part in network.children())
        and all(len(list(n.parameters())) == len(list(n.named_parameters(remove_duplicate=False))) for n in networks)
        and not any(module._forward_hooks or module._forward_pre_hooks for module in modules)
        and all(p.dtype == torch.float32 and p.is_cpu for network in networks for p in network.parameters())
    )


def _has_twin(part: nn.Module) -> bool:
    """Types are compared exactly, since a subclass may compute anything."""
    if type(part) is MLP:
        kinds = [type(layer) for layer in part]
        in_order = kinds[:1] in ([], [nn.Linear], [Lookup]) and Lookup not in kinds[1:]
        return in_order and all(kind_of(layer) is not None for layer in part)
    if type(part) is Observer:
        return not part.images
    if type(part) in (Encoder, Memory, MixedHead, nn.ModuleList):
        return all(map(_has_twin, part.children()))
    return type(part) in (Core, CategoricalHead, GaussianHead)
