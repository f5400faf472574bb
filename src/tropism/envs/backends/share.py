"""Workers that act for themselves: each takes its environments through a whole rollout, with its own player.

A row's action depends on no other row, the noise is drawn beforehand, and an episode's seed follows from its index. So
the rollout is the one that a single process would have made.
"""

import copy
import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tropism.actions import Actions
from tropism.envs.backends.sync import SyncBatch
from tropism.envs.batch import Watch, unwatched
from tropism.envs.changes import Attributes, Values
from tropism.envs.recipe import Recipe
from tropism.envs.sharing import Sharing
from tropism.envs.stepping import Ongoing, Stepper
from tropism.rollout import Endings, Rollout
from tropism.spaces import Obs

if TYPE_CHECKING:
    from tropism.kernels.acting import Statistics
    from tropism.kernels.player import PolicySpec

STRETCH = 0.1
"""The heartbeat. A worker answers once it has played for this part of `worker_timeout`, and is told to go on."""

Snapshot = dict[str, str]


class WorkerPolicy(NamedTuple):
    """What a worker needs in order to act, and is sent only once."""

    spec: "PolicySpec"
    actions: Actions
    categories: dict[str, list[tuple[int, int]]]  # the start and size of each entry of the categorical leaves


class RolloutRequest(NamedTuple):
    """What changes from one rollout to the next."""

    weights: np.ndarray
    statistics: "Statistics"
    ongoing: Ongoing
    noise: np.ndarray  # [T, B, size]

    def part(self, run: range) -> "RolloutRequest":
        env_indices = slice(run.start, run.stop)
        return self._replace(ongoing=self.ongoing.part(env_indices), noise=self.noise[:, env_indices])


class UnfitError(Exception):
    """Stops a worker before it acts on a bad number. Its arguments are observations, rewards and their indices."""


class Outcome(NamedTuple):
    """How a share's rollout went."""

    ongoing: Ongoing
    endings: list[Endings]
    snapshots: list[Snapshot]
    unfit: tuple[Obs, np.ndarray | None, np.ndarray] | None  # the arguments of any `UnfitError` that stopped it


class Share(SyncBatch):
    """What a worker holds. Its environments count from 0."""

    def __init__(self, recipe: Recipe, run: range, batch_size: int) -> None:
        """The last share takes snapshots at the steps at which the parent would have asked for them."""
        self._snapshots: list[Snapshot] = []
        self._stretch = STRETCH * recipe.settings.worker_timeout

        def watch(_: object) -> Callable[[], None]:
            return Sharing(recipe.name).watch(recipe, self._take_snapshot)

        super().__init__(recipe, len(run), recipe.name, run.start, watch if run.stop == batch_size > 1 else unwatched)

    def prepare(self, policy: bytes, request: RolloutRequest, start: Rollout) -> None:
        """Make a player and load its kernels, which takes longer than a step is allowed."""
        from tropism.kernels.player import Player  # Numba is slow to import, and a worker that only steps needs none

        self._policy: WorkerPolicy = pickle.loads(policy)
        self._player = Player(self._policy.spec, self.size)
        request, seen = copy.deepcopy((request, start.seen(0)))
        self._player.load(request.statistics, request.weights)
        self._player(*seen, request.noise[0])

    def begin(self, request: RolloutRequest, rollout: Rollout) -> Outcome | None:
        """Fill `rollout` in place. None means that the time for an answer came first: call `go_on`."""
        # Ray's arrays are read-only, and for those Numba would compile the kernels again.
        statistics, ongoing, noise = copy.deepcopy((request.statistics, request.ongoing, request.noise))
        self._player.load(statistics, request.weights)
        self._snapshots = []
        self._outcome = Outcome(ongoing, [], self._snapshots, None)
        stepper = Stepper(self, self._policy.actions, ongoing, self._screen, self.first)
        self._rest: Iterator[None] = stepper.fill(
            rollout, lambda t: self._player(*rollout.seen(t), noise[t]), self._outcome.endings
        )
        return self.go_on()

    def go_on(self) -> Outcome | None:
        due = time.monotonic() + self._stretch
        try:
            for _ in self._rest:
                if time.monotonic() > due:
                    return None
        except UnfitError as error:
            return self._outcome._replace(unfit=error.args)
        return self._outcome

    def _screen(self, obs: Obs, reward: np.ndarray | None, env_indices: np.ndarray, _: np.ndarray) -> None:
        """Only finds out that something is wrong. The parent says what."""
        fit = reward is None or np.isfinite(reward).all()
        for leaf in obs.values():
            fit = fit and (leaf.dtype.kind != "f" or np.isfinite(leaf).all())
        for path, entries in self._policy.categories.items():
            (start, n), values = np.array(entries).T, obs[path].reshape(len(env_indices), -1)
            fit = fit and ((values >= start) & (values < start + n)).all()
        if not fit:
            raise UnfitError(obs, reward, self.first + env_indices)

    def _take_snapshot(self) -> Snapshot:
        self._snapshots.append(self.outside_state())
        return {}  # comparing them is the parent's job


