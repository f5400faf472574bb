"""Which of a built-in learner's functions are captured."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from tropism.capture import Captured, is_opaque
from tropism.capture.precompiling import start_precompiling
from tropism.devices import is_gpu
from tropism.policy import Policy
from tropism.randomness import hides_draws
from tropism.threads import cores

_LARGEST_IMAGE = 2048  # numbers. Images, and convolutions of them, are what PyTorch does best


def captured(
    function: Callable[..., Any], settings: Any, policy: Policy, *critics: nn.Module, warn: bool = True
) -> Captured:
    """With `warn`, it says so if something in the user's modules keeps it from being taped."""
    on_gpu = is_gpu(policy.device)
    threads = 1 if on_gpu else settings.threads or cores()
    found = Captured(function, "The loss", warn, threads=min(threads, cores(), 2))
    leaves = policy.observer.observations.leaves
    parts = [part for each in (policy, *critics) for part in each.modules()]
    has_pictures = any(math.prod(leaves[path].shape) > _LARGEST_IMAGE for path in policy.observer.images)
    has_pictures |= bool(policy.observer.images) and any(isinstance(part, nn.Conv2d) for part in parts)
    has_opaque_parts = hides_draws(policy, *critics) or any(map(is_opaque, parts))
    if not settings.fused or has_opaque_parts or (not on_gpu and (policy.device.type != "cpu" or has_pictures)):
        found.refusal = "it is not wanted"
    elif threads > 1 and not (policy.user_modules or policy.observer.items):  # those act by a tape, and need it at once
        start_precompiling()
    return found
