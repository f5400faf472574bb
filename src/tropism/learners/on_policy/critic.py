"""The state-value network."""

import torch
from torch import Tensor, nn

from tropism.errors import UsageError
from tropism.learners.gradient_settings import GradientSettings
from tropism.nets.encoder import Encoder, UserEncoder, output_size
from tropism.nets.memory import Inputs, Memory
from tropism.nets.mlp import MLP
from tropism.nets.observer import Observer
from tropism.policy import Policy


class Critic(nn.Module):
    """Gives a value for each stream of reward: the environment's, and then curiosity's if there is any.

    It reads the policy's encoder features. A user's `critic=` reads what their `network=` would: their encoder's
    features if they gave one, and otherwise the observations.
    """

    def __init__(self, policy: Policy, settings: GradientSettings, streams: int, custom: nn.Module | None) -> None:
        super().__init__()
        settings = settings.for_critic()
        self.streams = streams
        self.encoder: Encoder | UserEncoder | None = None  # None: it shares the policy's
        if "encoder" not in policy.user_modules:
            if custom is not None:
                self.encoder, custom = UserEncoder(policy.observer, custom, "critic"), nn.Identity()
            elif "network" in policy.user_modules:
                self.encoder = Encoder(policy.observer, settings)
        if custom is not None:
            settings = settings.model_copy(update={"core": "none"})
        self.memory = Memory((self.encoder or policy.encoder).features, policy.actions, settings)
        if custom is None:
            self.mlp: nn.Module = MLP([self.memory.features, *self.memory.later_layers, streams], settings, gain=1.0)
            return
        self.mlp = custom
        example = torch.zeros(2, self.memory.features, device=policy.device)
        if (outputs := output_size(custom, "critic", example)) != streams:
            wanted = "two with curiosity (the reward's value, then the bonus's)" if streams > 1 else "one"
            raise UsageError(f"critic= gives {outputs} values for each observation, but must give {wanted}.")

    def forward(
        self, observer: Observer, inputs: Inputs, features: Tensor | None, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Values [T, B, streams] and the next state. `features` are the policy's, and needed only if shared."""
        shape = inputs.starts.shape
        if self.encoder is not None:
            obs = {path: leaf.flatten(0, 1) for path, leaf in inputs.obs.items()}
            features = self.encoder(observer, obs).reshape(*shape, -1)
        remembered, state = self.memory(features, inputs, state)
        return self.mlp(remembered.flatten(0, 1)).reshape(*shape, self.streams), state
