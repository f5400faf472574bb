"""A policy recorded for one row, so that kernels act for a user's modules as they do for the built-in layers."""

import math
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from tropism.capture import OneRow, Refused, is_opaque
from tropism.fused.built_in import kind_of
from tropism.fused.choice import Chooser, head_of
from tropism.fused.members import Places
from tropism.fused.observer import FusedObserver, statistics_of
from tropism.kernels import members, row_programs
from tropism.kernels.acting import Statistics
from tropism.kernels.interpreter import EXACT
from tropism.kernels.layers import NOTHING, Layer
from tropism.kernels.operations import PROGRAM
from tropism.kernels.player import RECORDED, CoreSpec, ObsLayout, Player, PolicySpec
from tropism.kernels.vectors import aligned
from tropism.nets.encoder import eval_mode
from tropism.nets.mlp import ACTIVATIONS
from tropism.nets.network import PolicyNetwork
from tropism.nets.observer import NORMALIZED, NORMALIZED_REWARD, Observer
from tropism.rollout import Inputs
from tropism.search.population import Population
from tropism.spaces import MASK, Obs

MOST_WEIGHTS = 300_000  # beyond which they no longer stay in the cache from row to row, and a batch is faster
_MOST_PADDED_ROWS = 512  # in all of an observation's sets. PyTorch is then the faster, since it is spared the padding


def needs_recording(policy: PolicyNetwork) -> bool:
    """Whether it was made with a part that kernels have no operation for: a user's module, or a rarer nonlinearity."""
    return bool(policy.user_modules) or kind_of(ACTIVATIONS[policy.settings.activation]()) is None


def leaf_sizes(observer: Observer) -> dict[str, int]:
    """How many numbers each leaf takes in a row, in the row's order."""
    sizes = _number_sizes(observer) | observer.bits
    sizes |= {path: len(entries) for path, entries in observer.categories.items()}
    leaves = observer.observations.leaves
    return sizes | {path: math.prod(leaves[path].shape) for items in observer.items for path in items.table.paths}


def _number_sizes(observer: Observer) -> dict[str, int]:
    """The same for the leaves that are normalised, which come first."""
    of_items = {path: size * items.table.rows for items in observer.items for path, size in items.numbers.items()}
    return observer.numbers | of_items


def example_row(policy: PolicyNetwork) -> Tensor:
    """A row is an observation's leaves end to end, with its numbers normalised.

    With a memory, then come whether the episode starts, the last action, the last reward, normalised, and the state.
    """
    obs = policy.observer.random_obs(torch.arange(1))
    leaves = [obs[path].reshape(1, -1).float() for path in leaf_sizes(policy.observer)]
    history = 2 + policy.actions.size + policy.memory.state_size if policy.recurrent else 0
    return torch.cat([*leaves, torch.zeros(1, history)], 1)


