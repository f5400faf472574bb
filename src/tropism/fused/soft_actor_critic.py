"""The twin of SAC's gradient. The critics' loss and the actor's take a thread each."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tropism.fused.adam import FlatAdam
from tropism.fused.flat import Shared
from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.policy import FusedPolicy
from tropism.kernels import squashed
from tropism.kernels.adam import follow
from tropism.nets.heads import LOG_STD_RANGE
from tropism.threads import Pair

if TYPE_CHECKING:
    from tropism.learners.off_policy.critics import Critics
    from tropism.learners.off_policy.loop import Minibatch
    from tropism.policy import Policy


def _twins(critics: "Critics", shared: Shared) -> list[FusedMLP]:
    return [FusedMLP(twin, shared) for twin in critics.twins]


class SoftActorCriticTwin:
    def __init__(
        self,
        policy: "Policy",
        critics: "Critics",
        targets: "Critics",
        actor_optimizer: object,
        critic_optimizer: object,
        both: Pair,
    ) -> None:
        assert isinstance(actor_optimizer, FlatAdam) and isinstance(critic_optimizer, FlatAdam)
        self._leading, self._trailing, self.both = critic_optimizer.memory, Shared(targets.parameters()), both
        self._actor = FusedPolicy(policy, actor_optimizer.memory)
        self._memory, self._twins = FusedMemory(critics.memory, self._leading), _twins(critics, self._leading)
        self._target_memory = FusedMemory(targets.memory, self._trailing)
        self._target_twins = _twins(targets, self._trailing)
        # The same weights again with workspaces of their own, for the other thread.
        self._next_actor, self._judges = FusedMLP(policy.mlp, actor_optimizer.memory), _twins(critics, self._leading)

    def gradient(self, batch: "Minibatch", noise: np.ndarray, temperature: float) -> tuple[float, float, float, float]:
        """Add both gradients, and give the values of `Losses`."""
        inputs = batch.windows.inputs
        x = actor_sees = critics_see = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        blank = np.zeros((inputs.starts.shape[1], self._memory.module.state_size), np.float32)
        if self._actor.memory.core is not None:
            (actor_sees, _), (critics_see, _) = self.both(
                partial(self._actor.memory.forward, x, inputs, batch.windows.state),
                partial(self._memory.forward, x, inputs, blank),
            )
        seen = critics_see.take(batch.now, 0)
        (critic_loss, value), (actor_loss, entropy) = self.both(
            partial(self._critic_loss, batch, noise[1], temperature, x, actor_sees, seen),
            partial(self._actor_loss, batch, noise[0], temperature, actor_sees, seen),
        )
        return critic_loss, actor_loss, entropy, value

    def _critic_loss(
        self,
        batch: "Minibatch",
        noise: np.ndarray,
        temperature: float,
        x: np.ndarray,
        actor_sees: np.ndarray,
        seen: np.ndarray,
    ) -> tuple[float, float]:
        outputs = self._next_actor.forward(actor_sees.take(batch.then, 0))
        next_actions, next_log_probs = squashed.sample(outputs, LOG_STD_RANGE, noise)
        blank = np.zeros((len(batch.windows.state), self._memory.module.state_size), np.float32)
        targets_see, _ = self._target_memory.forward(x, batch.windows.inputs, blank)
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
        self, batch: "Minibatch", noise: np.ndarray, temperature: float, actor_sees: np.ndarray, seen: np.ndarray
    ) -> tuple[float, float]:
        actor, count = self._actor, len(seen)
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
        follow(self._trailing.weights, self._leading.weights, tau)


def _scattered(values: np.ndarray, rows: np.ndarray, total: int) -> np.ndarray:
    """`values` at `rows` of an otherwise zero matrix."""
    matrix = np.zeros((total, values.shape[1]), np.float32)
    matrix[rows] = values
    return matrix