class RolloutWorkers(ABC):
    """A batch whose workers each hold a `Share`. The last, which is the largest, is watched for shared state."""

    independent = True

    def __init__(self, size: int, workers: int, watch: Watch) -> None:
        workers = min(workers, size)
        self.size = size
        self.runs = [range(*ends) for ends in pairwise(size * i // workers for i in range(workers + 1))]
        self._snapshots = deque[Snapshot]()  # that the last worker took during a rollout
        self._before_step = watch(self._outside_state)

    def set_env(self, values: Values, env_indices: np.ndarray | None = None) -> None:
        self._ask("set_env", {number: (values, own) for number, _, own in self._deal(env_indices)})

    def get_env(self, names: Collection[str], with_plain: bool = False) -> list[Attributes]:
        shares = self._ask("get_env", dict.fromkeys(range(len(self.runs)), (names, with_plain)))
        return [each for share in shares for each in share]

    def roll_out(self, policy: bytes, request: RolloutRequest, rollout: Rollout) -> list[Outcome]:
        """Fill `rollout`, whose row 0 is set, and give each worker's outcome. `policy` is a pickled `WorkerPolicy`."""
        try:
            outcomes = self._roll_out(policy, request, rollout)
        except BaseException:
            self.close()
            raise
        self._snapshots.extend(outcomes[-1].snapshots)
        for _ in rollout.live:
            self._before_step()
        self._snapshots.clear()
        return outcomes

    @abstractmethod
    def _roll_out(self, policy: bytes, request: RolloutRequest, rollout: Rollout) -> list[Outcome]: ...

    @abstractmethod
    def _ask(self, method: str, calls: dict[int, tuple]) -> list[Any]:
        """Call a method of each numbered worker's share, with its arguments. After any failure no worker is left."""

    @abstractmethod
    def close(self) -> None: ...

    def _deal(self, env_indices: np.ndarray | None) -> list[tuple[int, slice, np.ndarray]]:
        """For each worker that has any of `env_indices`: its number, where they lie, and its own indices for them."""
        env_indices = np.arange(self.size) if env_indices is None else env_indices
        edges = np.searchsorted(env_indices, [0, *(run.stop for run in self.runs)]).tolist()
        return [
            (number, slice(start, stop), env_indices[start:stop] - self.runs[number].start)
            for number, (start, stop) in enumerate(pairwise(edges))
            if start < stop
        ]

    def _outside_state(self) -> Snapshot:
        return self._snapshots.popleft() if self._snapshots else self._ask("outside_state", {len(self.runs) - 1: ()})[0]


def describe_share(number: int, run: range) -> str:
    held = f"environment {run.start}" if len(run) == 1 else f"environments {run.start} to {run[-1]}"
    return f"Worker {number} ({held})"


def first_row(rollout: Rollout, run: range) -> Rollout:
    return rollout.columns(slice(run.start, run.stop)).map(lambda array: array[:1])
