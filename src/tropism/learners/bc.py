"""Behaviour cloning (Pomerleau 1991): supervised learning of the actions in demonstrations.

It never steps the environment, which serves only for evaluation. `steps` counts the demonstration steps learnt from.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tropism.errors import DivergenceError, UsageError
from tropism.experience.demonstrations import as_replay, as_rollouts
from tropism.experience.replay import Replay
from tropism.experience.windows import Windows
from tropism.fused import FusedObserver
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OptimizerSettings
from tropism.learners.optimizers import RATES, Optimizer, learning, make_optimizer, set_rates
from tropism.learners.protocol import Context, Iteration, task_and_supplies
from tropism.maths.distributions import categorical
from tropism.maths.schedules import scheduled
from tropism.nets.encoder import evaluating
from tropism.policy import Inputs, Policy
from tropism.seeding import stream
from tropism.settings.demonstrations import DemonstrationSettings
from tropism.settings.fields import Count, Fraction, Positive, Sizes
from tropism.settings.policy import Activation

_UPDATES = 32  # in an iteration
_HELD_UNTIL = 0.5  # of the run is left. From then on it learns from every episode
_JUDGED_STEPS = 2048  # of the held-out episodes, for each report
_LEAST_DEVIATION = 0.1  # so that a learner that goes on from the policy still explores


class BCSettings(DemonstrationSettings, OptimizerSettings):
    steps: Count = 1_000_000
    """Demonstration steps to learn from, counting each as often as it is drawn."""
    hidden: Sizes = (128, 128)
    activation: Activation = "relu"
    action_input: bool = False
    """Give a recurrent policy its previous action. A clone that has it tends to learn only to repeat it."""
    lr: Positive = 3e-3
    max_grad_norm: Positive | None = 1.0
    minibatch_size: Count = 256
    """Steps in a minibatch. A recurrent policy takes them in whole episodes, at least one."""
    held_out: Fraction = 0.1
    """The share of the episodes kept back for the first half of the run, to give `held_out_loss`."""


class Demonstrated(NamedTuple):
    """A minibatch, [T, N]."""

    inputs: Inputs
    state: Any  # before the first step
    actions: Any
    share: Any  # each step's share of the mean: 0 for padding


def cloning_loss(policy: Policy, steps: Demonstrated) -> tuple[Tensor, Tensor, Tensor]:
    """The choices' cross-entropy plus the means' squared error. Then the log deviations, and the fitting ones."""
    actions, share = (torch.as_tensor(x, device=policy.device) for x in (steps.actions, steps.share))
    space, params = policy.actions, policy.outputs(steps.inputs, steps.state)
    mean, log_std = params[..., space.logits :].unflatten(-1, (2, space.dimensions)).unbind(-2)
    errors = ((mean - actions[..., space.choices :]).square() * share[..., None]).sum((0, 1))
    loss = errors.mean() if space.dimensions else params.new_zeros(())
    if space.choices:
        log_probs, _ = categorical(params[..., : space.logits], space.groups, actions[..., : space.choices])
        loss = loss - (log_probs * share).sum()
    return loss, log_std, 0.5 * (errors.detach() + _LEAST_DEVIATION**2).log()


def cloning_update(policy: Policy, optimizer: Optimizer, free_deviations: Tensor | None, steps: Demonstrated) -> Tensor:
    """Free deviations are simply set. Those that the user's network gives have a loss of their own.

    Gives the loss, and the gradient's norm.
    """
    loss, log_std, fitting = cloning_loss(policy, steps)
    if free_deviations is not None or not policy.actions.dimensions:
        loss.backward()
    else:
        misfit = (log_std - fitting).square().mean(-1) * steps.share.to(policy.device)
        (loss + 0.01 * misfit.sum()).backward()
    if free_deviations is not None:
        free_deviations.detach().copy_(fitting)
    return torch.stack([loss, optimizer.step()])


class BC:
    Settings = BCSettings
    uses = ("optimizer", "demonstrations")
    adjustable = RATES

    def __init__(self, settings: BCSettings, context: Context) -> None:
        task, supplies = task_and_supplies(context)
        if supplies.demonstrations is None:
            raise UsageError("bc learns from demonstrations=: a Minari dataset, a recording or a list of episodes.")
        self.settings, self.policy, self._rng = settings, context.make_policy(), context.rng
        self.optimizer = make_optimizer([self.policy], settings, epsilon=1e-8, factory=supplies.optimizer)
        free_deviations = dict(self.policy.named_parameters()).get("head.log_std")
        update = partial(cloning_update, self.policy, self.optimizer, free_deviations)
        self.captured = captured(update, settings, self.policy)
        self._observer = FusedObserver(self.policy.observer)

        episodes = as_rollouts(supplies.demonstrations, self.policy, task, with_rewards=False)
        episodes = [episodes[number] for number in stream(settings.seed, "held out").permutation(len(episodes))]
        kept_back = min(math.ceil(settings.held_out * len(episodes)), len(episodes) - 1)
        for episode in episodes:
            self.policy.update_statistics(episode)
        self._training, self._held_out = as_replay(episodes[kept_back:], self.policy), None
        self._all, self._has_learnt_all = self._training, not kept_back
        self._held_out_loss: float | None = None
        if kept_back:
            self._all = as_replay(episodes, self.policy)
            self._held_out = self._draw(as_replay(episodes[:kept_back], self.policy), _JUDGED_STEPS)

    def retune(self) -> None:
        set_rates(self.optimizer, [self.policy], self.settings)

    def step(self, remaining: float) -> Iteration:
        settings, steps = self.settings, 0
        losses: list[float] = []
        self.optimizer.discard()
        self._has_learnt_all |= remaining <= _HELD_UNTIL
        source, left = (self._all, remaining) if self._has_learnt_all else (self._training, remaining - _HELD_UNTIL)
        # Each half has a schedule of its own, or the episodes that come late would be learnt at a rate near 0.
        rate = scheduled(settings.lr_schedule, left if self._held_out is None else min(left / _HELD_UNTIL, 1))
        self.optimizer.schedule(rate)
        most = math.inf if settings.minutes or settings.schedule_stages else max(round(left * settings.steps), 1)
        with learning(self.policy), self.captured.trusting():
            while len(losses) < _UPDATES and steps < most:
                windows = self._draw(source, settings.minibatch_size)
                loss, norm = self.captured(self._steps(windows)).tolist()
                DivergenceError.unless_finite(norm)
                steps += int(np.count_nonzero(windows.trained))
                losses.append(loss)
        metrics = {"loss": float(np.mean(losses)), "lr": self.optimizer.lr * rate}
        if self._held_out is not None and not self._has_learnt_all:
            with evaluating(self.policy):
                self._held_out_loss = cloning_loss(self.policy, self._steps(self._held_out))[0].item()
        if self._held_out_loss is not None:
            metrics["held_out_loss"] = self._held_out_loss
        return Iteration(steps, [], metrics)

    def _draw(self, replay: Replay, steps: int) -> Windows:
        if not self.policy.recurrent:
            return replay.transitions(self._rng, steps, lookahead=1)
        return replay.sequences(self._rng, max(1, round(steps / replay.mean_episode_length)), None, burn_in=0)

    def _steps(self, windows: Windows) -> Demonstrated:
        windows = windows.padded() if self.policy.recurrent else windows
        inputs = windows.inputs.select(np.s_[:-1])
        inputs = inputs._replace(obs=self._observer.prepared(inputs.obs))
        share = windows.trained / np.float32(np.count_nonzero(windows.trained))
        return Demonstrated(inputs, windows.state, windows.inputs.last_action[1:], share)

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state(),
            "episodes": self._training.checksum(),
            "held_out": (self._held_out_loss, self._has_learnt_all),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._training.refuse_other(state["episodes"])
        self.optimizer.restore(state["optimizer"])
        self._held_out_loss, self._has_learnt_all = state["held_out"][0], state["held_out"][1] or self._has_learnt_all
