"""Where members play their episodes, a chunk at a time.

Chunks depend only on the settings and the task, and each is played and summed alone. So threads, worker processes
and Ray all give the same bits.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tropism import fused
from tropism.devices import is_gpu
from tropism.envs.backends.vector import VectorBatch
from tropism.envs.batch import Batch
from tropism.envs.on_gpu import fits_gpu
from tropism.envs.task import Task
from tropism.errors import RunError, env_index_of, in_env
from tropism.experience.episodes import STEP_LIMIT, Turn, play
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.members import Networks, Vmapped
from tropism.learners.evolution.novelty import Novelty, Trail
from tropism.learners.evolution.on_gpu import GpuEpisodes
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.evolution.together import Together
from tropism.maths.moments import Moments, merged
from tropism.nets.observer import Observer
from tropism.policy import Policy
from tropism.randomness import callers_own
from tropism.search.population import Population
from tropism.seeding import episode_seeds
from tropism.spaces import Obs
from tropism.threads import cores

_CHUNK_BYTES = 128 << 20  # for a chunk's weights, and again for the observations that curiosity needs
_NUMBERS_AT_ONCE = 1 << 15
MOST_GPU_WEIGHTS = 1 << 29  # of a whole population


class Generation(NamedTuple):
    number: int
    members: Population
    key: int  # of its episodes' seeds

    def seeds(self, chunk: slice, episodes: int) -> np.ndarray:
        """[K, episodes]. A mirrored pair shares its seeds, so that luck cancels in its difference."""
        directions, _ = self.members.locate(np.arange(chunk.start, chunk.stop))
        return episode_seeds(self.key, directions[:, None], np.arange(episodes))


class Outcomes(NamedTuple):
    """What a chunk of K members did in E episodes each."""

    returns: np.ndarray  # [K, E]
    lengths: np.ndarray  # [K, E]
    metrics: dict[tuple[int, int], dict[str, float]]  # by (member, episode), where the task reported any
    moments: dict[str, Moments]  # of what was seen, for `Observer.add`


class Arena(Protocol):
    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Outcomes]:
        """The scores of each chunk in order, or of one of `shares` consecutive runs of chunks."""

    def close(self) -> None: ...


def open_arena(
    policy: Policy, networks: Networks, task: Task, settings: EvolutionSettings, novelty: Novelty | None = None
) -> Arena:
    largest = max(4 * Genome(policy).size, Trail.size(policy, task) if novelty else 0)
    with callers_own():
        batch = task.open(max(1, min(settings.num_envs, settings.population, _CHUNK_BYTES // largest)))
    limit = task.max_episode_steps or STEP_LIMIT
    if not novelty and (kernel := fused.WholeEpisodes.of(networks, batch, limit, settings.greedy)):
        return Threaded(kernel, settings)
    if isinstance(batch, VectorBatch):
        batch = Together(batch, policy.actions)
    lockstep = Lockstep(policy, networks, batch, task.name, limit, settings, novelty)
    if not (is_gpu(policy.device) and fits_gpu(batch) and settings.fused) or novelty:
        return lockstep
    if not isinstance(networks, Vmapped):
        cause = "torch.vmap cannot run the network"
    elif Genome(policy).size * settings.population > MOST_GPU_WEIGHTS:
        cause = f"the population has over {MOST_GPU_WEIGHTS:,} weights"
    else:
        whole: Any = task.open(settings.population)
        return OnGpu(GpuEpisodes(policy, whole, limit, settings.greedy), lockstep)
    warnings.warn(
        f"{task.name} is stepped on the CPU and not the GPU, because {cause}. device='cpu' may be faster.", stacklevel=1
    )
    return lockstep


def _chunks(population: int, size: int, share: int, shares: int) -> list[slice]:
    starts = np.array_split(np.arange(0, population, size), shares)[share].tolist()
    return [slice(start, min(start + size, population)) for start in starts]


class Threaded:
    """One kernel call plays a chunk's whole episodes, and threads take chunks in turn."""

    def __init__(self, kernel: fused.WholeEpisodes, settings: EvolutionSettings) -> None:
        self.kernel, self.settings = kernel, settings
        self._threads = ThreadPoolExecutor(settings.threads or cores(), "tropism")

    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Outcomes]:
        members = generation.members
        size = min(members.block, max(len(members) // 16, 16))
        return self._threads.map(partial(self._chunk, generation), _chunks(len(members), size, share, shares))

    def _chunk(self, generation: Generation, chunk: slice) -> Outcomes:
        seeds = generation.seeds(chunk, self.settings.episodes_per_member)
        returns, lengths, moments = self.kernel(generation.members[chunk], seeds, len(seeds) / len(generation.members))
        return Outcomes(returns, lengths, {}, {"normalizer": moments})

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Lockstep:
    """Any policy on any batch: a chunk's members step side by side, and each drops out when its episode ends."""

    def __init__(
        self,
        policy: Policy,
        networks: Networks,
        batch: Batch,
        name: str,
        limit: int,
        settings: EvolutionSettings,
        novelty: Novelty | None,
    ) -> None:
        self.policy, self.networks, self.batch, self.name, self.limit = policy, networks, batch, name, limit
        self.settings, self.novelty = settings, novelty

    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Outcomes]:
        for chunk in _chunks(len(generation.members), self.batch.size, share, shares):
            try:
                scores = self._chunk(generation, chunk)
            except RunError as error:
                raise _naming_the_member(error, generation.number, chunk) from error
            yield scores

    def _chunk(self, generation: Generation, chunk: slice) -> Outcomes:
        self.networks.load(generation.members, chunk)
        seeds = generation.seeds(chunk, self.settings.episodes_per_member)
        scores = Outcomes(np.zeros(seeds.shape), np.zeros(seeds.shape, np.int64), {}, {})
        seen = _Seen(self.policy.observer)
        for column, its_seeds in enumerate(seeds.T):  # one episode for each member
            trail, act = Trail(len(seeds)), partial(self._act, its_seeds)
            for move in play(self.batch, self.name, self.policy, act, its_seeds.copy(), self.limit, training=True):
                seen.add(move.turn.inputs.obs, move.step.reward)
                if self.novelty:
                    trail.add(move.turn.env_indices, move.turn.inputs.obs, move.actions, move.step.obs)
                for member, episode in move.ended.items():
                    scores.returns[member, column] = episode.total_reward
                    scores.lengths[member, column] = episode.length
                    if episode.metrics:
                        scores.metrics[member, column] = episode.metrics
                if move.cut:
                    warnings.warn(
                        f"A member's episode was cut at {self.limit} steps. Set max_episode_steps.", stacklevel=1
                    )
            if self.novelty:
                self.novelty.score(chunk, trail.transitions())
        return scores._replace(moments=seen.moments())

    def _act(self, seeds: np.ndarray, turn: Turn) -> tuple[np.ndarray, np.ndarray]:
        outputs, state = self.networks(turn.env_indices, turn.inputs, turn.state)
        if not np.isfinite(outputs).all():
            row = np.isfinite(outputs).all(axis=1).argmin()
            message = (
                f"The policy gave NaN or infinity in environment {turn.env_indices[row]}, after {turn.ages[row]} steps."
            )
            raise in_env(RunError(message), turn.env_indices[row])
        choose = self.networks.choose
        noise = fused.GREEDY if self.settings.greedy else choose.episode_noise(seeds[turn.env_indices], turn.ages)
        return choose(outputs, turn.inputs.obs, noise)[0], state

    def close(self) -> None:
        self.batch.close()


class OnGpu:
    """The whole population is one chunk. If its environments cannot be stepped on the GPU, it plays in `lockstep`."""

    def __init__(self, episodes: GpuEpisodes, lockstep: Lockstep) -> None:
        self.episodes, self.lockstep, self.close = episodes, lockstep, lockstep.close

    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Outcomes]:
        members = generation.members
        seeds = generation.seeds(slice(0, len(members)), self.lockstep.settings.episodes_per_member)
        if played := self.episodes(members, seeds):
            returns, lengths, moments = played
            return iter([Outcomes(returns, lengths, {}, moments)])
        return self.lockstep.play(generation, share, shares)


class _Seen:
    """The moments of observations, taken over many steps at once, which is much cheaper than step by step."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._moments = observer, dict[str, Moments]()
        self._waiting, self._size = defaultdict[str, list[np.ndarray]](list), 0

    def add(self, obs: Obs, rewards: np.ndarray) -> None:
        for name, rows in self._observer.samples(obs, rewards).items():
            self._waiting[name].append(rows)
            self._size += rows.size
        if self._size >= _NUMBERS_AT_ONCE:
            self.moments()

    def moments(self) -> dict[str, Moments]:
        fresh = {name: Moments.of(np.concatenate(parts)) for name, parts in self._waiting.items()}
        self._moments, self._size = merged([self._moments, fresh]), 0
        self._waiting.clear()
        return self._moments


def _naming_the_member(error: RunError, generation: int, chunk: slice) -> RunError:
    env_index = env_index_of(error)
    who = f"One of members {chunk.start} to {chunk.stop - 1}"
    if env_index is not None:
        who = f"Member {chunk.start + env_index}"
    return RunError(f"{who} of generation {generation} failed. {error}")
