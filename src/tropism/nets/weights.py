"""A module's weights by name, the same whether or not `torch.compile` has wrapped any part of it."""

from collections.abc import Mapping

from torch import Tensor, nn

_WRAPPER = "_orig_mod."


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {name.replace(_WRAPPER, ""): value for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    own = {name.replace(_WRAPPER, ""): name for name in module.state_dict()}
    plain = {name.replace(_WRAPPER, ""): value for name, value in weights.items()}
    module.load_state_dict({own.get(name, name): value for name, value in plain.items()})
