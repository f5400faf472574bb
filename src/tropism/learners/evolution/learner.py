"""The wrapper of ES, ARS and CEM: a searcher's members play as policies, and their returns become its fitness."""

import warnings
from abc import ABC, abstractmethod
from itertools import product
from typing import Any

import numpy as np

from tropism.devices import is_gpu
from tropism.errors import UsageError
from tropism.fused import RecordedMembers, applies
from tropism.gpu import GpuNoise
from tropism.learners.evolution.arena import Arena, Generation, OnGpu, Outcomes, open_arena
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.members import Networks, make_networks
from tropism.learners.evolution.novelty import Novelty
from tropism.learners.evolution.remote import Remote
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.protocol import BONUS_WEIGHTS, Context, Iteration, task_and_supplies
from tropism.maths.moments import merged
from tropism.maths.returns import standardize
from tropism.rollout import Episode
from tropism.search.population import Population
from tropism.seeding import derive


class Evolution(ABC):
    """A learner made of a searcher, whose mean is the policy. No episode outlives its generation."""

    uses = ("curiosity",)
    adjustable = ("lr", "sigma", "weight_decay", "extra_noise", *BONUS_WEIGHTS)

    def __init__(self, settings: EvolutionSettings, context: Context) -> None:
        self.task, supplies = task_and_supplies(context)
        self.settings, self.policy = settings, context.make_policy()
        if self.policy.observer.image_normalizers and settings.init_from is None:
            raise UsageError(
                "Evolution keeps no statistics of images, so it takes normalize_images only from a trained policy, "
                "with init_from."
            )
        self.genome = Genome(self.policy)
        self._is_built_in = applies(self.policy, wanted=settings.fused)
        self.searcher = self._new_searcher()
        self._novelty = Novelty(supplies.bonus, settings) if supplies.bonus else None
        self._arena: Arena | Remote | None = None
        self._networks: Networks | None = None

    @property
    def fused(self) -> bool:
        return self._is_built_in or isinstance(self._networks, RecordedMembers) or isinstance(self._arena, OnGpu)

    @abstractmethod
    def make_searcher(self, settings: Any, genome: Genome) -> Any:
        """One of `tropism.search`, centred on the genome."""

    def _new_searcher(self) -> Any:
        searcher = self.make_searcher(self.settings, self.genome)
        if is_gpu(self.policy.device) and not searcher.noise.rank:
            searcher.noise = GpuNoise(searcher.noise.shapes, device=self.policy.device)
        return searcher

    def retune(self) -> None:
        state, self.searcher = self.searcher.state(), self._new_searcher()
        self.searcher.restore(state)

    def step(self, remaining: float) -> Iteration:
        """Ask, play, tell. Observation statistics move only afterwards, so every member sees the same ones."""
        searcher = self.searcher
        members, number = searcher.ask(), searcher.generation
        assert isinstance(members, Population)
        self._follow_changes()
        self._arena = self._arena or self._open()
        chunks = list(self._arena.play(Generation(number, members, derive(self.settings.seed, "episodes", number))))
        returns = np.concatenate([chunk.returns for chunk in chunks]).mean(axis=1)
        lengths = np.concatenate([chunk.lengths for chunk in chunks])
        metrics = {"population_mean": returns.mean(), "population_best": returns.max(), "population_std": returns.std()}

        fitness = self.settings.extrinsic_weight * returns
        if self._novelty:
            intrinsic, learning = self._novelty.finish(lengths)
            everyone = np.ones(len(returns), bool)  # each is measured by its own spread, so that no unit matters
            fitness = self.settings.extrinsic_weight * standardize(returns, everyone)
            fitness += self.settings.intrinsic_weight * standardize(intrinsic, everyone)
            metrics |= learning
        searcher.tell(fitness, self.settings.schedule(remaining))

        self.genome.write(searcher.mean)
        self.policy.observer.add(merged(chunk.moments for chunk in chunks))
        episodes = [episode for chunk in chunks for episode in _episodes(chunk)]
        return Iteration(int(lengths.sum()), episodes, metrics | {"generation": searcher.generation})

    def state(self) -> dict[str, Any]:
        return self.searcher.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.searcher.restore(state)
        if self.task.backend == "envpool":
            warnings.warn("EnvPool cannot be re-seeded, so this run will differ from an unbroken one.", stacklevel=1)

    def close(self) -> None:
        if self._arena:
            self._arena.close()

    def _follow_changes(self) -> None:
        """Members are copies of the policy's code, so they are made again if its user has changed that."""
        if [*map(id, Genome(self.policy).parameters.values())] != [*map(id, self.genome.parameters.values())]:
            raise UsageError(
                "A weight has been frozen, unfrozen or replaced, but evolution searches the weights that it began "
                "with. Start another run with init_from."
            )
        is_built_in, networks = applies(self.policy, wanted=self.settings.fused), self._networks
        if is_built_in != self._is_built_in or (isinstance(networks, RecordedMembers) and networks.observer.is_stale()):
            self.close()
            self._arena, self._is_built_in = None, is_built_in

    def _open(self) -> Arena | Remote:
        """Opened late, so that workers copy the policy after a checkpoint has been restored into it.

        A bonus needs every transition in this process, so with one, Ray only steps the environments.
        """
        self._networks = make_networks(self.policy, self.settings.fused)
        if self.task.backend == "ray" and self._novelty is None:
            return Remote(self.policy, self.task, self.settings)
        return open_arena(self.policy, self._networks, self.task, self.settings, self._novelty)


def _episodes(chunk: Outcomes) -> list[Episode]:
    indices = product(range(len(chunk.returns)), range(chunk.returns.shape[1]))
    played = zip(indices, chunk.returns.ravel().tolist(), chunk.lengths.ravel().tolist())
    return [Episode(total, length, chunk.metrics.get(index, {})) for index, total, length in played]
