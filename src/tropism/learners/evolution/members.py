"""A chunk of members as one batch, each row through its own weights: by kernels, by vmap or in a loop."""

import warnings
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from tropism.fused import Chooser, Packed, Recorded, RecordedMembers, applies
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.low_rank import LowRank
from tropism.nets.encoder import evaluating
from tropism.policy import Inputs, Policy
from tropism.search.population import Factors, Noise, Population

Weights = dict[str, tuple[Tensor, ...]]
"""Each parameter's values, or the two factors of its perturbation."""


class Networks(Protocol):
    choose: Chooser
    """From the outputs to actions."""

    def load(self, population: Population, chunk: slice) -> None:
        """Regenerate these members' weights."""

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step, [N], of the loaded members `rows` (ascending): their outputs [N, P] and next state [N, S]."""


def make_networks(policy: Policy, fused: bool) -> Networks:
    genome = Genome(policy)
    if applies(policy, wanted=fused) and not policy.recurrent:
        return Packed(policy, genome.places)
    if fused and (recorded := Recorded.of(policy, warn=True)):
        return RecordedMembers(recorded, list(genome.parameters.values()), genome.places)
    return Vmapped(policy) if can_vmap(policy) else Looped(policy)


class Vmapped:
    """All the members in one call. Low-rank noise stays in factors."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.genome, self.choose = policy, Genome(policy), Chooser(policy)

    def load(self, population: Population, chunk: slice) -> None:
        low_rank = population.noise.rank > 0
        parts = population.parts(chunk) if low_rank else self.genome.split(population[chunk])
        self._centres: dict[str, Tensor] = {}
        self._loaded: Weights = {}
        centres = self.genome.split(population.centre)
        for (name, like), centre, part in zip(self.genome.parameters.items(), centres, parts):
            if isinstance(part, Factors):
                self._centres[name] = _tensor(centre, like).view(like.shape)
                self._loaded[name] = _tensor(part.left, like), _tensor(part.right, like)
            else:
                self._loaded[name] = (_tensor(centre + part if low_rank else part, like).view(len(part), *like.shape),)
        self._rows, self._playing = np.arange(chunk.stop - chunk.start), self._loaded

    def __call__(self, rows: np.ndarray, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not np.array_equal(rows, self._rows):
            self._rows = rows
            self._playing = {name: tuple(part[rows] for part in parts) for name, parts in self._loaded.items()}
        device = self.policy.device
        with evaluating(self.policy):
            results = vmap(self._one)(self._playing, inputs.tensors(device), torch.as_tensor(state, device=device))
        return _arrays(*results)

    def _one(self, own: Weights, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        weights = {name: parts[0] for name, parts in own.items()}
        weights |= {name: LowRank.of(centre, *own[name]) for name, centre in self._centres.items()}
        output = functional_call(self.policy, weights, (inputs.select((None, None)), state[None], _unchanged))
        return output.params[0, 0], output.state[0]


class Looped:
    """One member after another, each written into the policy's own parameters."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.genome, self.choose = policy, Genome(policy), Chooser(policy)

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


def can_vmap(policy: Policy) -> bool:
    """Try it on two members. Branching on values, `.item()`, NumPy calls and TorchScript all fail here."""
    networks = Vmapped(policy)
    genome, obs = networks.genome, {path: leaf.cpu().numpy() for path, leaf in policy.observer.example(2).items()}
    networks.load(Population(genome.read(), 0.0, Noise(genome.shapes), key=0, size=2, mirrored=True), slice(0, 2))
    inputs = Inputs(obs, np.ones(2, bool), np.zeros((2, policy.actions.size), np.float32), np.zeros(2))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap's own loop, which warns every time
            networks(np.arange(2), inputs, np.zeros((2, policy.memory.state_size), np.float32))
    except Exception:
        return False
    return True


def _unchanged(site: str, activity: Tensor) -> Tensor:
    """With a probe, a core takes its plain `step`. PyTorch's fused recurrent layers cannot be vmapped."""
    return activity


def _tensor(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).to(like)


def _arrays(outputs: Tensor, state: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return np.ascontiguousarray(outputs.float().cpu().numpy()), state.cpu().numpy()
