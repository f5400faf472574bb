"""SAC's `AutogradLoss` by kernels, for the built-in networks on a CPU. The two losses take a thread each."""

from functools import partial
from typing import cast

import numpy as np

from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.kernels import squashed
from tropism.kernels.adam import follow
from tropism.learners.off_policy.autograd import Minibatch
from tropism.learners.off_policy.critics import Critics
from tropism.nets.flat import flat_weights
from tropism.nets.heads import LOG_STD_RANGE
from tropism.nets.mlp import MLP
from tropism.policy import Policy
from tropism.policy.actors import FusedPolicy
from tropism.threads import Pair


def _twins(critics: Critics) -> list[FusedMLP]:
    return [FusedMLP(cast(MLP, twin)) for twin in critics.twins]


class FusedLoss:
    def __init__(self, policy: Policy, critics: Critics, targets: Critics, parallel: bool) -> None:
        self._weights, self._target_weights = (flat_weights(x.parameters()).numpy() for x in (critics, targets))
        self._actor, self._twins, self._target_twins = FusedPolicy(policy), _twins(critics), _twins(targets)
        self._memory, self._target_memory = FusedMemory(critics.memory), FusedMemory(targets.memory)
        # The same weights again with workspaces of their own, for the other thread.
        self._next_actor, self._judges = FusedMLP(cast(MLP, policy.mlp)), _twins(critics)
        self.both = Pair(parallel)

    def backward(self, batch: Minibatch, temperature: float) -> tuple[float, ...]:
        inputs = batch.windows.inputs
        x = actor_sees = critics_see = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        self._blank = np.zeros((inputs.starts.shape[1], self._memory.module.state_size), np.float32)
        if self._actor.memory.core is not None:
            (actor_sees, _), (critics_see, _) = self.both(
                partial(self._actor.memory.forward, x, inputs, batch.windows.state),
                partial(self._memory.forward, x, inputs, self._blank),
            )
        seen = critics_see.take(batch.now, 0)
        (critic_loss, value), (actor_loss, entropy) = self.both(
            partial(self._critic_loss, batch, temperature, x, actor_sees, seen),
            partial(self._actor_loss, batch, temperature, actor_sees, seen),
        )
        return critic_loss, actor_loss, entropy, value

    def _critic_loss(
        self, batch: Minibatch, temperature: float, x: np.ndarray, actor_sees: np.ndarray, seen: np.ndarray
    ) -> tuple[float, float]:
        outputs = self._next_actor.forward(actor_sees.take(batch.then, 0))
        next_actions, next_log_probs = squashed.sample(outputs, LOG_STD_RANGE, batch.noise[1])
        targets_see, _ = self._target_memory.forward(x, batch.windows.inputs, self._blank)
        following = np.concatenate([targets_see.take(batch.then, 0), next_actions], 1)
        first, second = (twin.forward(following)[:, 0] for twin in self._target_twins)
        target = batch.returns + batch.discounts * (np.minimum(first, second) - temperature * next_log_probs)

        taken, recurrent = np.concatenate([seen, batch.actions], 1), self._memory.core is not None
        loss, value, d_seen = 0.0, 0.0, []
        for twin in self._twins:
            values = twin.forward(taken)[:, 0]
            error = values - target
            loss, value = loss + 0.5 * float(error @ error), value + 0.5 * float(values.sum())
            d_seen.append(twin.backward((error / len(error)).reshape(-1, 1), to_input=recurrent))
        if recurrent:
            self._memory.backward(_scattered(d_seen[0] + d_seen[1], batch.now, len(x)))
        return loss / len(target), value / len(target)

    def _actor_loss(
        self, batch: Minibatch, temperature: float, actor_sees: np.ndarray, seen: np.ndarray
    ) -> tuple[float, float]:
        actor, count, noise = self._actor, len(seen), batch.noise[0]
        outputs = actor.mlp.forward(actor_sees.take(batch.now, 0))
        actions, log_probs = squashed.sample(outputs, LOG_STD_RANGE, noise)
        proposed = np.concatenate([seen, actions], 1)
        first, second = (judge.forward(proposed) for judge in self._judges)
        value, entropy = float(np.minimum(first, second).sum()) / count, -float(log_probs.sum()) / count

        d_actions = np.zeros_like(actions)
        for judge, lower in zip(self._judges, (first <= second, first > second)):
            d_proposed = judge.backward(lower * np.float32(-1 / count), to_weights=False, to_input=True)
            d_actions += d_proposed[:, seen.shape[1] :]
        d = squashed.through_sample(outputs, LOG_STD_RANGE, noise, actions, d_actions, temperature / count)
        d = actor.mlp.backward(d, to_input=actor.memory.core is not None)
        if actor.memory.core is not None:
            actor.memory.backward(_scattered(d, batch.now, len(actor_sees)))
        return -temperature * entropy - value, entropy

    def follow(self, tau: float) -> None:
        follow(self._target_weights, self._weights, tau)


def _scattered(values: np.ndarray, rows: np.ndarray, total: int) -> np.ndarray:
    """`values` at `rows` of an otherwise zero matrix."""
    matrix = np.zeros((total, values.shape[1]), np.float32)
    matrix[rows] = values
    return matrix
