"""What off-policy learners share: the warm-up, the replay, the ratio of updates to steps, and n-step targets.

A learner's iteration is `collect`, then an update on each of the `samples` that are due, then `finish`.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tropism.devices import downloaded, is_gpu
from tropism.envs.task import Task
from tropism.errors import DivergenceError, UsageError
from tropism.experience.demonstrations import Demonstration, as_replay, as_rollouts
from tropism.experience.gpu_replay import GpuReplay
from tropism.experience.hindsight import Hindsight
from tropism.experience.replay import Replay
from tropism.experience.windows import Windows, round_size
from tropism.fused import FusedObserver
from tropism.learners.gradient_settings import OffPolicySettings
from tropism.learners.off_policy.minibatches import Experience, Minibatch, Preparer, sequences, transitions
from tropism.learners.off_policy.rewards import Rewards
from tropism.learners.off_policy.trust_region import WeightTrustRegion
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.returns import n_step_returns
from tropism.maths.schedules import actor_lr_scale
from tropism.policy import Inputs, Policy
from tropism.rollout import Rollout
from tropism.seeding import stream

_BYTES_AT_ONCE, _BYTES_ON_A_GPU = 4 << 20, 64 << 20
_GAP_EVERY = 500  # steps, at the least, between two measurements of `value_gap`
_RECENT_EPISODES, _NEARLY = 3, 0.2  # that are compared with the demonstrations; the share that they may fall short by
_TOO_MUCH_AT_EDGE, _SETTLED = 0.5, 5000  # a share, after this many updates
_CUT_OFF = (
    "Most of the critic's targets lie beyond its bins (see `at_edge`), where it cannot tell actions apart. If the "
    "temperature is fixed, lower it. Otherwise lower updates_per_step, or set value_bins=1 for a critic with no bounds."
)
_ALL_WARM_UP = "The run ended within its {:,} warmup_steps, and so learned nothing. Raise steps, or lower warmup_steps."
_FROZEN_TARGETS = "With tau=0 the target critics never move, so no value looks beyond n_step rewards. Raise tau."


class Collected(NamedTuple):
    rollout: Rollout
    updates: range  # the numbers of those that are now due, counted from the start of the run
    metrics: dict[str, float]


def read(results: list[Any], names: Sequence[str]) -> list[dict[str, float]]:
    """What some updates gave, by name. Each begins with the size of its gradients, which must be finite."""
    rows = [each.tolist() for each in downloaded(results)]
    DivergenceError.unless_finite(sum(row[0] for row in rows))
    return [dict(zip(names, row[1:])) for row in rows]


class OffPolicyLoop:
    def __init__(self, name: str, settings: OffPolicySettings, context: Context, policy: Policy) -> None:
        """`name` is the learner's, for messages."""
        task, supplies = task_and_supplies(context)
        self.settings, self.policy, self.bonus = settings, policy, supplies.bonus
        if self.bonus is not None and self.bonus.episodic:
            raise UsageError(
                f"{name} cannot use curiosity={settings.curiosity}: that bonus depends on the episode so far, which a "
                "replayed step does not have. Use icm or rnd, or use it with ppo, a2c or evolution."
            )
        if self.bonus is not None and settings.hide_death:
            raise UsageError(
                f"{name} cannot use hide_death: it needs a separate value for the bonus, as ppo and a2c have."
            )
        if settings.tau == 0:
            warnings.warn(_FROZEN_TARGETS, stacklevel=1)
        columns = supplies.team.size if supplies.team else task.num_envs or settings.num_envs
        horizon = settings.steps + columns * settings.rollout_steps  # the last iteration is a whole one
        if settings.minutes or settings.schedule_stages:  # nobody knows, so it grows as it fills
            horizon = 1
        self.hindsight = Hindsight.of(task) if settings.hindsight else None
        # These read or trim a minibatch's observations on the host.
        needs_host = self.bonus or self.hindsight or supplies.demonstrations is not None or policy.observer.items
        self.replay = Replay(policy, settings.replay_size, columns, horizon, is_gpu(policy.device) and not needs_host)
        self.rewards = Rewards(settings, columns, self.bonus, plain=supplies.critic is not None)
        self._changes = task.changes
        self._demo_steps, self._demo_return, self._recent_returns = 0, math.inf, list[float]()
        self.demonstrations: Replay | None = None
        if supplies.demonstrations is not None:
            self.demonstrations = self._load_demonstrations(supplies.demonstrations, task)
        self.collector = supplies.collector(task, policy, settings)
        self._trust_region = WeightTrustRegion(policy, settings.critic_warmup if settings.init_from else 0)
        self.preparer = self._new_preparer()
        self.rng = stream(settings.seed, "minibatches")
        self.steps, self._updates, self._updates_owed, self._gap_due = 0, 0, 0.0, 0
        self._terminated, self._truncated = 0, 0  # episodes

    def _new_preparer(self) -> Preparer:
        observer = self.policy.observer
        return GpuReplay(self.replay, observer, self.policy.device) if self.replay.by_place else FusedObserver(observer)

    def _load_demonstrations(self, episodes: Sequence[Demonstration], task: Task) -> Replay:
        """Demonstrations get a replay of their own, which nothing overwrites, and count in the running statistics."""
        rollouts = as_rollouts(episodes, self.policy, task, with_rewards=True)
        for rollout in rollouts:
            self._update_statistics(rollout)
        self.rewards.observe_demonstrations(rollouts)
        self._demo_steps = sum(rollout.steps for rollout in rollouts)
        self._demo_return = fmean(rollout.rewards.sum() for rollout in rollouts)
        return as_replay(rollouts, self.policy, self.hindsight)

    def _update_statistics(self, rollout: Rollout) -> None:
        self.policy.update_statistics(rollout)
        if self.hindsight and not self.hindsight.given_up:
            # The networks see such goals too. A real goal that never varies would read as nothing.
            self.policy.observer.update(self.hindsight.as_if_achieved(rollout.live_obs()))

    @property
    def policy_share(self) -> float:
        """The share of its learning rate that the policy has by now: less than 1 only in `critic_warmup`."""
        return actor_lr_scale(self.steps - self.settings.warmup_steps, self.settings.critic_warmup)

    @property
    def mostly_terminates(self) -> bool:
        """Whether more episodes so far have terminated than were cut short by a time limit."""
        return self._terminated > self._truncated

    def collect(self, remaining: float, epsilon: float | None = None, hold_noise: bool = False) -> Collected:
        """Add a rollout to the replay, and to the statistics of observations and rewards.

        Actions are sampled from the policy, or are epsilon-greedy if `epsilon` is given.
        """
        settings = self.settings
        if self.steps < settings.warmup_steps and settings.init_from is None:
            rollout = self.collector.explore(settings.rollout_steps, uniform=True)
        else:
            rollout = self.collector.explore(settings.rollout_steps, epsilon=epsilon, hold_noise=hold_noise)
        self.replay.add(rollout, self.hindsight.beyond_rules(rollout) if self.hindsight else None)
        self._terminated += int(rollout.ends.terminated[rollout.live].sum())
        self._truncated += int(rollout.ends.truncated[rollout.live].sum())
        self._update_statistics(rollout)
        if self.hindsight:
            self.rewards.at_goal = self.hindsight.return_at_goal(settings.gamma)
        if self.demonstrations and not self._has_caught_up:
            returns = [episode.total_reward for episode in rollout.episodes]
            self._recent_returns = [*self._recent_returns, *returns][-_RECENT_EPISODES:]
        metrics = self.rewards.observe(rollout, 1 - remaining)
        return Collected(rollout, self._updates_due(rollout.steps), metrics)

    @property
    def _has_caught_up(self) -> bool:
        """Whether the policy's own episodes have been nearly as good as the demonstrations."""
        mark = self._demo_return - _NEARLY * abs(self._demo_return)
        return len(self._recent_returns) == _RECENT_EPISODES and fmean(self._recent_returns) >= mark

    def _updates_due(self, steps: int) -> range:
        """Each step past the warm-up is owed `updates_per_step`, and what is left of a whole one is carried over."""
        self.steps += steps
        past_warm_up = min(steps, max(self.steps - self.settings.warmup_steps, 0))
        self._updates_owed += self.settings.updates_per_step * past_warm_up
        if self._updates_owed < 1 or self.replay.empty:
            return range(0)
        due, self._updates_owed = divmod(self._updates_owed, 1)
        self._updates += int(due)
        return range(self._updates - int(due), self._updates)

    def sample(self) -> Minibatch:
        return self._minibatch(self._windows())

    def samples(
        self, updates: range, noise_size: int = 0, singly: bool = False
    ) -> Iterator[tuple[range, Experience, np.ndarray, Windows]]:
        """K updates at a time: their numbers, their minibatches and normal noise, stacked, and the windows behind them.

        The noise is [K, 2, M, noise_size]. With a core, or `singly`, K is 1. With no demonstrations or hindsight, the
        numbers are those that `sample` and `rng` would give in turn.
        """
        if self.policy.recurrent:
            for number in updates:
                drawn = self.sample()
                batch = sequences(drawn, self.preparer, self.rng.random())
                noise = self.rng.standard_normal((1, 2, batch.t.size, noise_size), dtype=np.float32)
                yield range(number, number + 1), batch, noise, drawn.windows
            return
        size, n_step = self.settings.minibatch_size, self.settings.n_step
        one = size * (n_step + 1) * (self.replay.step_bytes + 4 * self.policy.encoder.features)
        room = _BYTES_ON_A_GPU if self.replay.by_place else _BYTES_AT_ONCE
        most, (own, demonstrated) = 1 if singly else max(1, room // one), self._shares()
        for done in range(0, len(updates), most):
            some = updates[done : done + most]
            noise = np.empty((len(some), 2, size, noise_size), np.float32)
            windows = self._relabelled(self.replay.many_transitions(self.rng, own, n_step, noise), self.replay)
            if self.demonstrations and demonstrated:
                windows = windows.beside(self._drawn(self.demonstrations, len(some) * demonstrated), len(some))
            yield some, transitions(self._minibatch(windows), len(some), self.preparer), noise, windows

    def _minibatch(self, windows: Windows) -> Minibatch:
        settings, rewards = self.settings, self.rewards.of(windows)
        # A longer return would blame a step for the crashes that exploring causes after it, which drown all else.
        n_step = 1 if self.rewards.has_catastrophes else settings.n_step
        looked_ahead = n_step_returns(rewards, windows.valid, windows.terminated, settings.gamma, n_step)
        t, count = np.flatnonzero(windows.trained), len(windows.state)
        returns, discounts, spans = (x.take(t) for x in looked_ahead)
        actions = windows.inputs.last_action.reshape(-1, self.policy.actions.size).take(t + count, 0)
        bootstrap_t = t + spans * count
        return Minibatch(windows, t, bootstrap_t, actions, returns.astype(np.float32), discounts.astype(np.float32))

    def _shares(self) -> tuple[int, int]:
        """Of a minibatch: the agent's own steps, and demonstrated ones.

        Those are half (Ball et al. 2023) until the agent has caught up. From then on they would hold it back, so each
        is drawn no more often than a step of its own.
        """
        share = self._demo_steps / (self._demo_steps + self.steps) if self._has_caught_up else 0.5
        demonstrated = int(self.settings.minibatch_size * min(share, 0.5)) if self.demonstrations else 0
        return self.settings.minibatch_size - demonstrated, demonstrated

    def _windows(self) -> Windows:
        own, demonstrated = self._shares()
        windows = self._drawn(self.replay, own)
        if self.demonstrations and demonstrated:
            windows = windows.beside(self._drawn(self.demonstrations, demonstrated))
        return windows

    def _drawn(self, replay: Replay, steps: int) -> Windows:
        settings = self.settings
        if not self.policy.recurrent:
            return self._relabelled(replay.transitions(self.rng, steps, settings.n_step), replay)
        length = min(settings.sequence_length or math.inf, replay.mean_episode_length)
        count = round_size(steps / length)
        return self._relabelled(replay.sequences(self.rng, count, settings.sequence_length, settings.burn_in), replay)

    def _relabelled(self, windows: Windows, replay: Replay) -> Windows:
        return self.hindsight.relabel(windows, replay, self.rng) if self.hindsight else windows

    def finish(
        self, collected: Collected, reports: list[dict[str, float]], value: Callable[[Inputs], float], **latest: float
    ) -> Iteration:
        """If there were updates, report their means and the learner's `latest` values, and let any bonus learn.

        `value` is the learner's, of an episode's first inputs.
        """
        rollout, metrics = collected.rollout, collected.metrics
        self._trust_region.pull(self.steps - self.settings.warmup_steps, rollout.episodes)
        if reports:
            names = dict.fromkeys(name for report in reports for name in report)
            if self.rewards.bins.size == 1:
                del names["at_edge"]
            means = {name: fmean(report[name] for report in reports if name in report) for name in names}
            if means.get("at_edge", 0) > _TOO_MUCH_AT_EDGE and self._updates > _SETTLED:
                warnings.warn(_CUT_OFF, stacklevel=1)
            metrics = metrics | means | latest | self._value_gap(rollout, value)
            if self.bonus is not None:  # it learns from the replay that it scores
                metrics |= self.bonus.update(self._windows().transitions())
        elif not self._updates and self.settings.steps <= self.steps <= self.settings.warmup_steps:
            warnings.warn(_ALL_WARM_UP.format(self.settings.warmup_steps), stacklevel=1)
        return Iteration(rollout.steps, rollout.episodes, metrics | rollout.reward_rate())

    def _value_gap(self, rollout: Rollout, value: Callable[[Inputs], float]) -> dict[str, float]:
        """How much more the critic expects from the start of the latest episodes than they earned, in their units."""
        if self.bonus is not None or not rollout.episodes or self.steps < self._gap_due:
            return {}  # with a bonus, the critic's value is not of the reward alone
        self._gap_due, gamma, gaps = self.steps + _GAP_EVERY, self.settings.gamma, []
        for episode in self.replay.last_episodes(np.flatnonzero(rollout.ended.any(0))[:4]):
            earned = episode.rewards @ gamma ** np.arange(len(episode.rewards))
            to_come = 0.0 if episode.terminated else gamma ** len(episode.rewards) * value(episode.last)
            gaps.append(value(episode.first) - earned - to_come)
        return {"value_gap": fmean(gaps)} if gaps else {}

    def state(self) -> dict[str, Any]:
        return {
            "replay": self.replay.state(),
            **self.rewards.state(),
            "collector": self.collector.state(),
            "rng": self.rng.bit_generator.state,
            "counts": (self.steps, self._updates_owed),
            "tether": self._trust_region.state(),
            "due": (self._updates, self._gap_due),
            "endings": (self._terminated, self._truncated),
            "recent_returns": self._recent_returns,
            "hindsight": self.hindsight and self.hindsight.state(),
        } | ({"demonstrations": self.demonstrations.checksum()} if self.demonstrations else {})

    def restore(self, state: dict[str, Any]) -> None:
        if self.demonstrations:
            self.demonstrations.refuse_other(state["demonstrations"])
        self.replay.restore(state["replay"])
        self.preparer = self._new_preparer()
        self.rewards.restore(state)
        if state["tether"]:
            self._trust_region.restore(state["tether"])
        if self.hindsight:
            self.hindsight.set_env(self._changes.values)
            if state["hindsight"]:
                self.hindsight.restore(state["hindsight"])
            self.rewards.at_goal = self.hindsight.return_at_goal(self.settings.gamma)
        self._recent_returns = state["recent_returns"]
        if not self.collector.restore(state["collector"]):
            self.replay.abandon_episodes()
        self.rng.bit_generator.state = state["rng"]
        self.steps, self._updates_owed = state["counts"]
        self._updates, self._gap_due = state["due"]
        self._terminated, self._truncated = state["endings"]

    def close(self) -> None:
        self.preparer = self._new_preparer()  # which holds nothing on a GPU
        self.collector.close()
        if self.hindsight:
            self.hindsight.close()
