"""Where members play their episodes, a chunk at a time.

Chunks depend only on the settings and the task, and each is played and summed alone. So threads, worker processes
and Ray all give the same bits.
"""

import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tropism.envs.backends.compiled import NativeBatch
from tropism.envs.backends.vector import VectorBatch
from tropism.envs.batch import Batch
from tropism.envs.task import Task
from tropism.errors import RunError
from tropism.experience.checks import Checker
from tropism.experience.evaluation import STEP_LIMIT
from tropism.fused import whole_episodes as episodes
from tropism.kernels.acting import choose
from tropism.kernels.members import action_noise
from tropism.learners.evolution.genome import Genome
from tropism.learners.evolution.networks import make_networks
from tropism.learners.evolution.novelty import Novelty, Recording
from tropism.learners.evolution.packed import Packed, pack
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.learners.evolution.together import Together
from tropism.maths.moments import Moments
from tropism.nets.observer import Observer
from tropism.policy import Inputs, Policy
from tropism.policy.actors import NO_MASK, fusable
from tropism.search.population import Population
from tropism.seeding import episode_seeds
from tropism.spaces import MASK, Obs
from tropism.threads import cores

_CHUNK_BYTES = 128 << 20  # for a chunk's weights, and again for the observations that curiosity needs
NO_MOMENTS = Moments(0, np.zeros(()), np.zeros(()))


class Generation(NamedTuple):
    number: int
    members: Population
    key: int  # of its episodes' seeds

    def seeds(self, chunk: slice, episodes: int) -> np.ndarray:
        """[K, episodes]. A mirrored pair shares its seeds, so that luck cancels in its difference."""
        directions, _ = self.members.locate(np.arange(chunk.start, chunk.stop))
        return episode_seeds(self.key, directions[:, None], np.arange(episodes))


class Scores(NamedTuple):
    """What a chunk of K members did in E episodes each."""

    returns: np.ndarray  # [K, E]
    lengths: np.ndarray  # [K, E]
    metrics: dict[tuple[int, int], dict[str, float]]  # by (member, episode), where the task reported any
    moments: Moments  # of the observations acted on


class Arena(Protocol):
    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Scores]:
        """The scores of each chunk in order, or of one of `shares` consecutive runs of chunks."""

    def close(self) -> None: ...


