"""Warnings for a user's module that runs, but does not mean what Tropism takes it to mean."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tropism.nets.encoder import eval_mode, frozen
from tropism.policy.policy import Policy

_WIDEST_INITIALISER = 2.5  # root mean square of weights, times the root of the layer's narrower side
_MOST_INITIAL_WRITES = 8  # an optimiser writes to a weight at every step
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy")


def warn_of_misuse(policy: Policy, pretrained_is_expected: bool) -> None:
    """Call it before any training. With `init_from`, trained weights come with their own statistics."""
    if "network" in policy.user_modules and (cause := _wrong_ending(policy)):
        warnings.warn(f"The module given as network= {cause}. Remove its last nonlinearity.", stacklevel=1)
    if pretrained_is_expected or not (policy.observer.numbers and policy.settings.normalize_obs):
        return
    if policy.user_modules and _looks_trained(policy.encoder):
        warnings.warn(
            f"The module given as {policy.user_modules[0]}= looks pretrained, but it will be fed observations that are "
            "standardised by running statistics, and so lose what it knows. If it expects raw observations, pass "
            "normalize_obs=False.",
            stacklevel=1,
        )


def _wrong_ending(policy: Policy) -> str | None:
    obs = policy.observer.example(16)
    generator = torch.Generator().manual_seed(0)
    for path in policy.observer.numbers:
        obs[path] = 30 * torch.randn(obs[path].shape, generator=generator).to(policy.device)
    with eval_mode(policy), torch.enable_grad():
        outputs = policy.mlp(policy.encoder(policy.observer, obs))
    last = _last_operation(outputs)
    if policy.squash and last == "Tanh":
        return "ends in a tanh, and sac applies one of its own, so actions cannot reach their bounds"
    if policy.actions.continuous:
        return "ends in a sigmoid, so it reaches only the upper half of the actions" if last == "Sigmoid" else None
    if last in ("Sigmoid", "Tanh") or _are_probabilities(outputs.detach().reshape(16, -1).float()):
        return (
            "has bounded outputs, as after a softmax, a sigmoid or a tanh, but they are taken for logits, so the "
            "policy can never be sure of an action"
        )
    return None


def _last_operation(outputs: Tensor) -> str:
    """What autograd calls the operation that gave the outputs their values, be it a module or a function."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return node.name().partition("Backward")[0] if node else ""


def _are_probabilities(outputs: Tensor) -> bool:
    """Whether rows sum to a whole number, one for each softmax."""
    sums, bounded = outputs.sum(1), ((outputs >= 0) & (outputs <= 1)).all()
    return bool(bounded and sums[0] > 0.5 and torch.allclose(sums, sums[0].round(), atol=1e-4))


def _looks_trained(module: nn.Module) -> bool:
    """No initialiser freezes a layer, leaves a gradient, or gives such weights as these."""
    if any(map(frozen, module.modules())) or any(p.grad is not None and p.grad.any() for p in module.parameters()):
        return True
    return any(_layer_looks_trained(layer) for layer in module.modules() if isinstance(layer, _WEIGHTED))


def _layer_looks_trained(layer: Any) -> bool:
    weight, bias = layer.weight.detach().flatten(1), layer.bias
    if not weight.numel():
        return False
    wide = weight.square().mean().sqrt() * math.sqrt(min(weight.shape)) > _WIDEST_INITIALISER
    if wide or layer.weight._version > _MOST_INITIAL_WRITES:
        return True
    if bias is None or (bias == bias[0]).all():
        return False
    # A bias starts constant, tiny, or as PyTorch draws it: in one operation, within 1 / sqrt(inputs).
    reach = bias.abs().max() * math.sqrt(weight.shape[1])
    return bool(reach > 1.001 or (bias._version > 1 and reach > 0.2))
