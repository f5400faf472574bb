"""Soft actor-critic (Haarnoja et al. 2018), with or without memory.

This file has the losses and the update. `off_policy/loop.py` collects and samples, from `experience/replay.py`, and
`off_policy/critics.py` has the twin critics.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.actions import Actions
from tropism.capture.trees import mapped
from tropism.errors import UsageError
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OffPolicySettings
from tropism.learners.off_policy.critics import Critics, TwinCritics, features_at, polyak_update, target_network
from tropism.learners.off_policy.loop import OffPolicyLoop, read
from tropism.learners.off_policy.minibatches import Experience
from tropism.learners.off_policy.user_critics import UserCritics
from tropism.learners.optimizers import RATES, Optimizer, adam, learning, make_optimizer, set_rates
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.distributions import squashed_gaussian
from tropism.maths.schedules import scheduled
from tropism.nets.encoder import evaluating
from tropism.nets.mlp import MLP
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs, Policy
from tropism.settings.fields import Count, Fraction, Natural, NonNegative, Positive, Real, Sizes
from tropism.settings.penalties import PENALTIES, PenaltySettings


class SACSettings(PenaltySettings, OffPolicySettings):
    updates_per_step: Positive = 2.0
    """Gradient steps for each agent step. Unless given, it is 1 for a small task: one with no images, and at most 10
    numbers in an observation and an action together."""
    warmup_steps: Natural = 500
    """Steps before learning starts. Their actions are uniformly random, or with `init_from` the policy's own. Unless
    given, it is a tenth of `steps`, from 500 to 5,000, except for a small task, `init_from` or `critic=`."""
    n_step: Count = 1
    tau: Fraction = 0.01
    critic_hidden: Sizes | None = None
    """The critics' layer sizes. None: the same as `hidden`. If neither is given, they follow the task's size."""
    temperature: Positive = 0.05
    """The starting weight of the entropy. Unless given, it is a tenth of this with `init_from`."""
    learn_temperature: bool = True
    """Adjust the temperature to hold the entropy at `target_entropy`."""
    target_entropy: Real | None = None
    """For actions scaled to [-1, 1]. Unless given, it is -0.5 for each action dimension. None stands for -1 each."""
    entropy_fall: NonNegative = 0.0
    """How far the target falls for each action dimension, between half and nine tenths of the run. The policy then
    learns for the noiseless actions by which it is judged. Unless it or `target_entropy` is given, it is 1.5 in a run
    of over 100k steps, with up to 6 action dimensions and no core, images, sets or goals."""
    actor_every: Count = 2
    """Updates of the critics for each one of the actor."""
    pessimistic: bool | None = True
    """Value an action by the lower of the two critics, and not by their mean. None: only with a plain critic, or while
    most episodes have terminated. Unless given, it is None, except for a small task, a core, images, `init_from` or
    `critic=`."""
    hold_noise: bool | None = None
    """Explore by keeping each draw of the actions' noise for up to 16 steps. None: whenever it is not `pessimistic`."""
    critic_batch_norm: bool = True
    """Put a BatchNorm before each of the critics' nonlinearities, in place of any LayerNorm that the policy has.
    Unless given, it is off where an encoder learns: with images, sets or `encoder=`."""
    critic_layer_norm: bool = False
    """Put LayerNorms in the critics, even if the policy has none, in place of BatchNorms."""
    unit_weights: bool = True
    """Hold each normalised unit's weights at length 1, except in a policy from `init_from`."""


class SoftLosses(NamedTuple):
    """Means over a minibatch. The last two are only of an update in which the actor learns."""

    critic_loss: Tensor
    value: Tensor
    at_edge: Tensor
    actor_loss: Tensor
    entropy: Tensor


def _penalties(settings: SACSettings) -> list[float]:
    return [getattr(settings, name) for name in PENALTIES]


