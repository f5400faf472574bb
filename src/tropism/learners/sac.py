"""Soft actor-critic (Haarnoja et al. 2018), with or without memory. Its losses are in `off_policy/autograd.py`."""

import math
from copy import deepcopy
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from tropism.errors import UsageError
from tropism.experience.collector import Collector
from tropism.experience.replay import Replay, Windows
from tropism.learners.gradient_settings import GradientSettings
from tropism.learners.off_policy.autograd import REPORTED, AutogradLoss, Minibatch
from tropism.learners.off_policy.critics import Critics
from tropism.learners.off_policy.fused import FusedLoss
from tropism.learners.off_policy.regularisers import Regulariser, RegulariserSettings
from tropism.learners.optimizers import FlatAdam, make_optimizer
from tropism.learners.protocol import Context, Iteration
from tropism.maths.returns import RewardScale, n_step_returns
from tropism.maths.schedules import scheduled
from tropism.nets.encoder import set_training
from tropism.policy.actors import fusable
from tropism.seeding import stream
from tropism.settings.fields import Count, Fraction, Natural, Positive, Real, Sizes
from tropism.threads import worth_a_thread

_RETURN_SIZE = 10.0
"""What normalised returns measure. Much larger, and the critics spend long just growing; much smaller, and the
differences between actions drown in the optimiser's noise."""


class SACSettings(RegulariserSettings, GradientSettings):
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
    temperature: Positive = 0.05
    """The starting weight of the entropy."""
    learn_temperature: bool = True
    """Adjust the temperature to hold the entropy at `target_entropy`."""
    target_entropy: Real | None = None
    """For actions scaled to [-1, 1]. None: -1 for each action dimension."""
    critic_layer_norm: bool = False
    """Put LayerNorms in the critics, even if the policy has none."""
    sequence_length: Count | None = 32
    """Trained steps in a recurrent policy's replayed window. None: whole episodes."""
    burn_in: Natural = 8
    """Untrained steps that refresh the state before a window that opens in mid-episode."""


