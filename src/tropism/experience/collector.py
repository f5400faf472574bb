"""Steps a batch of environments with a policy, and keeps episodes going from one rollout to the next."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from tropism import fused
from tropism.devices import is_gpu
from tropism.envs.backends.share import RolloutRequest, RolloutWorkers, WorkerPolicy
from tropism.envs.journal import Journal
from tropism.envs.stepping import WORTH_HANDING_OVER, Act, Ongoing, Stepper
from tropism.envs.task import Task
from tropism.errors import RunError, TooManyItemsError, UsageError
from tropism.experience.checks import Checker
from tropism.experience.episodes import note_masks
from tropism.experience.overlap import Overlap
from tropism.fused import Player
from tropism.gpu import GpuRollouts
from tropism.maths.arrays import as_array
from tropism.policy import Inputs, Policy
from tropism.policy.actors import Actor, Choice
from tropism.randomness import callers_own
from tropism.rollout import Endings, Episode, GpuRollout, Rollout
from tropism.seeding import derive, episode_seeds, stream
from tropism.spaces import MASK, Obs
from tropism.workers.process import pack

UNLIKELY = -2.0  # the log-probability below which a sampled choice counts as exploration
_HOLD_STEPS = np.arange(1, 17)
_HOLD_CHANCES = _HOLD_STEPS**-2.0 / np.sum(_HOLD_STEPS**-2.0)

Choose = Callable[[np.ndarray], np.ndarray]
"""From the policy's outputs [B, P] to raw actions [B, size]."""


