"""A module's weights: by name, the same whether or not `torch.compile` has wrapped any part of it, and drawn afresh."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

from tropism.errors import UsageError
from tropism.nets.encoder import frozen

M = TypeVar("M", bound=nn.Module)
_WRAPPER = "_orig_mod."


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {name.replace(_WRAPPER, ""): value for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = {name.replace(_WRAPPER, ""): name for name in module.state_dict()}
    plain = {name.replace(_WRAPPER, ""): value for name, value in weights.items()}
    module.load_state_dict({own.get(name, name): value for name, value in plain.items()})


@contextmanager
def as_saved(place: object, kind: type[Exception], **modules: nn.Module | None) -> Iterator[None]:
    """Surrounds the rebuilding of a saved policy. That was built once, so what fails now is a module given again."""
    try:
        yield
    except (UsageError, RuntimeError) as error:
        given = " or ".join(keyword for keyword, module in modules.items() if module is not None)
        if not given or torch.get_default_dtype() != torch.float32:
            raise
        raise kind(
            f"This is not the {given} that was saved in {place}. Give one with the same layers and outputs.\n"
            f"It does not fit: {error}"
        ) from error


@torch.no_grad()
def reinitialized(module: M) -> M:
    """A copy whose trainable weights are drawn afresh, or shuffled where their module cannot draw them."""
    twin = deepcopy(module)
    for part in twin.modules():
        if frozen(part):
            continue
        if callable(reset := getattr(part, "reset_parameters", None)):
            reset()
            continue
        for weights in part.parameters(recurse=False):
            if weights.requires_grad:
                weights.copy_(weights.flatten()[torch.randperm(weights.numel())].view(weights.shape))
    return twin
