"""The protocol of a loss on the policy that is no part of an algorithm, such as a penalty on its activity."""

from typing import Protocol

from tropism.experience.replay import Windows
from tropism.fused import SoftActorCriticTwin


class ExtraLoss(Protocol):
    def fuse(self, twin: SoftActorCriticTwin) -> None:
        """From now on, `backward` follows this twin's gradient on the same windows, and may build on its work."""

    def backward(self, windows: Windows) -> dict[str, float]:
        """Add the loss's gradient to the policy's, and return metrics."""
