"""The parts that PPO and A2C are assembled from."""

from itertools import pairwise
from typing import Any

import numpy as np

from tropism.experience.collector import Collector
from tropism.experience.rollout import Rollout
from tropism.kernels.surrogate import REPORTED
from tropism.learners.on_policy.autograd import AutogradLoss, Targets
from tropism.learners.on_policy.critic import Critic
from tropism.learners.on_policy.fused import FusedLoss
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.learners.optimizers import make_optimizer
from tropism.learners.protocol import Context, Iteration
from tropism.maths.returns import Ends, RewardScale, advantages, explained_variance, standardize
from tropism.nets.encoder import set_training
from tropism.policy.actors import fusable
from tropism.threads import worth_a_thread

_ROWS_AT_ONCE = 1024  # when only values are wanted


class ActorCritic:
    """An iteration is `collect`, `estimate`, any number of `loss.backward` and `optimizer.step`, then `finish`."""

    def __init__(self, settings: OnPolicySettings, context: Context, minibatch_size: int) -> None:
        self.settings, self.bonus = settings, context.bonus
        self.policy = policy = context.make_policy()
        self.critic = Critic(policy, settings, 1 if self.bonus is None else 2, context.critic).to(policy.device)
        rates = settings.lr, settings.core_lr, settings.max_grad_norm
        self.optimizer = make_optimizer([policy, self.critic], *rates, epsilon=1e-5, factory=context.optimizer)
        self.fused = settings.fused and fusable(policy) and context.critic is None and context.optimizer is None
        parallel = worth_a_thread(settings.threads, minibatch_size, self.critic)
        self.loss = (FusedLoss if self.fused else AutogradLoss)(policy, self.critic, settings, parallel)
        self.collector = Collector(context.task, policy, settings.num_envs, settings.seed, settings.fused)
        self._reward_scale = RewardScale(self.collector.size, settings.gamma)
        self._critic_state = np.zeros((self.collector.size, self.critic.memory.state_size), np.float32)

    def collect(self) -> Rollout:
        """Gather a rollout, and work out the rewards that it will be learned from."""
        settings = self.settings
        rollout = self.collector.collect(settings.rollout_steps)
        self._metrics: dict[str, float] = {}
        # With no weight the reward must not even train the critic, whose encoder the policy may share.
        self._rewards = rollout.rewards * (settings.extrinsic_weight > 0)
        if settings.normalize_reward:
            self._reward_scale.update(self._rewards, rollout.starts)
            self._rewards = self._reward_scale(self._rewards)
        if self.bonus is not None:
            transitions = rollout.transitions()
            self._bonuses = self.bonus.observe(transitions)
            self._metrics = self.bonus.update(transitions)
            self._metrics["intrinsic_reward"] = float(self._bonuses.sum() / max(rollout.steps, 1))
            self._metrics["extrinsic_reward"] = float(rollout.rewards.sum() / max(rollout.steps, 1))
        self.optimizer.discard()
        if not self.fused:
            set_training(self.policy, self.critic)
        return rollout

    def estimate(self, rollout: Rollout) -> None:
        """Give the loss its advantages and returns, as the present critic sees them."""
        settings = self.settings
        values, next_values = self._values(rollout)
        streams = [(self._rewards, next_values[..., 0], rollout.ends, settings.gamma)]
        if self.bonus is not None and settings.hide_death:  # the next episode simply follows
            never = np.zeros_like(rollout.live)
            streams.append((self._bonuses, values[1:, :, 1], Ends(never, never), settings.intrinsic_gamma))
        elif self.bonus is not None:
            streams.append((self._bonuses, next_values[..., 1], rollout.ends, settings.intrinsic_gamma))
        returns, advantage = values[:-1].copy(), np.zeros(rollout.live.shape)
        weights = settings.extrinsic_weight, settings.intrinsic_weight
        for k, (rewards, following, ends, gamma) in enumerate(streams):
            estimate = advantages(rewards, values[:-1, :, k], following, ends, gamma, settings.gae_lambda)
            returns[..., k] += estimate
            advantage += weights[k] * estimate
        if settings.normalize_advantages:
            advantage = standardize(advantage, rollout.live)
        if "explained_variance" not in self._metrics and rollout.steps:
            k = len(streams) - 1 if settings.extrinsic_weight == 0 else 0
            predicted, found = values[:-1, :, k][rollout.live], returns[..., k][rollout.live]
            self._metrics |= {
                "value": float(predicted.mean()),
                "explained_variance": explained_variance(predicted, found),
            }
        self.loss.load(Targets(rollout, self._critic_state, advantage.astype(np.float32), returns))

    def _values(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """The value of each input [T + 1, B, streams], and of what truly followed each step [T, B, streams]."""
        (steps, size), state = rollout.live.shape, self._critic_state
        timed_out = rollout.ends.truncated & rollout.live
        cuts = {*range(0, steps, max(1, _ROWS_AT_ONCE // size)), steps + 1}
        if state.size:  # pause where its state is needed: at time limits, before the reset, and at the end
            cuts |= {*(timed_out.any(1).nonzero()[0] + 1).tolist(), steps}
        values = np.empty((steps + 1, size, self.critic.streams), np.float32)
        after = np.empty((steps + 1, *state.shape), np.float32)
        for start, stop in pairwise(sorted(cuts)):
            values[start:stop], state = self.loss.values(rollout.inputs.select(slice(start, stop)), state)
            after[stop - 1] = state
        self._next_critic_state = after[steps - 1].copy()
        next_values = values[1:].copy()
        if timed_out.any():
            final = rollout.final_inputs().select((None, timed_out[rollout.ended]))
            next_values[timed_out] = self.loss.values(final, after[:-1][timed_out])[0][0]
        return values, next_values

    def units(self, rollout: Rollout) -> np.ndarray:
        """What minibatches are made of: whole columns for a recurrent policy, and otherwise live steps."""
        return np.arange(self.collector.size) if self.policy.recurrent else np.flatnonzero(rollout.live)

    def finish(self, rollout: Rollout, reports: list[np.ndarray], **metrics: float) -> Iteration:
        """Only now do the observation statistics move, so that the update saw what acting saw."""
        if self.policy.training:
            self.policy.eval()
        self.policy.observer.update(rollout.live_obs())
        self._critic_state = self._next_critic_state
        if reports:
            metrics |= dict(zip(REPORTED, (sum(reports[1:], reports[0]) / len(reports)).tolist()))
        return Iteration(rollout.steps, rollout.episodes, metrics | self._metrics)

    def state(self) -> dict[str, Any]:
        return {
            "critic": dict(self.critic.state_dict()),
            "critic_state": self._critic_state,
            "optimizer": self.optimizer.state(),
            "collector": self.collector.state(),
            "reward_scale": self._reward_scale.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.critic.load_state_dict(state["critic"])
        self._critic_state = state["critic_state"]
        self.optimizer.restore(state["optimizer"])
        self.collector.restore(state["collector"])
        self._reward_scale.restore(state["reward_scale"])

    def close(self) -> None:
        self.loss.close()
        self.collector.close()