def _target_entropy(settings: SACSettings, actions: int) -> float | None:
    """What the temperature aims at, with this many numbers in an action. None if it is fixed."""
    if not settings.learn_temperature:
        return None
    target = -actions if settings.target_entropy is None else settings.target_entropy
    uniform = actions * math.log(2)  # no distribution over [-1, 1] has more
    if target >= uniform:
        warnings.warn(
            f"No policy can reach target_entropy={target:g}: uniformly random actions have {uniform:.3g}. The "
            "temperature will rise without end, until the reward counts for nothing. Lower it: it is usually negative.",
            stacklevel=1,
        )
    return target


def _fallen(remaining: float) -> float:
    """The share of `entropy_fall` that applies."""
    return min(max((0.5 - remaining) / 0.4, 0.0), 1.0)


class Networks(NamedTuple):
    policy: Policy
    critics: TwinCritics
    targets: TwinCritics
    log_temperature: Tensor


class Optimizers(NamedTuple):
    actor: Optimizer
    critics: Optimizer
    temperature: Optimizer


@dataclass
class UpdateOptions:
    tau: float
    target_entropy: Tensor | None  # a tensor, so that a change needs no new tape
    actor_unit: list[Tensor]  # the matrices whose rows are kept at length 1
    critics_unit: list[Tensor]


def sac_gradient(nets: Networks, batch: Experience, noise: Tensor, actor_learns: bool) -> SoftLosses:
    """Add the gradient of the critics' loss, and of the actor's if it learns.

    `noise` [2, M, D] is behind the fresh actions, at `batch.t` and at `batch.bootstrap_t`.
    """
    (policy, critics, targets, log_temperature), bins, inputs = nets, nets.critics.bins, batch.inputs
    temperature = log_temperature.detach().exp()[0].to(policy.device)
    actions, returns, discounts, noise_t, next_noise = (x.to(policy.device) for x in (*batch[-3:], *noise))
    # Every state comes from a fresh unroll. Only the actor, which did the acting, has a stored one to start from.
    actor_at = features_at(policy, policy.encoder, policy.memory, inputs, batch.state)
    critic_at = critics.reading(policy, inputs)

    # The critics aim at the return plus the soft value of what follows: Q'(s', a') - temperature log p(a').
    with evaluating(policy):
        target_at = targets.reading(policy, inputs)
        next_actions, next_log_probs = _sample_actions(policy, actor_at(batch.bootstrap_t), next_noise)
        next_features = target_at(batch.bootstrap_t)
        next_q = targets.joint_forward(next_features, next_actions, partial(target_at, batch.t), actions)
        soft_returns = returns - discounts * temperature * next_log_probs
        mixture = (critics.shares(next_q)[..., None] * bins.distribution(next_q)).sum(0)
        target = bins.project(mixture, soft_returns, discounts)
    features = critic_at(batch.t)

    # The actor raises the soft value of its own actions: Q(s, a) - temperature log p(a).
    actor_loss = entropy = returns.new_zeros(())
    if actor_learns:
        fresh_actions, log_probs = _sample_actions(policy, actor_at(batch.t), noise_t)
        fresh_q = critics.value(critics(mapped(Tensor.detach, Tensor, features), fresh_actions))
        actor_loss, entropy = (temperature * log_probs - fresh_q).mean(), -log_probs.mean()

    q = critics.joint_forward(features, actions, partial(critic_at, batch.bootstrap_t), next_actions)
    critic_loss = bins.loss(q, target).mean(1).sum()

    critic_loss.backward()
    if actor_learns:
        actor_loss.backward(inputs=[parameter for parameter in policy.parameters() if parameter.requires_grad])
    return SoftLosses(critic_loss, bins.mean(q).mean(), bins.at_edge(target), actor_loss, entropy)


