"""What off-policy learners share: the warm-up, the replay, the ratio of updates to steps, and n-step targets.

A learner's iteration is `collect`, then an update on a `sample` for each one that is due, then `finish`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tropism.errors import UsageError
from tropism.experience.collector import Collector
from tropism.experience.demonstrations import Demonstration, as_replay, as_rollouts
from tropism.experience.replay import Replay, Windows
from tropism.experience.rollout import Rollout
from tropism.learners.gradient_settings import GradientSettings
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.returns import RewardScale, n_step_returns
from tropism.policy import Policy
from tropism.seeding import stream
from tropism.settings.demonstrations import DemonstrationSettings
from tropism.settings.fields import Count, Fraction, Natural, Positive, Sizes

_BYTES_AT_ONCE = 4 << 20
_RETURN_SIZE = 10.0
"""What normalised returns measure. Much larger, and the critics spend long just growing; much smaller, and the
differences between actions drown in the optimiser's noise."""


class OffPolicySettings(DemonstrationSettings, GradientSettings):
    steps: Count = 50_000
    num_envs: Count = 1
    rollout_steps: Count = 50
    hidden: Sizes = (128, 128)
    activation: Literal["tanh", "relu", "leaky_relu"] = "relu"
    lr_schedule: Literal["linear", "constant"] = "constant"
    max_grad_norm: Positive | None = None
    minibatch_size: Count = 256
    """Steps in a minibatch. A recurrent policy takes them in whole sequences, at least one."""
    replay_size: Count = 1_000_000
    """Steps that the replay holds."""
    warmup_steps: Natural = 500
    """Steps before learning starts. Their actions are uniformly random, or with `init_from` the policy's own."""
    updates_per_step: Positive = 1.0
    """Gradient steps for each agent step."""
    n_step: Count = 1
    """Rewards in a return before it bootstraps."""
    tau: Fraction = 0.01
    """How far the target critics move towards the critics at each update."""
    sequence_length: Count | None = 32
    """Trained steps in a recurrent policy's replayed window. None: whole episodes."""
    burn_in: Natural = 8
    """Untrained steps that refresh the state before a window that opens in mid-episode."""


class Collected(NamedTuple):
    rollout: Rollout
    updates: int  # that are now due
    metrics: dict[str, float]


