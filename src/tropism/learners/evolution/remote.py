"""An arena spread over Ray. The centre goes out once a generation, and only scores and moments come back."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch

from tropism.envs.changes import Values
from tropism.envs.task import Task
from tropism.learners.evolution.arena import Generation, Outcomes, open_arena
from tropism.learners.evolution.members import make_networks
from tropism.learners.evolution.settings import EvolutionSettings
from tropism.policy import Policy
from tropism.threads import limited
from tropism.workers.cluster import Pool

_SHARES_PER_WORKER = 2  # more would even out the finish, but each costs a round trip


class Remote:
    def __init__(self, policy: Policy, task: Task, settings: EvolutionSettings) -> None:
        self._observer, self._changes = policy.observer, task.changes
        worker = partial(_Worker, copy.deepcopy(policy).cpu(), task.local(), settings.model_copy(update={"threads": 1}))
        self.pool = Pool(settings.workers, settings.ray_address, worker, settings.worker_timeout)

    def play(self, generation: Generation) -> Iterator[Outcomes]:
        shares = min(_SHARES_PER_WORKER * self.pool.size, len(generation.members))
        statistics = {name: buffer.cpu().numpy() for name, buffer in self._observer.state_dict().items()}
        work = shares, generation, statistics, self._changes.values
        return chain.from_iterable(self.pool.map(_Worker.play, range(shares), work))

    def close(self) -> None:
        self.pool.close()


class _Worker:
    """It remembers nothing between calls, so any worker can redo a lost one's share."""

    def __init__(self, policy: Policy, task: Task, settings: EvolutionSettings) -> None:
        self.policy, self.task = policy, task
        self.arena = open_arena(policy, make_networks(policy, settings.fused), task, settings)

    def play(self, share: int, work: tuple[int, Generation, dict[str, np.ndarray], Values]) -> list[Outcomes]:
        shares, generation, statistics, changed = copy.deepcopy(work)  # Ray's arrays are read-only
        if changed:
            self.task.changes.add(changed)
        self.policy.observer.load_state_dict({name: torch.as_tensor(x) for name, x in statistics.items()})
        with limited(1):
            return list(self.arena.play(generation, share, shares))