class Collector:
    def __init__(self, task: Task, policy: Policy, num_envs: int, seed: int, fused: bool) -> None:
        self.policy, self._fused = policy, fused
        self._check, self._rng = Checker(task.name, policy.observer), stream(seed, "actions")
        with callers_own():
            self.batch = task.open_resumable(num_envs)
        self._changes = task.changes
        self.size = size = self.batch.size
        counts = np.zeros(size, np.int64)
        self._ongoing = Ongoing(derive(seed, "episodes"), begun=counts, returns=np.zeros(size), lengths=counts.copy())
        backend = self.batch.batch if isinstance(self.batch, Journal) else None
        options: dict[str, Any] = {"around": callers_own(), "foresee": getattr(backend, "foresee", None)}
        self._stepper = Stepper(self.batch, policy.actions, self._ongoing, self._check, **options)
        self._workers = Delegation(self._stepper, policy.observer.categories) if hasattr(backend, "roll_out") else None
        has_more_than_workers = 0 < getattr(backend, "side_by_side", 0) < size
        self._overlap = Overlap(self._stepper) if is_gpu(policy.device) and has_more_than_workers else None
        self._on_gpu = GpuRollouts.of(policy, self.batch) if fused else None
        self._state = np.zeros((size, policy.memory.state_size), np.float32)
        self._held = HeldNoise(size, policy.actions.size)
        self._next: Inputs | None = None  # [B]: what the policy sees next
        self._overflowed = False  # a set had too many items in mid-step, so the episodes under way cannot go on

    @cached_property
    def _actor(self) -> Actor:
        return Actor(self.policy, self.size, self._fused, warn=True)

    @property
    def gpu_refusal(self) -> str | None:
        """Why a GPU has left the environments to the CPU, if it has tried them."""
        return self._on_gpu.complaint() if self._on_gpu and self._on_gpu.refusal else None

    def collect(self, steps: int, *, choose: Choose | None = None) -> Rollout:
        """Take `steps` steps in every environment. Actions are sampled, unless `choose` picks them from the outputs."""
        return self.explore(steps, choose=choose)

    def explore(
        self,
        steps: int,
        *,
        choose: Choose | None = None,
        uniform: bool = False,
        epsilon: float | None = None,
        hold_noise: bool = False,
    ) -> Rollout:
        """`collect`, with the built-in learners' ways to explore. Give at most one.

        `uniform` draws actions evenly from the legal ones. `epsilon` is the chance that a discrete choice is drawn so,
        and is not greedy. With `hold_noise`, the noise of continuous actions lasts for some steps.
        """
        if uniform and not self.policy.actions.continuous:
            uniform, epsilon = False, 1.0
        noise = self._actor.noise(self._rng, steps, self.size)
        if hold_noise:
            noise = self._held(noise, self._rng)
        explored = None
        if epsilon is not None:
            explored, noise = noise.min(-1) < epsilon, fused.epsilon_greedy(noise, epsilon)
        on_gpu = None if uniform or choose else self._take_on_gpu(steps, noise)
        rollout = on_gpu.on_host() if on_gpu else self._take(steps, noise, choose, uniform)
        return self._noted(rollout, rollout.live if uniform else explored)

    def collect_in_place(self, steps: int) -> Rollout:
        """`collect`, but where a GPU takes the steps they stay on it, as a `GpuRollout` that lasts until the next."""
        if self._on_gpu is None:
            return self.collect(steps)
        noise = self._on_gpu.noise(self._rng, steps)
        return self._noted(self._take_on_gpu(steps, noise) or self._take(steps, as_array(noise)))

    def _noted(self, rollout: Rollout, explored: np.ndarray | None = None) -> Rollout:
        if explored is None and not self.policy.actions.dimensions:
            explored = rollout.log_probs < UNLIKELY * self.policy.actions.choices
        rollout.explored = explored
        note_masks(self.policy, rollout.inputs.obs)
        return rollout

    def _take_on_gpu(self, steps: int, noise: Any) -> GpuRollout | None:
        taken = self._on_gpu and self._on_gpu.take(steps, self._first(), self._state, self._ongoing, noise)
        if not (self._on_gpu and taken):
            return None
        rollout, self._next, self._state = taken
        self._on_gpu.note_episodes(rollout)
        return rollout

    def _take(self, steps: int, noise: np.ndarray, choose: Choose | None = None, uniform: bool = False) -> Rollout:
        rollout, actor = Rollout.blank(self._first(), self._state, steps), self._actor

        def act(t: int) -> Choice:
            inputs, state = rollout.inputs.select(slice(t, t + 1)), rollout.states[t]
            if choose:
                outputs, state = actor.parameters(inputs, state)
                return Choice(self._checked(choose(outputs), inputs.obs), np.full(self.size, np.nan), state)
            choice = actor(inputs, state, noise[t])
            if uniform:
                return choice._replace(actions=self._rng.uniform(-1, 1, noise[t].shape).astype(np.float32))
            return choice

        try:
            with actor.acting():
                if self._overlap and not (uniform or choose or actor.player):
                    rollout.note(self._overlap.fill(rollout, actor, noise))
                elif uniform or choose or actor.player is None:
                    self._fill(rollout, act)
                else:
                    self._play(rollout, actor.player, noise)
        except TooManyItemsError:
            self._overflowed = True
            raise
        self._next, self._state = rollout.inputs.select(-1), rollout.states[-1]
        return rollout

    def _play(self, rollout: Rollout, player: fused.Player, noise: np.ndarray) -> None:
        """Fill a rollout for a policy that kernels run: in one kernel, or in the workers, or else step by step."""
        ended = fused.fill_rollout(player, self.policy.actions, self.batch, self._ongoing, noise, rollout)
        if ended is not None:
            rollout.episodes += [Episode(total, length, {}) for total, length in ended]
        elif self._workers and len(noise) >= WORTH_HANDING_OVER:
            rollout.note(self._workers.fill(rollout, player, noise))
        else:
            self._fill(rollout, lambda t: player(*rollout.seen(t), noise[t]))

    def _fill(self, rollout: Rollout, act: Act) -> None:
        endings: list[Endings] = []
        for _ in self._stepper.fill(rollout, act, endings):
            pass
        rollout.note(endings)

    def _checked(self, chosen: Any, obs: Obs) -> np.ndarray:
        """What a learner's `choose` gave, as raw actions."""
        space, actions = self.policy.actions, np.asarray(chosen, np.float32)
        if actions.size != self.size * space.size or not np.isfinite(actions).all():
            raise UsageError(f"choose must give finite raw actions of shape {(self.size, space.size)}, not {chosen!r}.")
        actions = actions.reshape(self.size, space.size)
        if not space.continuous:
            choices = actions[:, : space.choices]
            indices = np.clip(choices.astype(np.int64), 0, np.array(space.groups) - 1)
            legal = np.take_along_axis(obs[MASK][0], indices + space.edges[:-1], 1) if MASK in obs else True
            if not np.all((indices == choices) & legal):
                raise UsageError(f"choose must give legal actions of {space.space}, counted from 0, not {chosen!r}.")
        return actions

    def _first(self) -> Inputs:
        """The next rollout's first inputs."""
        size = self.size
        if self._next is None:
            no_action = np.zeros((size, self.policy.actions.size), np.float32)
            self._next = Inputs(self._stepper.reset(np.arange(size)), np.ones(size, bool), no_action, np.zeros(size))
        return self._next

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "episodes": self._ongoing.begun,
            "returns": self._ongoing.returns,
            "lengths": self._ongoing.lengths,
            "state": self._state,
            "held_noise": self._held.state(),
            "next": None if self._next is None else tuple(self._next),
            "envs": None if self._next is None or self._overflowed else self.batch.state(),
        }

    def restore(self, state: dict[str, Any]) -> bool:
        """Returns whether the episodes that were under way go on. If they cannot, fresh ones start."""
        self._rng.bit_generator.state = state["rng"]
        _, begun, returns, lengths = self._ongoing
        begun[:], returns[:], lengths[:] = state["episodes"], state["returns"], state["lengths"]
        self._state, self._next = state["state"], None
        if state["held_noise"]:
            self._held.restore(state["held_noise"])
        repadded = state["next"] is not None and (state["envs"] is None or self._has_other_padding(state["next"][0]))
        with callers_own():
            restored = state["next"] is not None and not repadded and self.batch.restore(state["envs"])
            if self._changes.values and not restored:
                self.batch.set_env(self._changes.values)
        if state["next"] is None:
            return True
        if restored:
            self._next = Inputs(*state["next"])
            return True
        if repadded:
            return False
        warnings.warn(
            f"The episodes under way in {self._check.name} could not be restored, because its environments do not "
            "repeat from a seed. Training goes on from fresh episodes, so it will differ from an unbroken run.",
            stacklevel=1,
        )
        return False

    def _has_other_padding(self, obs: Obs) -> bool:
        return any(obs[table.mask].shape[1] != table.rows for table in self.policy.observer.observations.tables)

    def close(self) -> None:
        self.batch.close()