class Minibatch(NamedTuple):
    """The M trained steps of some windows. A step's target is `returns + discounts * (the value at then)`.

    `now` and `then` index the windows' rows, with time and window merged.
    """

    windows: Windows
    now: np.ndarray  # [M]: where each step begins
    then: np.ndarray  # [M]: where its n-step return bootstraps
    actions: np.ndarray  # [M, D]
    returns: np.ndarray  # [M]
    discounts: np.ndarray  # [M]: 0 after a termination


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
        columns = task.num_envs or settings.num_envs
        horizon = settings.steps + columns * settings.rollout_steps  # the last iteration is a whole one
        self.replay = Replay(policy, settings.replay_size, columns, horizon)
        self.reward_scale = RewardScale(columns, settings.gamma)
        self.demonstrations = None if supplies.demonstrations is None else self._take_in(supplies.demonstrations)
        self.collector = Collector(task, policy, settings.num_envs, settings.seed, settings.fused)
        self.rng = stream(settings.seed, "minibatches")
        self._steps, self._updates_owed = 0, 0.0

    def _take_in(self, episodes: Sequence[Demonstration]) -> Replay:
        """Demonstrations get a replay of their own, which nothing overwrites, and count in the running statistics."""
        rollouts = as_rollouts(episodes, self.policy, with_rewards=True)
        for rollout in rollouts:
            self.policy.update_statistics(rollout)
            self.reward_scale.add_episode(rollout.rewards)
        return as_replay(rollouts, self.policy)

    def collect(self) -> Collected:
        """Add a rollout to the replay, and to the statistics of observations and rewards."""
        settings = self.settings
        warming_up = self._steps < settings.warmup_steps and settings.init_from is None
        collect = self.collector.collect_at_random if warming_up else self.collector.collect
        rollout = collect(settings.rollout_steps)
        self.replay.add(rollout)
        self.policy.update_statistics(rollout)
        self.reward_scale.update(rollout.rewards, rollout.starts)
        metrics = {}
        if self.bonus is not None and rollout.steps:
            metrics = rollout.reward_metrics(self.bonus.observe(rollout.transitions()))
        return Collected(rollout, self._updates_due(rollout.steps), metrics)

    def _updates_due(self, steps: int) -> int:
        """Each step past the warm-up is owed `updates_per_step`, and what is left of a whole one is carried over."""
        self._steps += steps
        past_warm_up = min(steps, max(self._steps - self.settings.warmup_steps, 0))
        self._updates_owed += self.settings.updates_per_step * past_warm_up
        if self._updates_owed < 1 or self.replay.empty:
            return 0
        updates, self._updates_owed = divmod(self._updates_owed, 1)
        return int(updates)

    def sample(self) -> Minibatch:
        return self._minibatch(self._windows())

    def samples(self, updates: int, noise_shape: tuple[int, ...]) -> Iterator[tuple[Minibatch, np.ndarray]]:
        """Without a core: the minibatches of K updates at a time as one, and each update's normal noise, [K, ...].

        With no demonstrations, they are the very numbers that `sample` and a draw from `rng` would give in turn.
        """
        size, n_step = self.settings.minibatch_size, self.settings.n_step
        most = max(
            1, _BYTES_AT_ONCE // (size * (n_step + 1) * (self.replay.step_bytes + 4 * self.policy.encoder.features))
        )
        for done in range(0, updates, most):
            noise = np.empty((min(most, updates - done), *noise_shape), np.float32)
            own, shown = self._shares(size)
            windows = self.replay.many_transitions(self.rng, own, n_step, noise)
            if self.demonstrations and shown:
                windows = windows.beside(
                    self.demonstrations.transitions(self.rng, len(noise) * shown, n_step), len(noise)
                )
            yield self._minibatch(windows), noise

    def _minibatch(self, windows: Windows) -> Minibatch:
        settings = self.settings
        rewards = windows.inputs.last_reward[1:]
        if settings.normalize_reward:
            rewards = _RETURN_SIZE * self.reward_scale(rewards)
        rewards = settings.extrinsic_weight * rewards
        if self.bonus is not None:  # scored now, since what was new when it was stored may be familiar by now
            rewards += settings.intrinsic_weight * _RETURN_SIZE * self.bonus.score(windows.transitions())
        looked_ahead = n_step_returns(rewards, windows.valid, windows.terminated, settings.gamma, settings.n_step)
        now, count = np.flatnonzero(windows.trained), len(windows.state)
        returns, discounts, spans = (x.take(now) for x in looked_ahead)
        actions = windows.inputs.last_action.reshape(-1, self.policy.actions.size).take(now + count, 0)
        return Minibatch(
            windows, now, now + spans * count, actions, *(x.astype(np.float32) for x in (returns, discounts))
        )

    def _shares(self, steps: int) -> tuple[int, int]:
        """Of a minibatch: the agent's own steps, and demonstrated ones, which are half (Ball et al. 2023)."""
        shown = steps // 2 if self.demonstrations else 0
        return steps - shown, shown

    def _windows(self) -> Windows:
        own, shown = self._shares(self.settings.minibatch_size)
        windows = self._drawn(self.replay, own)
        return windows.beside(self._drawn(self.demonstrations, shown)) if self.demonstrations and shown else windows

    def _drawn(self, replay: Replay, steps: int) -> Windows:
        settings = self.settings
        if not self.policy.recurrent:
            return replay.transitions(self.rng, steps, settings.n_step)
        length = min(settings.sequence_length or math.inf, replay.mean_episode_length)
        count = max(1, round(steps / length))
        return replay.sequences(self.rng, count, settings.sequence_length, settings.burn_in)

    def reward_unit(self) -> float:
        """What one unit of the environment's reward counts for in a target."""
        scale = _RETURN_SIZE * float(self.reward_scale(np.ones(()))) if self.settings.normalize_reward else 1.0
        return self.settings.extrinsic_weight * scale

    def finish(self, collected: Collected, reports: list[dict[str, float]], **latest: float) -> Iteration:
        """If there were updates, report their means and the learner's `latest` values, and let any bonus learn."""
        rollout, metrics = collected.rollout, collected.metrics
        if reports:
            metrics = metrics | {name: sum(report[name] for report in reports) / len(reports) for name in reports[0]}
            metrics |= latest
            if self.bonus is not None:  # it learns from the replay that it scores
                metrics |= self.bonus.update(self._windows().transitions())
        return Iteration(rollout.steps, rollout.episodes, metrics)

    def state(self) -> dict[str, Any]:
        return {
            "replay": self.replay.state(),
            "reward_scale": self.reward_scale.state(),
            "collector": self.collector.state(),
            "rng": self.rng.bit_generator.state,
            "counts": (self._steps, self._updates_owed),
        } | ({"demonstrations": self.demonstrations.checksum()} if self.demonstrations else {})

    def restore(self, state: dict[str, Any]) -> None:
        if self.demonstrations:
            self.demonstrations.refuse_other(state["demonstrations"])
        self.replay.restore(state["replay"])
        self.reward_scale.restore(state["reward_scale"])
        if not self.collector.restore(state["collector"]):
            self.replay.abandon_episodes()
        self.rng.bit_generator.state = state["rng"]
        self._steps, self._updates_owed = state["counts"]

    def close(self) -> None:
        self.collector.close()
