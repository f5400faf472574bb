"""Soft actor-critic (Haarnoja et al. 2018), with or without memory.

This file has the losses and the update. `off_policy/loop.py` collects and samples, from `experience/replay.py`, and
`off_policy/critics.py` has the twin critics.
"""

import math
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from tropism import fused
from tropism.errors import UsageError
from tropism.learners.off_policy.critics import Critics, reader
from tropism.learners.off_policy.loop import Minibatch, OffPolicyLoop, OffPolicySettings
from tropism.learners.optimizers import learning, make_optimizer
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.distributions import squashed_gaussian
from tropism.maths.schedules import scheduled
from tropism.nets.encoder import evaluating
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs
from tropism.settings.fields import Positive, Real
from tropism.settings.penalties import PenaltySettings
from tropism.threads import Pair, worth_a_thread


class SACSettings(PenaltySettings, OffPolicySettings):
    temperature: Positive = 0.05
    """The starting weight of the entropy."""
    learn_temperature: bool = True
    """Adjust the temperature to hold the entropy at `target_entropy`."""
    target_entropy: Real | None = None
    """For actions scaled to [-1, 1]. None: -1 for each action dimension."""
    critic_layer_norm: bool = False
    """Put LayerNorms in the critics, even if the policy has none."""


class SoftLosses(NamedTuple):
    """Means over a minibatch."""

    critic_loss: float
    actor_loss: float
    entropy: float
    value: float