def step_on_row(policy: PolicyNetwork, row: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The distribution's parameters [1, P] and the next state [1, S]."""
    observer, sizes = policy.observer, leaf_sizes(policy.observer)
    *leaves, history = row.split([*sizes.values(), row.shape[1] - sum(sizes.values())], 1)
    obs = {path: leaf.reshape(1, 1, *observer.observations.leaves[path].shape) for path, leaf in zip(sizes, leaves)}
    obs[NORMALIZED] = row[None, :, : len(observer.normalizer.mean)]
    for items in observer.items:
        if parts := [obs[path].reshape(1, 1, -1, size) for path, size in items.numbers.items()]:
            obs[items.normalized_key] = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    if mask is not None:
        obs[MASK] = mask[None]
    if not policy.recurrent:
        history = torch.zeros(1, 2 + policy.actions.size)
    starts, last_action, last_reward, state = history.split([1, policy.actions.size, 1, policy.memory.state_size], 1)
    obs[NORMALIZED_REWARD] = last_reward
    output = policy(Inputs(obs, starts != 0, last_action[None], last_reward), state)
    return output.params[0], output.state


def _parameters_and_state(policy: PolicyNetwork, row: Tensor) -> Tensor:
    params, state = step_on_row(policy, row)
    return torch.cat([params, state], 1) if policy.recurrent else params


class Recorded:
    """Its program takes a row, as `example_row` describes one, to the distribution's parameters and the next state."""

    def __init__(self, policy: PolicyNetwork) -> None:
        numbers, sizes = _number_sizes(policy.observer), leaf_sizes(policy.observer)
        self.policy, self._observer, self.features = policy, FusedObserver(policy.observer), sum(sizes.values())
        self.layout = ObsLayout(numbers, {path: size for path, size in sizes.items() if path not in numbers}, {})
        with eval_mode(policy):
            self.program = OneRow(partial(_parameters_and_state, policy), example_row(policy))

    @classmethod
    def of(cls, policy: PolicyNetwork, warn: bool = False) -> "Recorded | None":
        """None if PyTorch must act. With `warn` it says why, where that is something in the user's code."""
        entries = [abs(start) + n for each in policy.observer.categories.values() for start, n in each]
        entries += [abs(start) + n for items in policy.observer.items for *_, start, n in items.categories]
        if policy.observer.images or policy.settings.joint_actions or max(entries, default=0) > EXACT:
            return None
        if (
            policy.device.type != "cpu"
            or policy.dtype != torch.float32
            or any(map(_stays_in_pytorch, policy.modules()))
        ):
            return None
        try:
            return cls(policy)
        except Refused as refusal:
            if warn:
                warnings.warn(f"The policy acts in plain PyTorch, which is slower, because {refusal}.", stacklevel=1)
            return None

    def is_stale(self) -> bool:
        if not self.program.changed():
            return False
        with eval_mode(self.policy):
            return self.program.changed()

    def statistics(self) -> Statistics:
        """For a row's numbers. Those of a set's items are repeated for each of its rows."""
        raw = self.policy.reads_raw_numbers
        found = self._observer.statistics(raw)
        for items in self.policy.observer.items:
            edges = np.cumsum([0, *items.numbers.values()])
            places = [place for ends in pairwise(edges) for place in [*range(*ends)] * items.table.rows]
            own = statistics_of(items.normalizer, raw)
            joined = [np.append(before, more[places]) for before, more in zip(found[:3], own[:3])]
            found = Statistics._make([*joined, *found[3:]])
        return found


def _stays_in_pytorch(part: nn.Module) -> bool:
    has_hook = bool(part._forward_hooks or part._forward_pre_hooks)
    return has_hook or isinstance(part, nn.modules.conv._ConvNd) or is_opaque(part)


class RecordedMirror:
    """As `Mirror`, for a recorded policy."""

    def __init__(self, recorded: Recorded, rows: int) -> None:
        policy, program, self._recorded = recorded.policy, recorded.program, recorded
        layers, core = [Layer(PROGRAM, program.inputs, program.outputs, len(program.blank))], None
        if policy.recurrent:
            size, bounded = policy.memory.state_size, policy.actions.bounded
            core, layers = CoreSpec(RECORDED, size, False, False, False, bounded, program.inputs, layers), []
        head = head_of(policy, NOTHING)
        spec = PolicySpec(
            recorded.layout, recorded.features, core, layers, head, policy.actions.size, len(program.blank)
        )
        self.player = Player(spec, rows)
        self.player.load(recorded.statistics(), program.blank)
        self._needs_statistics = not policy.reads_raw_numbers or policy.observer.reward_normalizer is not None

    @classmethod
    def of(cls, policy: PolicyNetwork, rows: int, warn: bool = False) -> "RecordedMirror | None":
        tables = {part.weight for part in policy.modules() if isinstance(part, nn.Embedding)}
        size = sum(weights.numel() for weights in policy.parameters() if weights not in tables)
        padded_rows = sum(table.rows for table in policy.observer.observations.tables)
        pays = size <= MOST_WEIGHTS and (needs_recording(policy) or 0 < padded_rows <= _MOST_PADDED_ROWS)
        recorded = Recorded.of(policy, warn) if pays else None
        return cls(recorded, rows) if recorded else None

    def catch_up(self, only: Obs | None = None) -> bool:
        """Copy any weights or statistics that have changed. False if the policy must be recorded again."""
        recorded, player = self._recorded, self.player
        if recorded.is_stale():
            return False
        if self._needs_statistics:
            player.take(recorded.statistics())
        if recorded.program.copy_weights(player.weights):
            player.load(player.statistics)
        return True


class RecordedMembers:
    """As `Packed`, for a recorded policy. Each member has a copy of the program, with its own weights in it."""

    def __init__(self, recorded: Recorded, evolving: list[Tensor], places: Places) -> None:
        self.observer, self.choose, program = recorded, Chooser(recorded.policy), recorded.program
        self.recurrent = recorded.policy.recurrent
        pairs = [(own, places(weights)) for weights in evolving if (own := program.places_of(weights)) is not None]
        self._places = np.array(
            [np.concatenate([[], *side], axis=None) for side in [*zip(*pairs)] or [[], []]], np.uint32
        )
        run = row_programs.run_address(row_programs.run)
        self.layers = members.Layers(np.zeros(0, members.PACKED_LAYER), program.inputs, program.outputs, 1, run)

    def pack(self, vectors: np.ndarray) -> np.ndarray:
        program = self.observer.program
        program.copy_weights(program.blank)  # those that do not evolve
        packed = aligned(len(vectors) * len(program.blank)).reshape(len(vectors), -1)
        members.pack_programs(self.layers, program.blank, self._places, vectors, packed)
        return packed

    def load(self, population: Population, chunk: slice) -> None:
        self._packed, self._statistics = self.pack(population[chunk]), self.observer.statistics()

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = np.empty((len(rows), self.observer.features), np.float32)
        self.observer.layout.read(inputs.obs, self._statistics, x)
        if self.recurrent:
            mean, scale = self._statistics.reward
            history = inputs.starts, inputs.last_action, (inputs.last_reward - mean) * scale, state
            x = np.concatenate([x, *(part.reshape(len(rows), -1) for part in history)], 1, dtype=np.float32)
        outputs = members.forward_each(self.layers, self._packed, rows, x)
        width = outputs.shape[1] - state.shape[1]
        return np.ascontiguousarray(outputs[:, :width]), outputs[:, width:]
