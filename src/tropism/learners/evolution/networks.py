"""Runs a chunk of members as one batch, each row through its own weights: by kernels, by vmap or in a loop."""

import warnings
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from tropism.kernels import activations, members
from tropism.kernels.acting import Head
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.low_rank import LowRank
from tropism.nets.encoder import evaluating
from tropism.nets.fused.observer import FusedObserver
from tropism.nets.fused.scratch import aligned
from tropism.nets.heads import LOG_STD_RANGE
from tropism.nets.mlp import MLP
from tropism.policy import Inputs, Policy
from tropism.policy.actors import fusable
from tropism.search.population import Factors, Noise, Population


class Networks(Protocol):
    head: Head
    """How `kernels.acting.choose` should read the outputs."""

    def load(self, population: Population, chunk: slice) -> None:
        """Regenerate these members' weights."""

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step, [N], of the loaded members `rows` (ascending): their outputs [N, P] and next state [N, S]."""


def runs_on_kernels(policy: Policy) -> bool:
    return fusable(policy) and not policy.recurrent


def make_networks(policy: Policy, fused: bool) -> Networks:
    if fused and runs_on_kernels(policy):
        return Packed(policy)
    return Vmapped(policy) if _can_vmap(policy) else Looped(policy)


class Packed:
    """The built-in MLP, by kernels."""

    def __init__(self, policy: Policy) -> None:
        mlp = policy.mlp
        assert isinstance(mlp, MLP)
        self.layers = members.Layers(np.array(mlp.sizes), activations.CODES[mlp.activation], mlp.layer_norm)
        self.observer = FusedObserver(policy.observer)
        self.head = _head(policy, getattr(policy.head, "log_std", None))
        self._order = members.packing_order(self.layers)

    def pack(self, vectors: np.ndarray) -> np.ndarray:
        packed = aligned(len(vectors) * len(self._order)).reshape(len(vectors), -1)
        members.pack(self._order, vectors, packed)
        return packed

    def load(self, population: Population, chunk: slice) -> None:
        self._weights = self.pack(population[chunk])

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.observer.vector(inputs.obs, len(rows))
        return members.forward_each(self.layers, self._weights, rows, x), state


class Vmapped:
    """Any module that vmap can trace. Low-rank noise stays in factors."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.genome, self.head = policy, Genome(policy), _head(policy)

    def load(self, population: Population, chunk: slice) -> None:
        directions, signs = population.locate(np.arange(len(population))[chunk])
        centres = np.split(population.centre, np.cumsum(self.genome.sizes[:-1], dtype=int))
        if population.noise.rank:
            steps = signs[:, None] * population.scale
            parts = [
                Factors(part.left * steps[..., None], part.right)
                if isinstance(part, Factors)
                else centre + steps * part
                for centre, part in zip(centres, population.noise.parts(population.key, directions))
            ]
        else:
            parts = np.split(population[chunk], np.cumsum(self.genome.sizes[:-1], dtype=int), axis=1)
        self._centres: dict[str, Tensor] = {}
        self._loaded: dict[str, tuple[Tensor, ...]] = {}  # name: its values or its two factors, members first
        for (name, like), centre, part in zip(self.genome.parameters.items(), centres, parts):
            if isinstance(part, Factors):
                self._centres[name] = _tensor(centre, like).view(like.shape)
                self._loaded[name] = tuple(_tensor(factor, like) for factor in part)
            else:
                self._loaded[name] = (_tensor(part, like).view(len(part), *like.shape),)
        self._rows, self._playing = np.arange(len(signs)), self._loaded

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.array_equal(rows, self._rows):
            self._rows = rows
            self._playing = {name: tuple(part[rows] for part in parts) for name, parts in self._loaded.items()}
        device = self.policy.device
        with evaluating(self.policy):
            results = vmap(self._one)(self._playing, inputs.tensors(device), torch.as_tensor(state, device=device))
        return _arrays(*results)

    def _one(self, own: dict[str, tuple[Tensor, ...]], inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        weights = {name: parts[0] for name, parts in own.items()}
        weights |= {name: LowRank.of(centre, *own[name]) for name, centre in self._centres.items()}
        output = functional_call(self.policy, weights, (inputs.select((None, None)), state[None], _unchanged))
        return output.params[0, 0], output.state[0]


class Looped:
    """Any module at all, one member after another."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.genome, self.head = policy, Genome(policy), _head(policy)

    def load(self, population: Population, chunk: slice) -> None:
        self._vectors = population[chunk]

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, hidden = inputs.tensors(self.policy.device), torch.as_tensor(state, device=self.policy.device)
        original, results = self.genome.read(), []
        try:
            with evaluating(self.policy):
                for i, row in enumerate(rows):
                    self.genome.write(self._vectors[row])
                    output = self.policy(inputs.select((None, slice(i, i + 1))), hidden[i : i + 1])
                    results.append((output.params[0].clone(), output.state))  # it may be a view of a parameter
        finally:
            self.genome.write(original)
        return _arrays(*map(torch.cat, zip(*results)))


def _can_vmap(policy: Policy) -> bool:
    """Try it on two members. Branching on values, `.item()`, NumPy calls and TorchScript all fail here."""
    networks = Vmapped(policy)
    obs = {path: leaf.cpu().numpy() for path, leaf in policy.observer.example(2).items()}
    inputs = Inputs(obs, np.ones(2, bool), np.zeros((2, policy.actions.size), np.float32), np.zeros(2))
    genome = networks.genome
    networks.load(Population(genome.read(), 0.0, Noise(genome.shapes), key=0, size=2, mirrored=True), slice(2))
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):  # such as vmap's own slow fallback
            networks(np.arange(2), inputs, np.zeros((2, policy.memory.state_size), np.float32))
    except Exception:
        return False
    return True


def _head(policy: Policy, log_std: Tensor | None = None) -> Head:
    free = np.zeros(0, np.float32) if log_std is None else log_std.detach().numpy()
    return Head(policy.actions.edges, free, LOG_STD_RANGE, policy.squash)


def _unchanged(site: str, activity: Tensor) -> Tensor:
    """With a probe, a core takes its plain `step`. PyTorch's fused recurrent layers cannot be vmapped."""
    return activity


def _tensor(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like)


def _arrays(outputs: Tensor, state: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.ascontiguousarray(outputs.float().cpu().numpy()), state.cpu().numpy()