def open_arena(policy: Policy, task: Task, settings: EvolutionSettings, novelty: Novelty | None = None) -> Arena:
    largest = max(4 * Genome(policy).size, Recording.size(policy, task) if novelty else 0)
    batch = task.open(max(1, min(settings.num_envs, settings.population, _CHUNK_BYTES // largest)))
    limit = task.max_episode_steps or STEP_LIMIT
    if isinstance(batch, NativeBatch) and settings.fused and fusable(policy) and not (policy.recurrent or novelty):
        return WholeEpisodes(policy, batch.task, limit, settings)
    if isinstance(batch, VectorBatch):
        return Lockstep(policy, Together(batch, policy.actions), task.name, limit, settings, novelty)
    return Lockstep(policy, batch, task.name, limit, settings, novelty)


def _chunks(population: int, size: int, share: int, shares: int) -> list[slice]:
    starts = np.array_split(np.arange(0, population, size), shares)[share].tolist()
    return [slice(start, min(start + size, population)) for start in starts]


class WholeEpisodes:
    """The built-in MLP on a native task: one kernel call plays a chunk, and threads take chunks in turn."""

    def __init__(self, policy: Policy, task: int, limit: int, settings: EvolutionSettings) -> None:
        self.networks, self.settings = Packed(policy), settings
        actions, networks = policy.actions, self.networks
        units = (1.0, 0.0, -np.inf, np.inf)
        if actions.continuous:
            units = (actions.scale.item(), actions.offset.item(), actions.low.item(), actions.high.item())
        parts = networks.observer.statistics, networks.mlp.layers, networks.head
        self._rules = episodes.Rules(task, limit, *parts, settings.greedy, *units)
        self._threads = ThreadPoolExecutor(settings.threads or cores(), "tropism")

    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Scores]:
        members = generation.members
        size = min(members.block, max(len(members) // 16, 16))
        return self._threads.map(partial(self._chunk, generation), _chunks(len(members), size, share, shares))

    def _chunk(self, generation: Generation, chunk: slice) -> Scores:
        seeds = generation.seeds(chunk, self.settings.episodes_per_member)
        returns, lengths = np.empty(seeds.shape), np.empty(seeds.shape, np.int64)
        packed = pack(self.networks.mlp.order, generation.members[chunk])
        mean, var = episodes.play(self._rules, packed, seeds, returns, lengths)
        return Scores(returns, lengths, {}, Moments(int(lengths.sum()), mean, var))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Lockstep:
    """Any policy on any batch: a chunk's members step side by side, and each drops out when its episode ends."""

    def __init__(
        self, policy: Policy, batch: Batch, name: str, limit: int, settings: EvolutionSettings, novelty: Novelty | None
    ) -> None:
        self.policy, self.batch, self.limit, self.settings, self.novelty = policy, batch, limit, settings, novelty
        self.networks = make_networks(policy, settings.fused)
        self._check = Checker(name, policy.observer)

    def play(self, generation: Generation, share: int = 0, shares: int = 1) -> Iterator[Scores]:
        for chunk in _chunks(len(generation.members), self.batch.size, share, shares):
            try:
                scores = self._chunk(generation, chunk)
            except RunError as error:
                raise _naming_the_member(error, generation.number, chunk) from error
            yield scores

    def _chunk(self, generation: Generation, chunk: slice) -> Scores:
        self.networks.load(generation.members, chunk)
        seeds = generation.seeds(chunk, self.settings.episodes_per_member)
        scores = Scores(np.zeros(seeds.shape), np.zeros(seeds.shape, np.int64), {}, NO_MOMENTS)
        seen = _Seen(self.policy.observer)
        for episode in range(seeds.shape[1]):
            recording = Recording(len(seeds)) if self.novelty else None
            self._episodes(seeds[:, episode].copy(), scores, episode, seen, recording)
            if self.novelty and recording:
                self.novelty.score(chunk, recording.transitions())
        return scores._replace(moments=seen.moments())

    def _episodes(
        self, seeds: np.ndarray, scores: Scores, episode: int, seen: "_Seen", recording: Recording | None
    ) -> None:
        """Play one episode with each loaded member, and fill in that column of `scores`."""
        policy, batch, count = self.policy, self.batch, len(seeds)
        slots, returns, lengths = np.arange(count), scores.returns[:, episode], scores.lengths[:, episode]
        obs = batch.reset(slots, seeds)
        self._check(obs, None, slots, lengths)
        inputs = Inputs(obs, np.ones(count, bool), np.zeros((count, policy.actions.size), np.float32), np.zeros(count))
        state = np.zeros((count, policy.memory.state_size), np.float32)
        for time in range(self.limit):
            seen.add(inputs.obs)
            outputs, state = self.networks(slots, inputs, state)
            actions = self._choose(outputs, inputs.obs, slots, seeds, time)
            step = batch.step(policy.actions.decode(actions), slots if len(slots) < batch.size else None)
            returns[slots] += step.reward
            lengths[slots] = time + 1
            self._check(step.obs, step.reward, slots, lengths)
            if recording:
                recording.add(slots, inputs.obs, actions, step.obs)
            over = step.terminated | step.truncated
            inputs = Inputs(step.obs, over, actions, step.reward)
            if over.any():
                scores.metrics.update({(int(slots[row]), episode): found for row, found in step.metrics.items()})
                if over.all():
                    return
                slots, inputs, state = slots[~over], inputs.select(~over), state[~over]
        warnings.warn(f"A member's episode was cut at {self.limit} steps. Set max_episode_steps.", stacklevel=1)

    def _choose(self, outputs: np.ndarray, obs: Obs, slots: np.ndarray, seeds: np.ndarray, time: int) -> np.ndarray:
        if not np.isfinite(outputs).all():
            slot = slots[np.isfinite(outputs).all(axis=1).argmin()]
            raise RunError(f"The policy gave NaN or infinity in environment {slot}, after {time} steps.")
        space = self.policy.actions
        actions, log_probs = np.empty((len(slots), space.size), np.float32), np.empty(len(slots), np.float32)
        noise = np.empty((0 if self.settings.greedy else len(slots), space.size), np.float32)
        if len(noise):
            action_noise(seeds[slots], time, space.continuous, noise)
        choose(self.networks.head, outputs, obs.get(MASK, NO_MASK), noise, actions, log_probs)
        return actions

    def close(self) -> None:
        self.batch.close()


class _Seen:
    """The moments of observations, taken over many steps at once, which is much cheaper than step by step."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._wanted = observer, bool(observer.numbers) and observer.normalizer.enabled
        self._moments, self._waiting = NO_MOMENTS, list[np.ndarray]()

    def add(self, obs: Obs) -> None:
        if self._wanted:
            self._waiting.append(self._observer.raw_numbers(obs))
            if len(self._waiting) == 64:
                self.moments()

    def moments(self) -> Moments:
        if self._waiting:
            self._moments = self._moments.merge(Moments.of(np.concatenate(self._waiting)))
            self._waiting.clear()
        return self._moments


def _naming_the_member(error: RunError, generation: int, chunk: slice) -> RunError:
    """Backends know only their slots, which they call environments."""
    slot = re.search(r"environment (\d+)", str(error))
    who = f"Member {chunk.start + int(slot[1])}" if slot else f"One of members {chunk.start} to {chunk.stop - 1}"
    return RunError(f"{who} of generation {generation} failed. {error}")
