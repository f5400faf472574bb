"""The state-value network, and the values that it gives a rollout."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import in_tiles
from tropism.devices import is_gpu
from tropism.errors import UsageError
from tropism.fused import FusedObserver
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import GradientSettings
from tropism.nets.encoder import Encoder, UserEncoder, evaluating, output_size
from tropism.nets.memory import Memory
from tropism.nets.mlp import MLP
from tropism.nets.module_checks import check_module, random_rows
from tropism.policy import Policy
from tropism.rollout import GpuRollout, Inputs, Rollout
from tropism.spaces import ROOT, WORLD

_ROWS_AT_ONCE, _ROUND = 1024, 32  # when only values are wanted; and a number of rows that vectorises
_ROWS_ON_A_GPU, _TILE = 1 << 17, 128  # of vectors


class Critic(nn.Module):
    """Gives a value for each stream of reward: the environment's, and then curiosity's if there is any.

    It reads the policy's encoder features. A user's `critic=` reads what their `network=` would: their encoder's
    features if they gave one, and otherwise the observations. In a game it also reads `world_size` numbers of the
    world's state.
    """

    def __init__(
        self, policy: Policy, settings: GradientSettings, streams: int, custom: nn.Module | None, world_size: int = 0
    ) -> None:
        super().__init__()
        settings = settings.for_critic(policy.recurrent)
        self.streams, self._sees_world = streams, world_size > 0
        self.encoder: Encoder | UserEncoder | None = None  # None: it shares the policy's
        if "encoder" not in policy.user_modules:
            if custom is not None:
                self.encoder, custom = UserEncoder(policy.observer, custom, "critic"), nn.Identity()
            elif "network" in policy.user_modules:
                self.encoder = Encoder(policy.observer, settings)
        if custom is not None:
            settings = settings.model_copy(update={"core": "none"})
        encoder = self.encoder or policy.encoder
        self.memory = Memory(
            encoder.features + world_size, policy.actions, settings, encoder.ids, policy.observer.reward_normalizer
        )
        self.state_size, self.shares_encoder = self.memory.state_size, self.encoder is None
        if custom is None:
            sizes = [self.memory.features, *self.memory.later_layers, streams]
            self.mlp: nn.Module = MLP(sizes, settings, gain=1.0, ids=self.memory.ids)
            return
        self.mlp = custom
        example = torch.zeros(2, self.memory.features, device=policy.device)
        if (outputs := output_size(custom, "critic", example)) != streams:
            wanted = "two with curiosity (the reward's value, then the bonus's)" if streams > 1 else "one"
            raise UsageError(f"critic= gives {outputs} values for each observation, but must give {wanted}.")
        self.to(policy.device)

        def trial(rows: Tensor) -> Tensor:
            if self.encoder is None:
                return self.mlp(random_rows(rows, self.memory.features, policy.device))
            return self.encoder(policy.observer, policy.observer.random_obs(rows))

        check_module(self, "critic", trial)

    def start_at_zero(self) -> None:
        """Make every value 0, unless the network is the user's own."""
        if isinstance(self.mlp, MLP):
            nn.init.zeros_(self.mlp.get_parameter(f"{len(self.mlp) - 1}.weight"))

    def forward(self, policy: Policy, inputs: Inputs, features: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """Values [T, B, streams] and the next state. `features` are those of the policy's output, if they are known."""
        shape = inputs.starts.shape
        if self.encoder is not None:
            obs = {path: leaf.flatten(0, 1) for path, leaf in inputs.obs.items()}
            features = self.encoder(policy.observer, obs).reshape(*shape, -1)
        elif features is None:
            features = policy.encode(inputs)
        if self._sees_world:
            features = torch.cat([features, inputs.obs[WORLD]], -1)
        remembered, state = self.memory(features, inputs, state)
        return self.mlp(remembered.flatten(0, 1)).reshape(*shape, self.streams), state


class ValueHead(nn.Module):
    """In a `Critic`'s place, the values that a user's network returns. It has no weights, and the policy's state."""

    shares_encoder = False

    def __init__(self, policy: Policy, settings: GradientSettings, custom: nn.Module | None) -> None:
        super().__init__()
        self.streams, self.state_size = policy.value_size, policy.memory.state_size
        if custom is not None:
            skipping = ["_" if name == "value" else name for name in policy.settings.outputs]
            raise UsageError(
                f"The network returns a value, and critic= gives another. Drop it, or give outputs={skipping}."
            )
        if self.streams > 1 and not settings.curiosity:
            raise UsageError("The network gives two values for each observation, but without curiosity must give one.")
        if self.streams == 1 and settings.curiosity and settings.hide_death:
            raise UsageError("hide_death needs a value for the bonus apart from the reward's. Return values as [N, 2].")

    def start_at_zero(self) -> None:
        """The network is the user's own, and stays as it is."""

    def forward(self, policy: Policy, inputs: Inputs, features: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        if features is None:
            _, features, state = policy(inputs, state)
        return features, state


def make_critic(
    policy: Policy, settings: GradientSettings, custom: nn.Module | None, world_size: int = 0
) -> Critic | ValueHead:
    if policy.value_size:
        return ValueHead(policy, settings, custom)
    return Critic(policy, settings, 2 if settings.curiosity else 1, custom, world_size).to(policy.device)


class Values(NamedTuple):
    of_inputs: np.ndarray  # [T + 1, B, streams]
    following: np.ndarray  # [T, B, streams]: of what truly followed each step, even at a time limit
    state: np.ndarray  # [B, S]: the critic's, after the last step


class Valuer:
    """Values whole rollouts, with no gradient."""

    def __init__(self, policy: Policy, critic: Critic | ValueHead, settings: GradientSettings) -> None:
        self.policy, self.critic, self._acts_on_every_row = policy, critic, settings.game_kind is None
        self._taped = captured(partial(_values, policy, critic), settings, policy, critic, warn=False)
        self._on_gpu = is_gpu(policy.device)
        if self._on_gpu:
            self._taped.refusal = "a few large calls gain nothing from a graph"
        self._observer = FusedObserver(policy.observer)
        self._kept: list[Tensor] = []  # [B, F] for each step

    @contextmanager
    def keeping_features(self) -> Iterator[None]:
        """Surrounds the collecting of a rollout, so that the features that acting makes of images can be valued."""
        self.forget_features()
        if self._on_gpu or not (self.critic.shares_encoder and self.policy.observer.images and self._acts_on_every_row):
            yield
            return
        with self.policy.encoder.register_forward_hook(lambda _, __, features: self._kept.append(features.clone())):
            yield

    def forget_features(self) -> None:
        """Call it before the encoder changes."""
        self._kept.clear()

    def __call__(self, rollout: Rollout, state: np.ndarray) -> Values:
        """`state` is the critic's before the rollout."""
        if isinstance(rollout, GpuRollout):
            return self._in_place(rollout, state)
        self._statistics = self._observer.statistics()
        with self._taped.trusting():
            return self._in_turn(rollout, state) if state.size or self._taped.refusal else self._at_once(rollout, state)

    def _in_place(self, rollout: Any, state: np.ndarray) -> Values:
        """On a GPU, in fixed shapes: each column has as many last observations valued as any could need."""
        (rows, size), truncated = rollout.inputs.starts.shape, rollout.ends.truncated
        times = truncated.int().topk(rollout.most_truncated, 0, sorted=False).indices
        where, obs = (times, torch.arange(size, device=times.device)), dict(rollout.inputs.obs)
        is_last = truncated[where]
        for path, leaf in obs.items():  # a module is given only what the task has given
            last = rollout.final_obs[path][where].where(is_last[(..., *[None] * (leaf.ndim - 2))], leaf[0])
            obs[path] = torch.cat([leaf, last]).flatten(0, 1)
        obs = self.policy.observer.with_normalized(obs, obs[ROOT].shape[:1])
        found = in_tiles(_values_of_rows, obs, self.policy, self.critic, size=_TILE).view(rows + len(times), size, -1)
        values, steps = found[:rows], torch.arange(rows - 1, device=times.device)[:, None]
        following = values[1:]
        for own_times, last in zip(times, found[rows:]):
            following = last.where((truncated & (steps == own_times))[..., None], following)
        return Values(values, following, state)  # type: ignore[arg-type]

    def _at_once(self, rollout: Rollout, state: np.ndarray) -> Values:
        """With no core, all the rows go through one tape, in equal pieces."""
        timed_out, shape = rollout.ends.truncated & rollout.live, rollout.inputs.starts.shape
        usual = math.prod(shape) + shape[1]  # with room for a few last observations
        size = -(-usual // -(-usual // _ROWS_AT_ONCE) // _ROUND) * _ROUND
        count = math.prod(shape) + int(np.count_nonzero(timed_out))
        pieces, obs = -(-count // size), {}
        for path, leaf in rollout.inputs.obs.items():
            last = rollout.final_obs[path][timed_out[rollout.ended]]
            rows = np.concatenate([leaf.reshape(-1, *leaf.shape[2:]), last])
            obs[path] = np.resize(rows, (pieces, 1, size, *leaf.shape[2:]))
        inputs = Inputs(self._observer.prepared(obs, self._statistics), np.zeros((pieces, 1, size), bool), None, None)
        found = np.concatenate(self._taped.over((inputs,), [()] * pieces), 1)[0, :count]
        values = found[: math.prod(shape)].reshape(*shape, -1)
        following = values[1:].copy()
        following[timed_out] = found[math.prod(shape) :]
        return Values(values, following, state)

    def _in_turn(self, rollout: Rollout, state: np.ndarray) -> Values:
        steps, size = rollout.live.shape
        timed_out = rollout.ends.truncated & rollout.live
        everything, observer = (
            rollout.inputs_on(self.policy.device) if self._on_gpu else rollout.inputs,
            self.policy.observer,
        )
        rows = _ROWS_ON_A_GPU if self._on_gpu and not (observer.images or observer.items) else _ROWS_AT_ONCE
        cuts = {*range(0, steps, max(1, rows // size)), steps + 1}
        if state.size:  # pause where its state is needed: at time limits, before the reset, and at the end
            cuts |= {*(timed_out.any(1).nonzero()[0] + 1).tolist(), *rollout.last_rows.tolist(), steps}
        values = np.empty((steps + 1, size, self.critic.streams), np.float32)
        after = np.empty((steps + 1, *state.shape), np.float32)
        before, last = state, rollout.last_rows
        if self._kept:  # the last row has yet to be acted on
            cuts.add(steps)
        for start, stop in pairwise(sorted(cuts)):
            inputs = everything.select(slice(start, stop))
            if kept := self._kept[start:stop]:
                values[start:stop], state = self.in_pytorch(inputs, state, torch.stack(kept))
            else:
                values[start:stop], state = self._values(inputs, state)
            after[stop - 1] = state
        following = values[1:].copy()
        if timed_out.any():
            final = rollout.final_inputs().select((None, timed_out[rollout.ended]))
            following[timed_out] = self._values(final, after[:-1][timed_out])[0][0]
        return Values(values, following, np.where(last[:, None] > 0, after[last - 1, np.arange(size)], before))

    def _values(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A tape has fixed shapes, so the pieces of a rollout are cut or padded to a few sizes."""
        steps, size = inputs.starts.shape
        if self._taped.refusal:
            return self.in_pytorch(inputs, state)
        if steps & (steps - 1):
            first, state = self._values(inputs.select(np.s_[: 1 << steps.bit_length() - 1]), state)
            rest, state = self._values(inputs.select(np.s_[len(first) :]), state)
            return np.concatenate([first, rest]), state
        if steps == 1:
            columns = np.arange(1 << max(size - 1, 7).bit_length()) % size
            inputs, state = inputs.select(np.s_[:, columns]), state[columns]
        values, state = self._taped(inputs._replace(obs=self._observer.prepared(inputs.obs, self._statistics)), state)
        return values.numpy()[:, :size], state.numpy()[:size]

    def in_pytorch(
        self, inputs: Inputs, state: np.ndarray, features: Tensor | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`features` are the policy's for these inputs, if they are known."""
        device = self.policy.device
        inputs = (inputs if features is None else inputs._replace(obs={})).tensors(device)
        values, after = _values(self.policy, self.critic, inputs, torch.as_tensor(state, device=device), features)
        return values.cpu().numpy(), after.cpu().numpy()


def _values(
    policy: Policy, critic: nn.Module, inputs: Inputs, state: Tensor | None = None, features: Tensor | None = None
) -> Any:
    """With a `state`, the next one too."""
    with evaluating(policy), evaluating(critic):
        values, after = critic(policy, inputs, features, state)
    return values if state is None else (values, after)


def _values_of_rows(obs: dict[str, Tensor], policy: Policy, critic: nn.Module) -> Tensor:
    """With no core, [N, streams]."""
    starts = torch.zeros(len(obs[ROOT]), dtype=torch.bool, device=policy.device)
    return _values(policy, critic, Inputs({path: leaf[None] for path, leaf in obs.items()}, starts[None], None, None))[
        0
    ]
