"""Parameters as views of one flat vector, which kernels and PyTorch then both see."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


def _shared_vector(tensors: Sequence[Tensor]) -> Tensor | None:
    """The vector that the tensors already tile, in order, if there is one."""
    first = tensors[0].detach()
    storage, end = first.untyped_storage().data_ptr(), first.storage_offset()
    for tensor in tensors:
        if tensor.untyped_storage().data_ptr() != storage or tensor.storage_offset() != end:
            return None
        end += tensor.numel()
    return first.as_strided((end - first.storage_offset(),), (1,))


def _views(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive views with the shapes and memory formats (channels-last, say) of `like`."""
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.as_strided(t.shape, torch.empty_like(t, device="meta").stride()) for part, t in zip(parts, like)]


def flat_weights(parameters: Iterable[nn.Parameter]) -> Tensor:
    """The vector that these parameters are views of. They are moved into a new one unless they already tile one."""
    parameters = list(parameters)
    if not parameters:
        return torch.zeros(0)
    vector = _shared_vector(parameters)
    if vector is None:
        vector = torch.empty(sum(p.numel() for p in parameters))
        for parameter, view in zip(parameters, _views(vector, parameters)):
            parameter.data = view.copy_(parameter.detach())
    return vector


def flat_gradients(parameters: Iterable[nn.Parameter]) -> Tensor:
    """The same for their gradients, which start at zero."""
    parameters = list(parameters)
    if not parameters:
        return torch.zeros(0)
    gradients = [p.grad for p in parameters if p.grad is not None]
    vector = _shared_vector(gradients) if len(gradients) == len(parameters) else None
    if vector is None:
        vector = torch.zeros(sum(p.numel() for p in parameters))
        for parameter, view in zip(parameters, _views(vector, parameters)):
            parameter.grad = view
    return vector
