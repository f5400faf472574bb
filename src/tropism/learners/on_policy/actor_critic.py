"""The steps that PPO and A2C are made of: collect a rollout, estimate its advantages, and take a loss's gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tropism.errors import UsageError
from tropism.experience.teams import rounded_up
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.anchor import Anchor
from tropism.learners.on_policy.critic import Valuer, make_critic
from tropism.learners.on_policy.loss import ActorCriticLoss, Losses, Objective
from tropism.learners.on_policy.update import Report, Targets, Update, read
from tropism.learners.optimizers import RATES, learning, make_optimizer, set_rates
from tropism.learners.protocol import BONUS_WEIGHTS, Context, task_and_supplies
from tropism.maths.arrays import as_float32, copied
from tropism.maths.returns import RewardScale, advantages, explained_variance, standardize
from tropism.maths.rewards import Conditioner
from tropism.maths.schedules import actor_lr_scale
from tropism.nets.encoder import evaluating
from tropism.nets.weights import load_weights, weights_of
from tropism.policy import Inputs
from tropism.rollout import Ends, GpuRollout, Rollout
from tropism.threads import ThreadPair, worth_a_thread

_WARM_UP_STEPS = 16


class Rewards(NamedTuple):
    """What a rollout is learned from, [T, B]."""

    extrinsic: np.ndarray  # the environment's, scaled
    intrinsic: np.ndarray | None  # curiosity's bonus
    metrics: dict[str, float]


class ActorCritic:
    """A learner but for its `step`."""

    uses = ("critic", "optimizer", "curiosity")
    adjustable = (*RATES, "entropy_weight", "value_weight", "gae_lambda", "clip", "target_kl", *BONUS_WEIGHTS)

    def __init__(self, settings: OnPolicySettings, context: Context, minibatch_size: int) -> None:
        task, supplies = task_and_supplies(context)
        self.settings, self.bonus = settings, supplies.bonus
        self.policy = policy = context.make_policy()
        self.critic = critic = make_critic(
            policy, settings, supplies.critic, supplies.team.world_size if supplies.team else 0
        )
        self._is_mixed = self.bonus is not None and critic.streams == 1  # one value, of the reward and the bonus
        policy.eval()
        critic.eval()
        self.optimizer = make_optimizer([policy, critic], settings, epsilon=1e-5, factory=supplies.optimizer)

        self._both = ThreadPair(worth_a_thread(settings.threads, minibatch_size, critic))
        self._loss = ActorCriticLoss(policy, critic, settings)
        self.update = Update(self._loss, self.optimizer, self._both, settings)
        self.captured = self.update.captured
        self._valuer = Valuer(policy, critic, settings)
        self._graph = captured(self._estimate, settings, policy, critic, warn=False)

        self.collector = supplies.collector(task, policy, settings)
        self._anchor = Anchor(policy, settings.anchor_average) if settings.anchor_weight else None
        is_plain = not (self.bonus or self._anchor or policy.recurrent or critic.state_size or supplies.team)
        self._collect = getattr(self.collector, "collect_in_place" if is_plain else "collect")
        self._reward_scale = RewardScale(self.collector.size, settings.gamma)
        self.conditioner = Conditioner(settings.gamma, on_policy=True)
        self._critic_state = np.zeros((self.collector.size, critic.state_size), np.float32)
        self._steps = 0  # that have been learnt from
        self._caution = 1.0  # less for a rollout with no crash, soon after one that had one

    def retune(self) -> None:
        set_rates(self.optimizer, [self.policy, self.critic], self.settings)
        self._loss.retune(self.settings)

    def collect(self) -> Rollout:
        self.optimizer.discard()
        with self._valuer.keeping_features():
            rollout = self._collect(self.settings.rollout_steps)
        # A new policy hardly heeds what it sees, so its first update can have the statistics that later ones will.
        self._statistics_moved = self.policy.observer.lacks_statistics and self.settings.init_from is None
        if self._statistics_moved:
            self.policy.update_statistics(rollout)
            self._valuer.forget_features()
            with evaluating(self.policy):
                params = self.policy.outputs(rollout.inputs.select(np.s_[:-1]), rollout.states[0])
                actions = torch.as_tensor(rollout.actions, device=params.device)
                log_probs = self.policy.head.log_prob_and_entropy(params, actions)[0]
                torch.as_tensor(rollout.log_probs).copy_(log_probs)
        return rollout

    def rewards(self, rollout: Rollout, remaining: float) -> Rewards:
        """Scale the rewards and score any bonus. Call it once for each rollout, since both learn from it."""
        if self._anchor:
            self._anchor.follow(remaining)
        # With no weight the reward must not even train the critic, whose encoder the policy may share.
        extrinsic = rollout.rewards * (self.settings.extrinsic_weight > 0)
        if self.settings.normalize_reward and self.settings.extrinsic_weight:
            # Among rivals, a cost's true size decides how often it is worth risking.
            if not self.settings.is_competitive and self.conditioner.observe(rollout, 1 - remaining):
                self._reward_scale = RewardScale(self.collector.size, self.settings.gamma)
            extrinsic = self.conditioner(extrinsic) * rollout.live
            self._reward_scale.update(extrinsic, rollout.starts)
            extrinsic = self._reward_scale(extrinsic)
        if self.bonus is None:
            return Rewards(extrinsic, None, {})
        transitions = rollout.transitions()
        intrinsic = self.bonus.observe(transitions)
        metrics = self.bonus.update(transitions) | rollout.reward_metrics(intrinsic)
        if self._is_mixed:
            weights = self.settings.extrinsic_weight, self.settings.intrinsic_weight
            return Rewards((weights[0] * extrinsic + weights[1] * intrinsic) / sum(weights), None, metrics)
        return Rewards(extrinsic, intrinsic, metrics)

    def estimate(self, rollout: Rollout, rewards: Rewards) -> Targets:
        """Advantages for the actor and returns for the critic, as the present critic sees them."""
        settings, estimate = self.settings, self._graph if isinstance(rollout, GpuRollout) else self._estimate
        advantage, returns, predicted, next_state = estimate(rollout, rewards)
        if settings.normalize_advantages:
            crashes = self.conditioner.catastrophes
            weight = crashes.weight_of(advantage[rollout.counted])
            advantage = standardize(advantage, rollout.counted) * weight
            self._caution = weight if crashes.are_rare_in(rollout.steps) else 1.0
        if self._anchor:
            advantage -= settings.anchor_weight * self._anchor.log_ratios(rollout)
        next_state = self._critic_state if next_state is None else next_state
        return Targets(rollout, as_float32(advantage), returns, predicted, self._critic_state, next_state)

    def _estimate(self, rollout: Rollout, rewards: Rewards) -> tuple[Any, ...]:
        """The advantages, the returns, the values, and any state of the critic's after the rollout."""
        settings, ends, lam = self.settings, rollout.ends, self.settings.gae_lambda
        values, following, next_state = self._valuer(rollout, self._critic_state)
        predicted, returns = values[:-1], copied(values[:-1])

        live = None if rollout.lengths is None else rollout.live
        extrinsic = advantages(rewards.extrinsic, predicted[..., 0], following[..., 0], ends, settings.gamma, lam, live)
        returns[..., 0] += extrinsic
        advantage = extrinsic * (1.0 if self._is_mixed else settings.extrinsic_weight)
        if rewards.intrinsic is not None:  # the bonus has a value and a discount of its own
            if settings.hide_death:  # the next episode simply follows
                following, ends = values[1:], Ends(np.zeros_like(rollout.live), np.zeros_like(rollout.live))
            gamma = settings.intrinsic_gamma
            intrinsic = advantages(rewards.intrinsic, predicted[..., 1], following[..., 1], ends, gamma, lam)
            returns[..., 1] += intrinsic
            advantage += settings.intrinsic_weight * intrinsic
        return advantage, returns, predicted, next_state if next_state.size else None

    def warm_up(self, rollout: Rollout, rewards: Rewards, objective: Objective) -> None:
        """Until a trained policy learns at its full rate, give the fresh critic some steps of its own on a rollout."""
        if not rollout.steps or self._policy_share >= 1:
            return
        for _ in range(_WARM_UP_STEPS):
            targets = self.estimate(rollout, rewards)
            with self.learning(rate=1.0, policy_share=0):
                read(self.update(targets, [self.units(rollout)], objective))

    @property
    def _policy_share(self) -> float:
        return actor_lr_scale(self._steps, self.settings.critic_warmup)

    def units(self, rollout: Rollout) -> Any:
        """What minibatches are made of: whole columns for a recurrent policy, and otherwise steps, as t * B + b."""
        if self.policy.recurrent:
            return np.arange(self.collector.size)
        if isinstance(rollout, GpuRollout):
            return torch.arange(rollout.steps, device=self.policy.device)
        steps = np.flatnonzero(rollout.live)
        return steps if rollout.lengths is None else self._to_few_sizes(steps)

    def _to_few_sizes(self, steps: np.ndarray) -> np.ndarray:
        """A game's rollouts vary in their steps. A few are repeated, so that few tapes serve them all."""
        more = self._whole_size(len(steps)) - len(steps)
        return np.concatenate([steps, steps[np.linspace(0, len(steps) - 1, more, dtype=np.int64)]])

    def _whole_size(self, steps: int) -> int:
        return rounded_up(steps)

    @contextmanager
    def learning(self, rate: float, policy_share: float | None = None) -> Iterator[None]:
        """Surrounds an iteration's gradient steps, which have a share `rate` of the learning rate.

        In `critic_warmup` the policy then keeps only a share of how far it moved, which works with any optimiser. So it
        does between rare crashes, since Adam and the clip would let any small gain move it as far as a crash does.
        """
        self._valuer.forget_features()
        self.optimizer.schedule(rate)
        share = self._policy_share * self._caution if policy_share is None else policy_share
        before = {weights: weights.detach().clone() for weights in self.policy.acting_weights()} if share < 1 else {}
        with learning(self.policy, self.critic), self.captured.trusting():
            yield
        with torch.no_grad():
            for parameter, start in before.items():
                parameter.copy_(start.lerp(parameter, share))

    def finish(self, targets: Targets) -> None:
        """Only now do the observation statistics move, so that the update saw what acting saw."""
        if not self._statistics_moved:
            self.policy.update_statistics(targets.rollout)
        if self._anchor:
            self._anchor.settle()
        self._critic_state = targets.next_critic_state
        self._steps += targets.rollout.steps

    def metrics(self, rewards: Rewards, targets: Targets, reports: list[Report]) -> dict[str, float]:
        if not reports:  # every environment spent the rollout resetting
            return rewards.metrics
        stream, live = 0 if self.settings.extrinsic_weight else -1, targets.rollout.counted
        values, returns = targets.values[..., stream][live], targets.returns[..., stream][live]
        critic = {"value": values.mean(), "explained_variance": explained_variance(values, returns)}
        losses = read(reports)
        means = {name: sum(column) / len(losses) for name, column in zip(Losses._fields, zip(*losses))}
        last_norm = next((each.grad_norm for each in reversed(losses) if each.grad_norm), 0.0)
        return means | {"grad_norm": last_norm} | rewards.metrics | critic | targets.rollout.reward_rate()

    def value(self, first: Inputs) -> float:
        """The critic's value of an episode's first inputs, [1, 1], in the environment's units but for any offset."""
        if self._is_mixed:
            raise UsageError("The network's one value includes the bonus, so there is no value of the reward alone.")
        state = np.zeros((1, self.critic.state_size), np.float32)
        unit = float(self._reward_scale(np.ones(()))) if self.settings.normalize_reward else 1.0
        return float(self._valuer.in_pytorch(first, state)[0][0, 0, 0]) / unit

    def state(self) -> dict[str, Any]:
        return {
            "critic": weights_of(self.critic),
            "critic_state": self._critic_state,
            "optimizer": self.optimizer.state(),
            "collector": self.collector.state(),
            "reward_scale": self._reward_scale.state(),
            "conditioner": self.conditioner.state(),
            "steps": self._steps,
        } | ({"anchor": self._anchor.state()} if self._anchor else {})

    def restore(self, state: dict[str, Any]) -> None:
        load_weights(self.critic, state["critic"])
        self._critic_state = state["critic_state"]
        self.optimizer.restore(state["optimizer"])
        self.collector.restore(state["collector"])
        self._reward_scale.restore(state["reward_scale"])
        self.conditioner.restore(state["conditioner"])
        self._steps = state["steps"]
        if self._anchor:
            self._anchor.restore(state.get("anchor"))

    def close(self) -> None:
        self._both.close()
        self.collector.close()
