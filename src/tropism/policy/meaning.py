"""Warnings for a user's module that runs, but does not mean what Tropism takes it to mean."""

import math
import warnings

import torch
from torch import Tensor, nn

from tropism.nets.encoder import evaluating, frozen
from tropism.policy.policy import Policy

_WIDEST_INITIALISER = 2.5  # root mean square of weights, times the root of the layer's narrower side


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
    with evaluating(policy):
        outputs = policy.mlp(policy.encoder(policy.observer, obs)).reshape(16, -1).float()
    *_, last = (policy.mlp if "encoder" in policy.user_modules else policy.encoder).modules()
    if policy.squash and isinstance(last, nn.Tanh):
        return "ends in a tanh, and sac applies one of its own, so actions cannot reach their bounds"
    if not policy.actions.continuous and _are_probabilities(outputs, last):
        return (
            "gives probabilities, as a softmax or a sigmoid does, but its outputs are taken for logits, so the policy "
            "can never be sure of an action"
        )
    return None


def _are_probabilities(outputs: Tensor, last: nn.Module) -> bool:
    """Whether rows sum to a whole number, one for each softmax, or come from a sigmoid that is known to be last."""
    if not ((outputs >= 0) & (outputs <= 1)).all():
        return False
    sums = outputs.sum(1)
    return isinstance(last, nn.Sigmoid) or bool(sums[0] > 0.5 and torch.allclose(sums, sums[0].round(), atol=1e-4))


def _looks_trained(module: nn.Module) -> bool:
    """No initialiser freezes a layer, leaves a gradient, or gives such weights as these."""
    if any(map(frozen, module.modules())) or any(p.grad is not None and p.grad.any() for p in module.parameters()):
        return True
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and layer.in_features:
            weight, bias = layer.weight.detach(), layer.bias
            if weight.square().mean().sqrt() * math.sqrt(min(weight.shape)) > _WIDEST_INITIALISER:
                return True
            # A bias starts constant, or as PyTorch draws it: in one operation, within 1 / sqrt(inputs).
            varies = bias is not None and (bias != bias[0]).any()
            if varies and (bias._version > 1 or bias.abs().max() > 1.001 / math.sqrt(layer.in_features)):
                return True
    return False
