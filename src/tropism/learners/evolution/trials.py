"""One generation: a searcher's members play as policies, and their returns become its fitness."""

import warnings
from functools import reduce
from itertools import product

import numpy as np

from tropism.errors import UsageError
from tropism.experience.rollout import Episode
from tropism.learners.evolution.arena import NO_MOMENTS, Arena, Generation, Scores, open_arena
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.novelty import Novelty
from tropism.learners.evolution.remote import Remote
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.protocol import Context, Iteration
from tropism.maths.moments import Moments
from tropism.policy.actors import fusable
from tropism.search.population import Population
from tropism.search.protocol import Searcher
from tropism.seeding import derive


class Trials:
    """No episode outlives its generation, so there is no state here to save. The policy is the searcher's mean."""

    def __init__(self, settings: EvolutionSettings, context: Context) -> None:
        for name, given in (("critic", context.critic), ("optimizer", context.optimizer)):
            if given is not None:
                raise UsageError(f"Evolution has no use for {name}=, which belongs to ppo, a2c and sac.")
        self.settings, self.task = settings, context.task
        self.policy = context.make_policy()
        self.genome = Genome(self.policy)
        self.fused = settings.fused and fusable(self.policy)
        self._novelty = Novelty(context.bonus, settings) if context.bonus else None
        self._arena: Arena | Remote | None = None

    def advance(self, searcher: Searcher, remaining: float) -> Iteration:
        """Ask, play, tell. Observation statistics move only afterwards, so every member sees the same ones."""
        members, number = searcher.ask(), searcher.generation
        assert isinstance(members, Population)
        self._arena = self._arena or self._open()
        chunks = list(self._arena.play(Generation(number, members, derive(self.settings.seed, "episodes", number))))
        returns = np.concatenate([chunk.returns for chunk in chunks]).mean(axis=1)
        lengths = np.concatenate([chunk.lengths for chunk in chunks])
        metrics = {"population_mean": returns.mean(), "population_best": returns.max(), "population_std": returns.std()}

        fitness = self.settings.extrinsic_weight * returns
        if self._novelty:
            intrinsic, learning = self._novelty.finish(lengths)
            fitness += self.settings.intrinsic_weight * intrinsic
            metrics |= learning
        searcher.tell(fitness, remaining)

        self.genome.write(searcher.mean)
        if (seen := reduce(Moments.merge, (chunk.moments for chunk in chunks), NO_MOMENTS)).n:
            self.policy.observer.normalizer.update(seen)
        episodes = [episode for chunk in chunks for episode in _episodes(chunk)]
        return Iteration(int(lengths.sum()), episodes, metrics | {"generation": searcher.generation})

    def resumed(self) -> None:
        if self.task.backend == "envpool":
            warnings.warn("EnvPool cannot be re-seeded, so this run will differ from an unbroken one.", stacklevel=1)

    def close(self) -> None:
        if self._arena:
            self._arena.close()

    def _open(self) -> Arena | Remote:
        """Opened late, so that workers copy the policy after a checkpoint has been restored into it.

        A bonus needs every transition in this process, so with one, Ray only steps the environments.
        """
        if self.task.backend == "ray" and self._novelty is None:
            return Remote(self.policy, self.task, self.settings)
        return open_arena(self.policy, self.task, self.settings, self._novelty)


def _episodes(chunk: Scores) -> list[Episode]:
    indices = product(range(len(chunk.returns)), range(chunk.returns.shape[1]))
    played = zip(indices, chunk.returns.ravel().tolist(), chunk.lengths.ravel().tolist())
    return [Episode(total, length, chunk.metrics.get(index, {})) for index, total, length in played]