def sac_update(
    nets: Networks, optimizers: Optimizers, options: UpdateOptions, batch: Experience, noise: Tensor, actor_learns: bool
) -> Tensor:
    """Both gradients are taken before either step, so the critics' memory is unrolled once.

    Gives the size of the gradients, and then the values of `SoftLosses`.
    """
    losses = sac_gradient(nets, batch, noise, actor_learns)
    norm = optimizers.critics.step()
    _normalize_rows(options.critics_unit)
    polyak_update(nets.targets, nets.critics, options.tau)
    if actor_learns:
        norm = norm + optimizers.actor.step()
        _normalize_rows(options.actor_unit)
    if actor_learns and options.target_entropy is not None:
        # The temperature falls while the entropy is above its target, and rises while it is below.
        (nets.log_temperature * (losses.entropy.detach() - options.target_entropy)).sum().backward()
        optimizers.temperature.step()
    return torch.stack([norm.to(losses.value), *(losses if actor_learns else losses[:-2])]).detach()


@torch.no_grad()
def _normalize_rows(matrices: list[Tensor]) -> None:
    """Where a layer's output is normalised, its weights would otherwise grow, and so turn ever more slowly."""
    for matrix in matrices:
        matrix.mul_(matrix.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt())


def _sample_actions(policy: Policy, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = policy.decide(features[None])[0].chunk(2, -1)
    return squashed_gaussian(mean, log_std, noise)


class SAC:
    Settings = SACSettings
    uses = ("critic", "optimizer", "curiosity", "demonstrations")
    adjustable = (*RATES, "tau", "temperature", "target_entropy", "updates_per_step", "curiosity_lr", *PENALTIES)

    def __init__(self, settings: SACSettings, context: Context) -> None:
        task, supplies = task_and_supplies(context)
        if not Actions(task.action_space).continuous:
            raise UsageError(
                f"sac needs continuous (Box) actions, but {task.name} has discrete ones, in {task.action_space}. "
                "Use ppo, a2c, es, ars or cem, which take any, or dqn if all of them are discrete."
            )
        self.settings = settings
        self.policy = policy = context.make_policy(squash=True)
        self.loop = OffPolicyLoop("sac", settings, context, policy)
        self.conditioner = self.loop.rewards.conditioner
        layers, bins = settings.for_critic(policy.recurrent), self.loop.rewards.bins
        layers = layers.model_copy(update={"layer_norm": True} if settings.critic_layer_norm else {})
        critics: Critics | UserCritics
        if supplies.critic is None:
            critics = Critics(policy, layers, bins, settings.critic_batch_norm and not settings.critic_layer_norm)
        else:
            critics = UserCritics(policy, layers, bins, supplies.critic)
        self.critics = critics = critics.to(policy.device)
        critics.pessimistic = self._pessimistic()
        self.log_temperature = nn.Parameter(torch.tensor([math.log(settings.temperature)], device=policy.device))
        self.target_entropy = _target_entropy(settings, policy.actions.size)
        self._make_extra_losses, self._penalties = supplies.extra_losses, _penalties(settings)
        self.extra_losses = supplies.extra_losses(policy)

        def unit(layers: Iterable[nn.Module]) -> list[Tensor]:
            mlps = [mlp for mlp in layers if isinstance(mlp, MLP) and settings.unit_weights]
            return [weight for mlp in mlps for weight in mlp.normalised_weights() if weight.requires_grad]

        # Rescaling a trained policy's weights would change what it does.
        units = unit([policy.mlp] if settings.init_from is None else []), unit(critics.twins)
        _normalize_rows([*units[0], *units[1]])
        self.optimizers = Optimizers(
            actor=make_optimizer([policy], settings, epsilon=1e-8, factory=supplies.optimizer),
            critics=make_optimizer([critics], settings, epsilon=1e-8, factory=supplies.optimizer),
            temperature=adam({self.log_temperature: settings.lr}, settings.lr, math.inf, 1e-8),
        )
        self.targets = target_network(critics, policy)
        self.nets = Networks(policy, critics, self.targets, self.log_temperature)
        aim = None if self.target_entropy is None else self.log_temperature.new_full((), self.target_entropy)
        self._options = options = UpdateOptions(settings.tau, aim, *units)
        self.captured = captured(partial(sac_update, self.nets, self.optimizers, options), settings, policy, critics)

    def retune(self) -> None:
        settings = self.settings
        set_rates(self.optimizers.actor, [self.policy], settings)
        set_rates(self.optimizers.critics, [self.critics], settings)
        self.optimizers.temperature.retune({self.log_temperature: settings.lr}, settings.lr, math.inf)
        self._options.tau = settings.tau
        self.target_entropy = _target_entropy(settings, self.policy.actions.size)
        if not settings.learn_temperature:
            self.log_temperature.detach().fill_(math.log(settings.temperature))
        if self._penalties != _penalties(settings):
            self.extra_losses, self._penalties = self._make_extra_losses(self.policy), _penalties(settings)

    @property
    def temperature(self) -> float:
        return math.exp(self.log_temperature.item())

    def step(self, remaining: float) -> Iteration:
        hold_noise = not self._pessimistic() if self.settings.hold_noise is None else self.settings.hold_noise
        collected, rate = (
            self.loop.collect(remaining, hold_noise=hold_noise),
            scheduled(self.settings.lr_schedule, remaining),
        )
        self.critics.pessimistic, actor_rate = self._pessimistic(), rate * self.loop.policy_share
        for optimizer, share in zip(self.optimizers, (actor_rate, rate, actor_rate)):
            optimizer.discard()
            optimizer.schedule(share)
        if self._options.target_entropy is not None and self.target_entropy is not None:
            fall = self.settings.entropy_fall * self.policy.actions.size * _fallen(remaining)
            self._options.target_entropy.fill_(self.target_entropy - fall)
        results, extras, singly = list[Any](), list[dict[str, float]](), bool(self.extra_losses)
        with learning(self.policy, self.critics), self.captured.trusting():
            for numbers, *stacked, windows in self.loop.samples(collected.updates, self.policy.actions.size, singly):
                actor_learns = [(number % self.settings.actor_every == 0 and actor_rate > 0,) for number in numbers]
                for extra in self.extra_losses:
                    if actor_rate > 0 and numbers[0] % (self.settings.actor_every * extra.every) == 0:
                        extras.append(extra.backward(self.loop.replay.observed(windows), weight=float(extra.every)))
                results += self.captured.over(tuple(stacked), actor_learns)
        reports = read(results, SoftLosses._fields) + extras
        latest = {"temperature": self.temperature, "lr": self.optimizers.actor.lr * rate}
        if self.settings.pessimistic is None:
            latest["pessimistic"] = float(self.critics.pessimistic)
        return self.loop.finish(collected, reports, self.value, **latest)

    def _pessimistic(self) -> bool:
        """Pessimism pays where a mistake ends the episode. Elsewhere it only keeps the policy from trying things.

        A plain critic always needs it, because nothing else bounds its overestimates.
        """
        if self.settings.pessimistic is not None:
            return self.settings.pessimistic
        return self.critics.bins.size == 1 or self.loop.mostly_terminates

    def value(self, first: Inputs) -> float:
        """The critics' value of the greedy action, in the environment's units. It includes the entropy's worth."""
        policy, critics = self.policy, self.critics
        with evaluating(policy), evaluating(critics):
            action = policy.head.mode(policy.outputs(first, policy.initial_state(1)))[0]
            features = critics.reading(policy, first)(np.zeros(1, np.int64))
            return self.loop.rewards.in_own_units(critics.value(critics(features, action)).item())

    def _optimizers(self) -> dict[str, Any]:
        return dict(zip(("actor_optimizer", "critic_optimizer", "temperature_optimizer"), self.optimizers))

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
        self.critics.pessimistic = self._pessimistic()
        load_weights(self.critics, state["critics"])
        load_weights(self.targets, state["targets"])
        if self.settings.learn_temperature:  # a fixed one is the setting's, which may have been edited
            self.log_temperature.detach().fill_(state["log_temperature"])

    def close(self) -> None:
        self.loop.close()
