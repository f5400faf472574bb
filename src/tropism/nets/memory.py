"""A network's memory: an input layer and a recurrent core, or nothing at all."""

import torch
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.devices import constant
from tropism.nets.cores import Core, Probe
from tropism.nets.lookup import Id
from tropism.nets.mlp import MLP
from tropism.nets.normalizer import Normalizer
from tropism.nets.observer import NORMALIZED_REWARD
from tropism.rollout import Inputs
from tropism.settings.policy import PolicySettings


class Memory(nn.Module):
    """Features [T, B, F] to features that also know the episode so far. With no core it passes them on unchanged."""

    reward_normalizer: Normalizer | None

    def __init__(
        self,
        features: int,
        actions: Actions,
        settings: PolicySettings,
        ids: tuple[Id, ...] = (),
        reward_normalizer: Normalizer | None = None,
    ) -> None:
        super().__init__()
        vars(self)["reward_normalizer"] = reward_normalizer  # it is the observer's, and so is no part of this module
        self.actions, self.settings = actions, settings
        self.core: Core | None = None
        self.features, self.state_size, self.units, self.inputs = features, 0, 0, 0
        self.later_layers = settings.hidden  # the hidden sizes left for the MLP that follows
        self.ids = ids  # those left for it to look up
        if settings.core != "none":
            size = features + settings.action_input * actions.width + settings.reward_input
            self.input_layer = MLP([size, *settings.hidden[:1]], settings, gain=None, ids=ids)
            size = self.input_layer.sizes[-1]
            self.core = Core(settings.core, size, settings.core_size)
            self.features = settings.core_size + settings.core_skip * size
            self.state_size, self.units, self.inputs = self.core.state_size, self.core.size, size
            self.later_layers, self.ids = settings.hidden[1:], ()

    def forward(
        self, features: Tensor, inputs: Inputs, state: Tensor, probe: Probe | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.core is None:
            return features, state
        x, state = self.drive(features, inputs), state.to(features.dtype)
        if probe is None:
            h, state = self.core(x, inputs.starts, state)
        else:
            steps = []
            for x_t, start in zip(x, inputs.starts):
                x_t = probe("input", x_t)
                state = probe("state", self.core.step(x_t, state * ~start[:, None], probe))
                steps.append((x_t, probe("readout", state[:, : self.core.size])))
            x, h = (torch.stack(column) for column in zip(*steps))
        return self.join(h, x), state

    def drive(self, features: Tensor, inputs: Inputs) -> Tensor:
        """The input layer's output, [T, B, I], which drives the core."""
        parts, ongoing = [features], ~inputs.starts[..., None]
        if self.settings.action_input:
            parts.append(as_felt(self.actions, inputs.last_action).to(features.dtype) * ongoing)
        if self.settings.reward_input:  # on a logarithmic scale, since a rare reward is many deviations out
            reward = inputs.obs.get(NORMALIZED_REWARD, inputs.last_reward)[..., None]
            if (normalizer := self.reward_normalizer) is not None and NORMALIZED_REWARD not in inputs.obs:
                reward = (reward.double() - normalizer.mean) / normalizer.deviation()
            parts.append((reward.sign() * reward.abs().log1p()).to(features.dtype) * ongoing)
        return self.input_layer(torch.cat(parts, -1))

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """The next state: a pure function of the drive [N, I] and the state [N, S]."""
        assert self.core is not None
        return self.core.step(x, state)

    def join(self, h: Tensor, x: Tensor) -> Tensor:
        """The output features, from the core's activity and its drive."""
        return torch.cat([h, x], -1) if self.settings.core_skip else h


def as_felt(actions: Actions, raw: Tensor) -> Tensor:
    """Raw actions [..., size] as the environment got them, [..., width]: one-hot groups, and numbers within bounds."""
    ranges = [torch.arange(n, device=raw.device) for n in actions.groups]
    parts = [(raw[..., g, None] == options).to(raw.dtype) for g, options in enumerate(ranges)]
    if actions.dimensions:
        numbers, bounded = raw[..., actions.choices :], constant(actions.bounded, raw.device)
        parts.append(torch.where(bounded, numbers.clamp(-1, 1), numbers))
    return torch.cat(parts, -1)
