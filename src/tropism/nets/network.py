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
from tropism.nets import module_checks as checks
from tropism.nets.conventions import read_network
from tropism.nets.cores import Probe
from tropism.nets.encoder import Encoder, UserEncoder, eval_mode, moved_to, output_size
from tropism.nets.heads import CategoricalHead, GaussianHead, JointHead, MixedHead
from tropism.nets.lookup import Lookup
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.observer import Observer
from tropism.nets.user_memory import FlatObservations, UserMemory
from tropism.nets.user_network import UserNetwork
from tropism.randomness import Draws
from tropism.rollout import Inputs, Rollout
from tropism.settings.policy import PolicySettings
from tropism.spaces import MASK, ROOT

_MOST_JOINT = 65_536
_LARGE_INPUT = 200.0
_TRIED = 8  # inputs. With fewer, two samples of discrete actions would often be equal


class Output(NamedTuple):
    params: Tensor  # [T, B, P]: masked logits, or means and then log standard deviations
    features: Tensor  # [T, B, F]: what a critic may share: the encoder's output, or the values that a network returns
    state: Tensor  # [B, S], after the last step; S is 0 without a core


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
        if network is None and settings.outputs:
            raise UsageError("outputs names the parts of what your own network= returns, and none is given.")
        self.observation_space, self.action_space = observation_space, action_space
        self.settings = PolicySettings(**{name: getattr(settings, name) for name in PolicySettings.model_fields})
        self.actions = Actions(action_space, self.settings)
        self.squash = squash and self.actions.continuous
        self.user_modules = [name for name, given in (("encoder", encoder), ("network", network)) if given is not None]
        self.notes: dict[str, Any] = {}  # saved with the policy, such as the preprocessing that it expects
        self._read_from: Path | None = None  # the folder of its file, from which no code may be imported

        self.observer = Observer(observation_space, settings)
        self.encoder: Encoder | UserEncoder | FlatObservations
        self.memory: Memory | UserMemory
        self.value_size = 0  # how many values a user's network returns
        if encoder is not None:
            self.encoder = UserEncoder(self.observer, encoder, "encoder")
        if network is not None:
            network = read_network(network, self._network_inputs, self.actions, settings.outputs)
        if isinstance(network, UserNetwork):
            self.settings, self.value_size = (
                self.settings.model_copy(update={"outputs": network.names}),
                network.value_size,
            )
        if isinstance(network, UserNetwork) and network.layout:
            self._add_own_memory(network)
        else:
            if encoder is None:  # a network reads the observations itself, and leaves the later stages nothing to do
                self.encoder = (
                    UserEncoder(self.observer, network, "network")
                    if network is not None
                    else Encoder(self.observer, settings)
                )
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
            self.mlp = nn.Identity() if encoder is None or self.recurrent else network
            outputs = output_size(self.mlp, "network", torch.zeros(2, self.memory.features)) - self.value_size
        self.head: CategoricalHead | GaussianHead | MixedHead
        if self.actions.continuous:
            self.head = GaussianHead(self.actions, outputs, self.squash, settings.initial_std)
        elif self.actions.dimensions:
            self.head = MixedHead(self.actions, outputs, settings.initial_std)
        else:
            self.head = JointHead(self.actions) if joint else CategoricalHead(self.actions, outputs)
        if network is not None and settings.observer_version > 2 and isinstance(self.head, CategoricalHead):
            self.head.takes_infinities = True
            if not isinstance(network, UserNetwork):
                tried = self._logits_and_means()[0].reshape(_TRIED, -1)
                self.head.takes_probabilities = checks.are_probabilities(tried, self.head.one_logit_per_bit)

    def _add_own_memory(self, network: UserNetwork) -> None:
        if self.settings.reward_input:
            raise UsageError("reward_input is for the built-in cores. Put the reward in your network's observations.")
        nested = None
        if "encoder" not in self.user_modules:
            self.encoder = FlatObservations(self.observer)
            nested = self.encoder.nested
        self.memory = UserMemory(network, nested, self._random_features(torch.arange(4)))

    def _random_features(self, numbers: Tensor) -> Tensor:
        if isinstance(self.encoder, FlatObservations):
            return self.encoder(self.observer, self.observer.random_obs(numbers))
        return checks.random_rows(numbers, self.encoder.features, self.device)

    def _network_inputs(self, numbers: Tensor) -> Any:
        """For a `Trial` of `network=`."""
        if "encoder" in self.user_modules:
            return self._random_features(numbers)
        return self.observer.nested(self.observer.random_obs(numbers))

    @property
    def network(self) -> nn.Module | None:
        """What was given as `network=`, or the `UserNetwork` around it."""
        if "network" not in self.user_modules:
            return None
        if isinstance(self.memory, UserMemory):
            return self.memory.network
        return self.mlp if "encoder" in self.user_modules else cast(UserEncoder, self.encoder).module

    def acting_weights(self) -> list[nn.Parameter]:
        """Its parameters, without those that only a network's value has."""
        network = self.network
        of_value = (
            set(map(network.module.get_parameter, network.value_weights)) if isinstance(network, UserNetwork) else ()
        )
        return [weights for weights in self.parameters() if weights not in of_value]

    def given_modules(self) -> dict[str, nn.Module]:
        """The user's own, by their keywords."""
        found = {"encoder": getattr(self.encoder, "module", None), "network": self.network}
        modules = {keyword: cast(nn.Module, found[keyword]) for keyword in self.user_modules}
        return {keyword: each.module if isinstance(each, UserNetwork) else each for keyword, each in modules.items()}

    def _logits_and_means(self, seed: int = 0) -> list[Tensor]:
        """What `network=` gives for some random inputs, with its graph."""
        network = cast(nn.Module, self.network)

        def call() -> list[Tensor]:
            x = moved_to(network, self._network_inputs(torch.arange(_TRIED)))
            return network.logits_and_means(x) if isinstance(network, UserNetwork) else [network(x)]

        with checks.with_graph(), Draws(seed), eval_mode(self):
            outputs = call()
            with torch.no_grad():  # a module that keeps a tensor with a graph cannot be copied
                call()
        return outputs

    def check_modules(self, by_gradient: bool = False) -> None:
        """Before training, refuse a user's module that would run, but would not mean what it is taken to mean."""
        observer, network = self.observer, self.network
        if "encoder" in self.user_modules:
            checks.check_module(
                self.encoder, "encoder", lambda rows: self.encoder(observer, observer.random_obs(rows)), by_gradient
            )
        if network is None:
            return

        def trial(rows: Tensor) -> Tensor:
            if not self.recurrent:
                return network(self._network_inputs(rows))
            assert isinstance(network, UserNetwork)
            first, state = network.step(self._network_inputs(rows), None)
            return torch.cat([first, network.step(self._network_inputs(rows), state)[0]], 1)

        if isinstance(network, UserNetwork) and network.is_squashed and not self.squash:
            raise UsageError("The network's distribution ends in a tanh, as only sac's does. Return its Normal.")
        checks.check_module(network, "network", trial, by_gradient=False)
        for first, second in zip(self._logits_and_means(), self._logits_and_means(seed=1)):
            if not (first.is_meta or torch.equal(first, second)):
                checks.refuse_sample(first, self.actions)
            if not getattr(self.head, "takes_probabilities", False) and not first.is_meta:
                checks.refuse_unfit_outputs(first, self.actions, self.squash)
        if by_gradient and self.device.type != "meta":
            checks.refuse_cut_gradients(network, "network", trial)
            checks.warn_of_unused_weights(self.given_modules()["network"], "network", self._all_that_it_returns)

    def _all_that_it_returns(self) -> Any:
        network, x = cast(nn.Module, self.network), self._network_inputs(torch.arange(4))
        return network.all_parts(x) if isinstance(network, UserNetwork) else network(x)

    def prepare_kernels(self) -> None:
        """Before training in kernels: find out whether they can unroll a network's own memory."""
        if isinstance(self.memory, UserMemory):
            self.memory.try_all_steps_at_once(self._random_features(torch.arange(8)))

    def warn_of_large_inputs(self) -> None:
        """Once there are statistics: a user's module gets raw observations, which its layers may not expect."""
        observer, normalizer = self.observer, self.observer.normalizer
        if not (self.reads_raw_numbers and observer.numbers):
            return
        typical = normalizer.mean + normalizer.var.sqrt() * normalizer.mean.sign()
        if typical.abs().max() < _LARGE_INPUT:
            return
        parts = zip(observer.numbers, typical.split([*observer.numbers.values()]))
        obs = observer.random_obs(torch.arange(2))
        obs |= {path: part.expand(2, -1).reshape(obs[path].shape) for path, part in parts}
        first = self.encoder if "encoder" in self.user_modules else cast(nn.Module, self.network)
        arguments = (observer, obs) if first is self.encoder else (observer.nested(obs),)
        largest = checks.largest_input_of_a_layer(first, lambda: first(*arguments))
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
        return self.memory.state_size > 0

    @property
    def reads_raw_numbers(self) -> bool:
        """Whether the observation's numbers go to a user's module as the environment gave them."""
        return bool(self.user_modules) and self.observer.raw_for_modules

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, self.memory.state_size, device=self.device)

    def forward(self, inputs: Inputs, state: Tensor, probe: Probe | None = None) -> Output:
        features = self.encode(inputs)
        remembered, state = self.memory(features, inputs, state, probe)
        outputs = self._last_layer(remembered)
        features = outputs[..., -self.value_size :] if self.value_size else features
        return Output(self.head(self.without_values(outputs), inputs.obs.get(MASK)), features, state)

    def outputs(self, inputs: Inputs, state: Any = None) -> Tensor:
        """For a learner: the action distribution's parameters, [T, B, P] or [N, P], on a rollout's inputs or some.

        They are logits, with those of illegal actions far below the rest, or means and then log standard deviations.
        A recurrent policy needs the `state` [B, S] that it had before the first of them.
        """
        if state is None and self.recurrent:
            raise UsageError("This policy has a memory, so `outputs` needs its state, such as rollout.states[0].")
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
        if rollout.uploaded and [*observer.observations.leaves] == [*observer.numbers] == [ROOT] and rollout.live.all():
            return observer.update(rollout.uploaded.select(slice(-1)).obs, rewards)  # they are summed where they lie
        observer.update(rollout.live_obs(), rewards)

    def encode(self, inputs: Inputs) -> Tensor:
        """The encoder's features, [T, B, F]."""
        obs = {path: leaf.flatten(0, 1) for path, leaf in inputs.obs.items()}
        return self.encoder(self.observer, obs).reshape(*inputs.starts.shape, self.encoder.features)

    def decide(self, remembered: Tensor, mask: Tensor | None = None) -> Tensor:
        """The action distribution's parameters, [T, B, P], from the memory's output."""
        return self.head(self.without_values(self._last_layer(remembered)), mask)

    def without_values(self, outputs: Tensor) -> Tensor:
        return outputs[..., : -self.value_size] if self.value_size else outputs

    def _last_layer(self, remembered: Tensor) -> Tensor:
        outputs = self.mlp(remembered.flatten(0, 1))
        return outputs.reshape(*remembered.shape[:2], outputs.shape[1:].numel())
