"""The policy's network: observer, encoder, memory, MLP, head."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from gymnasium import Space
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.errors import UsageError
from tropism.nets.cores import Probe
from tropism.nets.encoder import Encoder, UserEncoder, call_in_place, eval_mode, output_size
from tropism.nets.heads import CategoricalHead, GaussianHead, JointHead, MixedHead
from tropism.nets.lookup import Lookup
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.module_checks import (
    are_probabilities,
    largest_input_of_a_layer,
    last_operation,
    random_rows,
    refuse_bounded_outputs,
    refuse_mixed_rows,
)
from tropism.nets.observer import Observer
from tropism.randomness import Draws
from tropism.rollout import Inputs, Rollout
from tropism.settings.policy import PolicySettings
from tropism.spaces import MASK

_MOST_JOINT = 65_536


class Output(NamedTuple):
    params: Tensor  # [T, B, P]: masked logits, or means and then log standard deviations
    features: Tensor  # [T, B, F]: the encoder's output, which a critic may share
    state: Tensor  # [B, S], after the last step; S is 0 without a core


_LARGE_INPUT = 200.0


class PolicyNetwork(nn.Module):
    """What a `Policy` computes, and all that learners and kernels need of it."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        settings: PolicySettings,
        *,
        squash: bool = False,
        encoder: nn.Module | None = None,
        network: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if (dtype := torch.get_default_dtype()) != torch.float32:
            raise UsageError(f"Tropism's networks are float32, but PyTorch's default dtype has been set to {dtype}.")
        if network is not None and settings.core != "none":
            raise UsageError("network= replaces the layers that hold the core. To add memory, pass it as encoder=.")
        self.observation_space, self.action_space = observation_space, action_space
        self.settings = PolicySettings(**{name: getattr(settings, name) for name in PolicySettings.model_fields})
        self.actions = Actions(action_space, self.settings)
        self.squash = squash and self.actions.continuous
        self.user_modules = [name for name, given in (("encoder", encoder), ("network", network)) if given is not None]
        self.notes: dict[str, Any] = {}  # saved with the policy, such as the preprocessing that it expects
        self._read_from: Path | None = None  # the folder of its file, from which no code may be imported

        self.observer = Observer(observation_space, settings)
        self.encoder: Encoder | UserEncoder
        if encoder is not None:
            self.encoder = UserEncoder(self.observer, encoder, "encoder")
        elif network is not None:  # it reads the observations itself, and leaves the later stages nothing to do
            self.encoder = UserEncoder(self.observer, network, "network")
        else:
            self.encoder = Encoder(self.observer, settings)
        rewards = self.observer.reward_normalizer
        self.memory = Memory(self.encoder.features, self.actions, self.settings, self.encoder.ids, rewards)

        self.mlp: nn.Module
        joint = settings.joint_actions and self.actions.choices > 1
        if joint and (network is not None or self.actions.dimensions or math.prod(self.actions.groups) > _MOST_JOINT):
            raise UsageError(
                f"joint_actions needs the built-in layers, and discrete actions with at most {_MOST_JOINT:,} "
                f"combinations, but {'network= is given' if network else f'the actions are {action_space}'}."
            )
        if network is None:
            outputs = math.prod(self.actions.groups) if joint else self.actions.width * (2 if self.squash else 1)
            sizes = [self.memory.features, *self.memory.later_layers, outputs]
            self.mlp = MLP(sizes, settings, gain=0.01, orthogonal=not self.squash, ids=self.memory.ids)
        else:
            self.mlp = nn.Identity() if encoder is None else network
            outputs = output_size(self.mlp, "network", torch.zeros(2, self.memory.features))
        self.head: CategoricalHead | GaussianHead | MixedHead
        if self.actions.continuous:
            self.head = GaussianHead(self.actions, outputs, self.squash, settings.initial_std)
        elif self.actions.dimensions:
            self.head = MixedHead(self.actions, outputs, settings.initial_std)
        else:
            self.head = JointHead(self.actions) if joint else CategoricalHead(self.actions, outputs)
        if network is not None and settings.observer_version > 2 and isinstance(self.head, CategoricalHead):
            tried = self._network_outputs()
            bits = self.head.one_logit_per_bit
            self.head.takes_probabilities = last_operation(tried) == "Sigmoid" if bits else are_probabilities(tried)

    def _network_outputs(self) -> Tensor:
        """What `network=` gives for some random observations, [N, outputs], with its graph."""

        def tried(with_graph: bool) -> Tensor:
            with Draws(0), eval_mode(self), torch.inference_mode(False), torch.set_grad_enabled(with_graph):
                obs = self.observer.nested(self.observer.random_obs(torch.arange(2)))
                outputs = call_in_place(cast(UserEncoder, self.encoder).module, obs)
                if "encoder" in self.user_modules:
                    outputs = call_in_place(self.mlp, outputs.reshape(2, -1))
            return outputs.reshape(2, -1)

        outputs = tried(with_graph=True)
        tried(with_graph=False)  # a module that keeps a tensor with a graph cannot be copied
        return outputs

    def check_modules(self) -> None:
        """Before training, refuse a user's module that would run, but would not mean what it is taken to mean."""
        if not isinstance(self.encoder, UserEncoder):
            return
        refuse_mixed_rows(
            self.encoder, self.user_modules[0], lambda rows: self.encoder(self.observer, self.observer.random_obs(rows))
        )
        if len(self.user_modules) == 2:
            refuse_mixed_rows(
                self.mlp, "network", lambda rows: self.mlp(random_rows(rows, self.memory.features, self.device))
            )
        if "network" in self.user_modules and not getattr(self.head, "takes_probabilities", False):
            refuse_bounded_outputs(self._network_outputs(), self.actions, self.squash)

    def warn_of_large_inputs(self) -> None:
        """Once there are statistics: a user's module gets raw observations, which its layers may not expect."""
        observer, normalizer = self.observer, self.observer.normalizer
        if not (isinstance(self.encoder, UserEncoder) and observer.raw_for_modules and observer.numbers):
            return
        typical = normalizer.mean + normalizer.var.sqrt() * normalizer.mean.sign()
        if typical.abs().max() < _LARGE_INPUT:
            return
        parts = zip(observer.numbers, typical.split([*observer.numbers.values()]))
        obs = observer.random_obs(torch.arange(2))
        obs |= {path: part.expand(2, -1).reshape(obs[path].shape) for path, part in parts}
        largest = largest_input_of_a_layer(self.encoder, lambda: self.encoder(observer, obs))
        if largest >= _LARGE_INPUT:
            warnings.warn(
                f"A linear layer of your {self.user_modules[0]} gets numbers as large as {largest:.3g}, and is "
                "unlikely to learn from them: your own modules get raw observations. Give normalize_obs=True to have "
                "them standardised, or False if this is what the module expects.",
                stacklevel=1,
            )

    @property
    def device(self) -> torch.device:
        return self.observer.normalizer.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return self.observer.like.dtype

    @property
    def recurrent(self) -> bool:
        return self.memory.core is not None

    @property
    def reads_raw_numbers(self) -> bool:
        """Whether the observation's numbers go to a user's module as the environment gave them."""
        return bool(self.user_modules) and self.observer.raw_for_modules

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, self.memory.state_size, device=self.device)

    def forward(self, inputs: Inputs, state: Tensor, probe: Probe | None = None) -> Output:
        features = self.encode(inputs)
        remembered, state = self.memory(features, inputs, state, probe)
        return Output(self.decide(remembered, inputs.obs.get(MASK)), features, state)

    def outputs(self, inputs: Inputs, state: Any = None) -> Tensor:
        """For a learner: the action distribution's parameters, [T, B, P] or [N, P], on a rollout's inputs or some.

        They are logits, with those of illegal actions far below the rest, or means and then log standard deviations.
        A recurrent policy needs the `state` [B, S] that it had before the first of them.
        """
        if state is None and self.recurrent:
            raise UsageError("This policy has a core, so `outputs` needs its state, such as rollout.states[0].")
        sequences = (inputs if inputs.starts.ndim == 2 else inputs.select(None)).tensors(self.device)
        state = self.initial_state(sequences.starts.shape[1]) if state is None else torch.as_tensor(state)
        params = self(sequences, state.to(self.device)).params
        return params if inputs.starts.ndim == 2 else params[0]

    def features(self, inputs: Inputs) -> Tensor:
        """For a learner's critic: the encoder's features, [T, B, F] or [N, F], on a rollout's inputs or some.

        A large category is given as the policy's own vector for it, which takes no gradient from here. A `network`
        with no encoder has no features of its own, so it is the observations that are given.
        """
        sequences = (inputs if inputs.starts.ndim == 2 else inputs.select(None)).tensors(self.device)
        if list(self.user_modules) == ["network"]:
            if self.observer.items:
                raise UsageError("A Sequence or a Graph has features only by an encoder. Pass encoder= with network=.")
            obs = {path: leaf.flatten(0, 1) for path, leaf in sequences.obs.items()}
            parts = [self.observer.vector(obs, with_ids=False)] if self.observer.vector_size else []
            parts += [images.flatten(1) for images in self.observer.normalized_images(obs)]
            return torch.cat(parts, 1).unflatten(0, inputs.starts.shape)
        features = self.encode(sequences).reshape(*inputs.starts.shape, self.encoder.features)
        if not self.encoder.ids:
            return features
        lookup = next(part for part in self.modules() if isinstance(part, Lookup))
        return torch.cat([lookup.vectors(features).detach(), features[..., lookup.count :]], -1)

    def update_statistics(self, rollout: Rollout) -> None:
        """For a learner: move the observations' running statistics by those that a rollout acted on."""
        observer = self.observer
        if not (observer.normalizer.enabled or observer.image_normalizers or observer.reward_normalizer):
            return
        rewards = None if observer.reward_normalizer is None else rollout.rewards[rollout.live]
        observer.update(rollout.live_obs(), rewards)

    def encode(self, inputs: Inputs) -> Tensor:
        """The encoder's features, [T, B, F]."""
        obs = {path: leaf.flatten(0, 1) for path, leaf in inputs.obs.items()}
        return self.encoder(self.observer, obs).reshape(*inputs.starts.shape, self.encoder.features)

    def decide(self, remembered: Tensor, mask: Tensor | None = None) -> Tensor:
        """The action distribution's parameters, [T, B, P], from the memory's output."""
        outputs = self.mlp(remembered.flatten(0, 1))
        return self.head(outputs.reshape(*remembered.shape[:2], outputs.shape[1:].numel()), mask)