class Delegation:
    """Hands a whole rollout to workers, and puts their shares together as one process would have made it."""

    def __init__(self, stepper: Stepper, categories: dict[str, list[tuple[int, int]]]) -> None:
        self._stepper, self._categories = stepper, categories
        self._journal = cast(Journal, stepper.batch)
        self._workers = cast(RolloutWorkers, self._journal.batch)
        self._player: Player | None = None

    def fill(self, rollout: Rollout, player: Player, noise: np.ndarray) -> list[Endings]:
        """What `Stepper.fill` does with `player` acting."""
        stepper, ongoing = self._stepper, self._stepper.ongoing
        if player is not self._player:
            player(*rollout.seen(0), noise[0])  # compiles its kernels here, so that the workers all find them on disk
            self._player, self._policy = player, pack(WorkerPolicy(player.spec, stepper.actions, self._categories))
        outcomes = self._workers.roll_out(
            self._policy, RolloutRequest(player.weights, player.statistics, ongoing, noise), rollout
        )
        for run, outcome in zip(self._workers.runs, outcomes):
            for ours, theirs in zip(ongoing.part(slice(run.start, run.stop))[1:], outcome.ongoing[1:]):
                ours[:] = theirs
            if outcome.unfit:
                stepper.check(*outcome.unfit, ongoing.lengths)
                raise RunError(f"Environments {outcome.unfit[2].tolist()} gave a value that cannot be acted on.")
        self._record(rollout)
        # The sort is stable and the shares are in order, so this is by step and then by environment.
        return sorted((endings for outcome in outcomes for endings in outcome.endings), key=lambda endings: endings.t)

    def _record(self, rollout: Rollout) -> None:
        (key, begun, returns, lengths), raw = self._stepper.ongoing, rollout.inputs.last_action[1:]
        actions = self._stepper.actions.decode(raw.reshape(-1, raw.shape[2]))
        actions = actions.reshape(*raw.shape[:2], *actions.shape[1:])
        seeds = episode_seeds(key, np.arange(len(begun)), begun - 1)
        self._journal.catch_up(actions, seeds, lengths, returns, rollout.seen(-1)[0])


class HeldNoise:
    """Action noise that is kept for n steps, up to 16, by a chance that falls as 1 / n^2 (Dabney et al. 2021).

    A heavy limb or a slow muscle averages fresh noise away, and hardly moves. A step's own distribution is unchanged.
    """

    def __init__(self, columns: int, size: int) -> None:
        self._held, self._steps_left = np.zeros((columns, size), np.float32), np.zeros(columns, np.int64)

    def __call__(self, fresh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The noise for the next steps, from an independent draw for each, [T, N, size]."""
        noise, lengths = np.empty_like(fresh), rng.choice(_HOLD_STEPS, fresh.shape[:2], p=_HOLD_CHANCES)
        for t in range(len(fresh)):
            due = self._steps_left == 0
            noise[t] = self._held = np.where(due[:, None], fresh[t], self._held)
            self._steps_left = np.where(due, lengths[t], self._steps_left) - 1
        return noise

    def state(self) -> dict[str, Any]:
        return {"held": self._held, "steps_left": self._steps_left}

    def restore(self, state: dict[str, Any]) -> None:
        self._held, self._steps_left = state["held"], state["steps_left"]