class SAC:
    Settings = SACSettings
    uses = ("critic", "optimizer", "curiosity", "demonstrations")

    def __init__(self, settings: SACSettings, context: Context) -> None:
        task, supplies = task_and_supplies(context)
        if not isinstance(task.action_space, Box):
            raise UsageError(
                f"sac needs continuous (Box) actions, but {task.name} has the discrete space {task.action_space}. "
                "Use ppo, a2c, es, ars or cem, which all take it."
            )
        self.settings = settings
        self.policy = policy = context.make_policy(squash=True)
        layers = settings.for_critic().model_copy(update={"layer_norm": True} if settings.critic_layer_norm else {})
        self.critics = critics = Critics(policy, layers, supplies.critic).to(policy.device)
        self.targets = deepcopy(critics).requires_grad_(False).eval()
        self.log_temperature = nn.Parameter(torch.tensor([math.log(settings.temperature)]))
        target_entropy = -policy.actions.size if settings.target_entropy is None else settings.target_entropy
        self.target_entropy = target_entropy if settings.learn_temperature else None
        self.extra_losses = supplies.extra_losses(policy)

        self.actor_optimizer = actor = make_optimizer([policy], settings, epsilon=1e-8, factory=supplies.optimizer)
        self.critic_optimizer = critic = make_optimizer([critics], settings, epsilon=1e-8, factory=supplies.optimizer)
        self.temperature_optimizer = fused.FlatAdam({self.log_temperature: settings.lr}, settings.lr, math.inf, 1e-8)

        self.twin: fused.SoftActorCriticTwin | None = None
        self._both = Pair(parallel=False)
        if fused.applies(policy, critics, wanted=settings.fused, optimizers=[actor, critic]):
            self._both = Pair(worth_a_thread(settings.threads, settings.minibatch_size, critics))
            self.twin = fused.SoftActorCriticTwin(
                policy, critics, self.targets, [actor, critic, self.temperature_optimizer], self._both
            )
        self.fused = self.twin is not None
        self.loop = OffPolicyLoop("sac", settings, context, policy)

    @property
    def temperature(self) -> float:
        return math.exp(self.log_temperature.item())

    def step(self, remaining: float) -> Iteration:
        rate = scheduled(self.settings.lr_schedule, remaining)
        self.actor_optimizer.discard()
        self.critic_optimizer.discard()
        collected = self.loop.collect()
        if self.twin and not self.policy.recurrent:
            reports = self._updates_by_kernels(self.twin, collected.updates, rate)
        else:
            with learning(self.policy, self.critics):
                reports = [self._update(self.loop.sample(), rate) for _ in range(collected.updates)]
        return self.loop.finish(collected, reports, temperature=self.temperature, lr=self.actor_optimizer.lr * rate)

    def _update(self, batch: Minibatch, rate: float) -> dict[str, float]:
        """Both gradients are taken before either step, so the critics' memory is unrolled once."""
        noise = self.loop.rng.standard_normal((2, *batch.actions.shape), dtype=np.float32)
        losses = SoftLosses(*(self.twin or self).gradient(batch, noise, self.temperature))
        report = losses._asdict()
        for extra in self.extra_losses:
            report |= extra.backward(batch.windows)
        self._both(partial(self._step_critics, rate), partial(self.actor_optimizer.step, rate))
        if (
            self.target_entropy is not None
        ):  # the temperature falls while the entropy is above it, and rises while below
            self.temperature_optimizer.gradient[0] = losses.entropy - self.target_entropy
            self.temperature_optimizer.step(rate)
        return report

    def gradient(self, batch: Minibatch, noise: np.ndarray, temperature: float) -> SoftLosses:
        """Add the gradients of the critics' and the actor's losses.

        `noise` [2, M, D] is behind the fresh actions, at `batch.now` and at `batch.then`.
        """
        policy, critics, targets, windows = self.policy, self.critics, self.targets, batch.windows
        arrays = batch.actions, batch.returns, batch.discounts, *noise
        actions, returns, discounts, noise_now, noise_then = (torch.as_tensor(x, device=policy.device) for x in arrays)
        # Every state comes from a fresh unroll. Only the actor, which did the acting, has a stored one to start from.
        actor_sees = reader(policy, policy.encoder, policy.memory, windows.inputs, windows.state)
        critics_see = reader(policy, critics.encode, critics.memory, windows.inputs)

        # The critics aim at the return plus the soft value of what follows: min Q'(s', a') - temperature log p(a').
        with evaluating(policy):
            targets_see = reader(policy, targets.encode, targets.memory, windows.inputs)
            next_actions, next_log_probs = self._sample_actions(actor_sees(batch.then), noise_then)
            next_values = targets(targets_see(batch.then), next_actions).amin(0) - temperature * next_log_probs
        seen = critics_see(batch.now)
        values = critics(seen, actions)
        critic_loss = 0.5 * (values - (returns + discounts * next_values)).square().mean(1).sum()

        # The actor raises the soft value of its own actions: min Q(s, a) - temperature log p(a).
        fresh_actions, log_probs = self._sample_actions(actor_sees(batch.now), noise_now)
        judged = critics(seen.detach() if isinstance(seen, Tensor) else seen, fresh_actions).amin(0)
        actor_loss = (temperature * log_probs - judged).mean()

        critic_loss.backward()
        actor_loss.backward(inputs=[parameter for parameter in policy.parameters() if parameter.requires_grad])
        return SoftLosses(*torch.stack([critic_loss, actor_loss, -log_probs.mean(), values.mean()]).tolist())

    def _sample_actions(self, remembered: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy.decide(remembered[None])[0].chunk(2, -1)
        return squashed_gaussian(mean, log_std, noise)

    def _step_critics(self, rate: float) -> None:
        self.critic_optimizer.step(rate)
        if self.twin:
            self.twin.follow(self.settings.tau)
        else:
            self.targets.follow(self.critics, self.settings.tau)

    def _updates_by_kernels(self, twin: fused.SoftActorCriticTwin, count: int, rate: float) -> list[dict[str, float]]:
        """The same as `count` calls of `_update`, many to a kernel call."""
        reports = []
        for batch, noise in self.loop.samples(count, (2, self.settings.minibatch_size, self.policy.actions.size)):
            reports += twin.updates(batch, noise, rate, self.settings.tau, self.target_entropy).tolist()
        return [dict(zip(SoftLosses._fields, report)) for report in reports]

    def value(self, first: Inputs) -> float:
        """The lesser twin's value of the greedy action, in the environment's units. It includes the entropy's worth."""
        policy, critics = self.policy, self.critics
        with evaluating(policy), evaluating(critics):
            action = policy.head.mode(policy.outputs(first, policy.initial_state(1)))[0]
            seen = reader(policy, critics.encode, critics.memory, first)(np.zeros(1, np.int64))
            return critics(seen, action).min().item() / self.loop.reward_unit()

    def _optimizers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("actor_optimizer", "critic_optimizer", "temperature_optimizer")}

    def state(self) -> dict[str, Any]:
        return {
            **self.loop.state(),
            **{name: optimizer.state() for name, optimizer in self._optimizers().items()},
            "critics": weights_of(self.critics),
            "targets": weights_of(self.targets),
            "log_temperature": self.log_temperature.item(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.loop.restore(state)
        for name, optimizer in self._optimizers().items():
            optimizer.restore(state[name])
        load_weights(self.critics, state["critics"])
        load_weights(self.targets, state["targets"])
        if self.settings.learn_temperature:  # a fixed one is the setting's, which may have been edited
            self.log_temperature.detach().fill_(state["log_temperature"])

    def close(self) -> None:
        self._both.close()
        self.loop.close()
