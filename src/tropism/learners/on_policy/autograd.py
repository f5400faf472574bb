"""The actor-critic loss as PyTorch computes it: the definition, for any module on any device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism.experience.rollout import Rollout
from tropism.learners.on_policy.critic import Critic
from tropism.learners.on_policy.settings import OnPolicySettings
from tropism.maths.losses import approximate_kl, clipped_surrogate, value_loss
from tropism.nets.encoder import evaluating, frozen
from tropism.policy import Inputs, Policy
from tropism.threads import Pair


class Targets(NamedTuple):
    """What an update learns from."""

    rollout: Rollout
    critic_state: np.ndarray  # [B, S], before the rollout
    advantages: np.ndarray  # float32 [T, B]
    returns: np.ndarray  # float32 [T, B, streams]


class _Minibatch(NamedTuple):
    inputs: Inputs
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor
    share: Tensor  # each step's share of the mean: 0 where it only reset its environment
    state: Tensor
    critic_state: Tensor


class AutogradLoss:
    """If `parallel`, the actor and the critic take a thread each, once they are known not to affect one another."""

    def __init__(self, policy: Policy, critic: Critic, settings: OnPolicySettings, parallel: bool = False) -> None:
        self.policy, self.critic, self.settings = policy, critic, settings
        critic_reads = _tensors(critic) | (_tensors(policy.encoder) if critic.encoder is None else set())
        self._separable = parallel and policy.device.type == "cpu" and not critic_reads & _tensors(policy)
        self._separable &= not (frozen(policy) or frozen(critic))
        self._apart, self._both = False, Pair(self._separable)

    def values(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The critic's values [T, B, streams], and its state after them."""
        policy, inputs = self.policy, inputs.tensors(self.policy.device)
        with evaluating(policy), evaluating(self.critic):
            features = policy.encode(inputs) if self.critic.encoder is None else None
            values, after = self.critic(policy.observer, inputs, features, torch.as_tensor(state, device=policy.device))
        return values.cpu().numpy(), after.cpu().numpy()

    def load(self, targets: Targets) -> None:
        self.targets = targets

    def backward(self, chosen: np.ndarray, clip: float) -> np.ndarray:
        """Add the loss's gradient on a minibatch: whole columns for a recurrent policy, and otherwise single steps,
        numbered t * B + b. Returns the means of the policy loss, entropy, KL, clipped fraction and value loss.
        """
        batch = self._minibatch(chosen)
        if self._apart:
            return np.concatenate(self._both(lambda: self._actor_alone(batch, clip), lambda: self._critic_alone(batch)))
        generator = torch.get_rng_state()
        params, features, _ = self.policy(batch.inputs, batch.state)
        actor_loss, actor_report = self._actor_loss(batch, params, clip)
        critic_loss, critic_report = self._critic_loss(batch, features)
        (actor_loss + critic_loss).backward()
        if self._separable:  # two threads would draw dropout's random numbers in no fixed order
            self._apart = torch.get_num_threads() == 1 and torch.equal(generator, torch.get_rng_state())
        return np.concatenate([actor_report, critic_report])

    def _actor_loss(self, batch: _Minibatch, params: Tensor, clip: float) -> tuple[Tensor, np.ndarray]:
        log_probs, entropy = self.policy.head.log_prob_and_entropy(params, batch.actions)
        log_ratio = log_probs - batch.log_probs
        surrogate = clipped_surrogate(log_ratio, batch.advantages, clip)
        loss = ((surrogate - self.settings.entropy_weight * entropy) * batch.share).sum()
        with torch.no_grad():
            terms = torch.stack([surrogate, entropy, approximate_kl(log_ratio), log_ratio.expm1().abs() > clip])
            return loss, (terms * batch.share).sum((1, 2)).cpu().numpy()

    def _critic_loss(self, batch: _Minibatch, features: Tensor | None) -> tuple[Tensor, np.ndarray]:
        values, _ = self.critic(self.policy.observer, batch.inputs, features, batch.critic_state)
        loss = (value_loss(values - batch.returns, self.settings.value_loss == "huber").sum(-1) * batch.share).sum()
        return self.settings.value_weight * loss, np.array([loss.item()])

    def _actor_alone(self, batch: _Minibatch, clip: float) -> np.ndarray:
        loss, report = self._actor_loss(batch, self.policy(batch.inputs, batch.state).params, clip)
        loss.backward()
        return report

    def _critic_alone(self, batch: _Minibatch) -> np.ndarray:
        torch.get_num_threads()  # makes a new thread adopt the run's count before its first matrix product
        features = self.policy.encode(batch.inputs) if self.critic.encoder is None else None
        loss, report = self._critic_loss(batch, features)
        loss.backward()
        return report

    def _minibatch(self, chosen: np.ndarray) -> _Minibatch:
        (rollout, critic_state, advantages, returns), device = self.targets, self.policy.device
        steps, size = rollout.live.shape
        columns = chosen % size
        rows = np.arange(steps)[:, None] * size + columns if self.policy.recurrent else chosen[None]

        def take(field: np.ndarray) -> np.ndarray:
            return field.reshape(-1, *field.shape[2:]).take(rows, 0)

        obs, live = {path: take(leaf) for path, leaf in rollout.obs.items()}, take(rollout.live)
        inputs = Inputs(obs, *map(take, rollout.inputs[1:])).tensors(device)
        fields = [take(field) for field in (rollout.actions, rollout.log_probs, advantages, returns)]
        fields += [live / np.float32(np.count_nonzero(live) or 1), rollout.states[0, columns], critic_state[columns]]
        return _Minibatch(inputs, *(torch.as_tensor(field, device=device) for field in fields))

    def close(self) -> None:
        self._both.close()


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}