class SAC:
    Settings = SACSettings

    def __init__(self, settings: SACSettings, context: Context) -> None:
        _refuse_misfits(settings, context)
        self.settings, self.bonus = settings, context.bonus
        self.policy = policy = context.make_policy(squash=True)
        self.replay = Replay(policy, settings.replay_size, context.task.num_envs or settings.num_envs)
        layers = settings.for_critic().model_copy(update={"layer_norm": True} if settings.critic_layer_norm else {})
        self.critics = Critics(policy, layers, context.critic).to(policy.device)
        self.targets = deepcopy(self.critics).requires_grad_(False).eval()
        self.log_temperature = nn.Parameter(torch.tensor([math.log(settings.temperature)]))

        rates = settings.lr, settings.core_lr, settings.max_grad_norm
        self.actor_optimizer = make_optimizer([policy], *rates, epsilon=1e-8, factory=context.optimizer)
        self.critic_optimizer = make_optimizer([self.critics], *rates, epsilon=1e-8, factory=context.optimizer)
        self.temperature_optimizer = FlatAdam({self.log_temperature: settings.lr}, settings.lr, math.inf, epsilon=1e-8)
        self.fused = settings.fused and fusable(policy) and context.critic is None and context.optimizer is None
        parallel = worth_a_thread(settings.threads, settings.minibatch_size, self.critics)
        networks = policy, self.critics, self.targets
        self.loss = FusedLoss(*networks, parallel) if self.fused else AutogradLoss(*networks)
        self.regulariser = Regulariser(settings, policy, context.task)
        self.collector = Collector(context.task, policy, settings.num_envs, settings.seed, settings.fused)
        self.reward_scale = RewardScale(self.collector.size, settings.gamma)
        self._rng = stream(settings.seed, "minibatches")
        self._steps, self._updates_owed = 0, 0.0

    def step(self, remaining: float) -> Iteration:
        settings = self.settings
        uniform = self._steps < settings.warmup_steps and settings.init_from is None
        rollout = self.collector.collect(settings.rollout_steps, uniform=uniform)
        self.replay.add(rollout)
        self.policy.observer.update(rollout.live_obs())
        self.reward_scale.update(rollout.rewards, rollout.starts)
        self._steps += rollout.steps
        metrics: dict[str, float] = {}
        if self.bonus is not None and rollout.steps:
            metrics["intrinsic_reward"] = float(self.bonus.observe(rollout.transitions()).sum() / rollout.steps)
            metrics["extrinsic_reward"] = float(rollout.rewards.sum() / rollout.steps)

        past_warm_up = min(rollout.steps, max(self._steps - settings.warmup_steps, 0))
        self._updates_owed += settings.updates_per_step * past_warm_up
        if self._updates_owed >= 1 and not self.replay.empty:
            updates, self._updates_owed = divmod(self._updates_owed, 1)
            rate = scheduled(settings.lr_schedule, remaining)
            self.actor_optimizer.discard()
            self.critic_optimizer.discard()
            set_training(self.policy, self.critics)
            reports = [self._update(rate) for _ in range(int(updates))]
            self.policy.eval()
            metrics |= {name: sum(report[name] for report in reports) / len(reports) for name in reports[0]}
            metrics |= {"temperature": self._temperature(), "lr": self.actor_optimizer.lr * rate}
            if self.bonus is not None:  # it learns from the replay that it scores
                metrics |= self.bonus.update(self._sample().transitions())
        return Iteration(rollout.steps, rollout.episodes, metrics)

    def _update(self, rate: float) -> dict[str, float]:
        settings, windows = self.settings, self._sample()
        report = dict(zip(REPORTED, map(float, self.loss.backward(self._minibatch(windows), self._temperature()))))
        report |= self.regulariser.backward(windows)
        self.loss.both(partial(self._step_critics, rate), partial(self.actor_optimizer.step, rate))
        if settings.learn_temperature:  # it falls while the entropy is above its target, and rises while below
            target = -self.policy.actions.size if settings.target_entropy is None else settings.target_entropy
            self.temperature_optimizer.gradient[0] = report["entropy"] - target
            self.temperature_optimizer.step(rate)
        return report

    def _step_critics(self, rate: float) -> None:
        self.critic_optimizer.step(rate)
        self.loss.follow(self.settings.tau)

    def _temperature(self) -> float:
        return math.exp(self.log_temperature.item())

    def _sample(self) -> Windows:
        settings = self.settings
        if not self.policy.recurrent:
            return self.replay.transitions(self._rng, settings.minibatch_size, settings.n_step)
        length = min(settings.sequence_length or math.inf, self.replay.mean_episode_length)
        count = max(1, round(settings.minibatch_size / length))
        return self.replay.sequences(self._rng, count, settings.sequence_length, settings.burn_in)

    def _minibatch(self, windows: Windows) -> Minibatch:
        settings, count = self.settings, len(windows.state)
        rewards = windows.inputs.last_reward[1:]
        if settings.normalize_reward:
            rewards = _RETURN_SIZE * self.reward_scale(rewards)
        rewards = settings.extrinsic_weight * rewards
        if self.bonus is not None:  # scored now, since what was new when it was stored may be familiar by now
            rewards += settings.intrinsic_weight * _RETURN_SIZE * self.bonus.score(windows.transitions())
        looked_ahead = n_step_returns(rewards, windows.valid, windows.terminated, settings.gamma, settings.n_step)
        now = np.flatnonzero(windows.trained)
        returns, discounts, spans = (x.take(now) for x in looked_ahead)
        actions = windows.inputs.last_action.reshape(-1, self.policy.actions.size).take(now + count, 0)
        noise = self._rng.standard_normal((2, *actions.shape), dtype=np.float32)
        return Minibatch(windows, now, now + spans * count, actions, returns, discounts.astype(np.float32), noise)

    def _parts(self) -> dict[str, Any]:
        optimizers = ("actor_optimizer", "critic_optimizer", "temperature_optimizer")
        return {name: getattr(self, name) for name in ("replay", "reward_scale", *optimizers)}

    def state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self._parts().items()} | {
            "collector": self.collector.state(),
            "critics": dict(self.critics.state_dict()),
            "targets": dict(self.targets.state_dict()),
            "log_temperature": self.log_temperature.item(),
            "rng": self._rng.bit_generator.state,
            "counts": (self._steps, self._updates_owed),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.restore(state[name])
        if not self.collector.restore(state["collector"]):
            self.replay.abandon_episodes()
        self.critics.load_state_dict(state["critics"])
        self.targets.load_state_dict(state["targets"])
        self.log_temperature.detach().fill_(state["log_temperature"])
        self._rng.bit_generator.state = state["rng"]
        self._steps, self._updates_owed = state["counts"]

    def close(self) -> None:
        self.loss.both.close()
        self.collector.close()


def _refuse_misfits(settings: SACSettings, context: Context) -> None:
    if not isinstance(space := context.task.action_space, Box):
        raise UsageError(
            f"sac needs continuous (Box) actions, but {context.task.name} has the discrete space {space}. "
            "Use ppo, a2c, es, ars or cem, which all take it."
        )
    if context.bonus is not None and context.bonus.episodic:
        raise UsageError(
            f"sac cannot use curiosity={settings.curiosity}: that bonus depends on the episode so far, which a "
            "replayed step does not have. Use icm or rnd, or use it with ppo, a2c or evolution."
        )
    if context.bonus is not None and settings.hide_death:
        raise UsageError("sac cannot use hide_death: it needs a separate value for the bonus, as ppo and a2c have.")
