"""The twin of PPO's and A2C's values and gradient. The actor and the critic take a thread each."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numba import typeof

from tropism.fused.adam import FlatAdam
from tropism.fused.ahead import Ahead
from tropism.fused.layers import layers_of
from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.policy import FusedPolicy
from tropism.fused.relay import Relay
from tropism.kernels import relay, surrogate
from tropism.kernels.player import NO_MASK
from tropism.kernels.rehearsal import rehearse
from tropism.kernels.surrogate import Loss, Samples
from tropism.nets.memory import Inputs
from tropism.spaces import MASK
from tropism.threads import Pair, worth_a_partner

if TYPE_CHECKING:
    from tropism.learners.on_policy.critic import Critic
    from tropism.learners.on_policy.settings import OnPolicySettings
    from tropism.learners.on_policy.targets import Targets
    from tropism.policy import Policy


class _Flattened(NamedTuple):
    """Targets as kernels read them, with time and environment merged into rows."""

    targets: "Targets"
    x: np.ndarray  # the normalised observations
    samples: Samples


class _Sequences(NamedTuple):
    """Whole columns of a rollout."""

    x: np.ndarray
    inputs: Inputs
    samples: Samples
    rows: np.ndarray  # of the samples, time-major
    loss: Loss


class ActorCriticTwin:
    def __init__(
        self, policy: "Policy", critic: "Critic", optimizer: object, settings: "OnPolicySettings", both: Pair
    ) -> None:
        assert isinstance(optimizer, FlatAdam)
        shared = optimizer.memory
        self.recurrent, self.settings, self._both = policy.recurrent, settings, both
        self.actor = FusedPolicy(policy, shared)
        self.memory, self.mlp = FusedMemory(critic.memory, shared), FusedMLP(critic.mlp, shared)
        self._d_log_std = shared.gradient_of(policy.head.parameters())
        self._latest: _Flattened | None = None
        self._relay: Relay | None = None
        self._learning = False
        self._critic, self._partner = critic, ThreadPoolExecutor(1, "tropism")  # its thread starts when first used
        rehearsal = partial(rehearse, [layers_of(policy.mlp), layers_of(critic.mlp)], typeof(optimizer.adam))
        self._ahead = Ahead(surrogate.feed_forward, rehearsal, 1 if self.recurrent else settings.threads)
        self._tile = surrogate.tile_for(
            max(len(shared.weights_of(mlp.parameters())) for mlp in (policy.mlp, critic.mlp))
        )

    def values(self, inputs: Inputs, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._ahead.wait()
        x = self.actor.observer.vector(inputs.obs, inputs.starts.size)
        remembered, state = self.memory.forward(x, inputs, state)
        return self.mlp.forward(remembered).reshape(*inputs.starts.shape, -1).copy(), state

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Surrounds the calls of `gradient`, between which a second thread may be kept waiting."""
        self._learning = True
        try:
            yield
        finally:
            self._learning = False
            self._end_relay()

    def gradient(self, targets: "Targets", chosen: np.ndarray, clip: float) -> list[float]:
        """Add the gradient of the surrogate clipped at `clip`, and give the values of `Losses`."""
        if self._latest is None or self._latest.targets is not targets:
            self._end_relay()
            self._latest = self._flatten(targets)
        _, x, samples = self._latest
        settings, rollout, rows, count = self.settings, targets.rollout, chosen, len(chosen)
        if self.recurrent:
            steps, size = rollout.live.shape
            rows = (np.arange(steps)[:, None] * size + chosen).ravel()
            count = int(np.count_nonzero(samples.live[rows])) or 1
        loss = Loss(clip, settings.entropy_weight, settings.value_weight, settings.value_loss == "huber", 1 / count)
        if self.recurrent:
            sequences = _Sequences(x[rows], rollout.inputs.select(np.s_[:-1, chosen]), samples, rows, loss)
            actor = partial(self._unroll_actor, sequences, rollout.states[0, chosen])
            critic = partial(self._unroll_critic, sequences, targets.critic_state[chosen])
        elif not self._both.parallel:
            self._relay = self._relay or self._begin_relay(x, samples, loss, count)
            return self._relay.gradient(rows, clip).tolist()
        else:
            actor = partial(self._tiles, self.actor.mlp, x, samples, rows, loss)
            critic = partial(self._tiles, self.mlp, x, samples, rows, loss)
        return np.add(*self._both(actor, critic)).tolist()

    def close(self) -> None:
        self._end_relay()
        self._partner.shutdown()

    def _begin_relay(self, x: np.ndarray, samples: Samples, loss: Loss, minibatch_size: int) -> Relay:
        actor, critic = (mlp.net(min(self._tile, len(x))) for mlp in (self.actor.mlp, self.mlp))
        address, rows = relay.gradient_address(surrogate.feed_forward), np.empty(len(x), np.int64)
        signals = np.zeros(relay.SIGNALS, np.int64)
        reports = np.zeros(surrogate.REPORT_SIZE), np.zeros(surrogate.REPORT_SIZE)
        fixed = actor, critic, self.actor.head, self._d_log_std, x, samples, self._tile, loss
        job = relay.Job(address, *fixed, signals, rows, reports)
        has_more = self._learning and minibatch_size < len(x)
        shares = has_more and relay.CAN_WATCH and worth_a_partner(self.settings.threads, minibatch_size, self._critic)
        return Relay(job, self._partner if shares else None)

    def _end_relay(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None

    def _flatten(self, targets: "Targets") -> _Flattened:
        rollout = targets.rollout
        rows, obs = rollout.live.size, rollout.obs
        samples = Samples(
            obs[MASK].reshape(rows, -1) if MASK in obs else NO_MASK,
            rollout.actions.reshape(rows, -1),
            rollout.log_probs.reshape(rows),
            targets.advantages.reshape(rows),
            targets.returns.reshape(rows, -1),
            rollout.live.reshape(rows),
        )
        return _Flattened(targets, self.actor.observer.vector(obs, rows), samples)

    def _tiles(self, mlp: FusedMLP, x: np.ndarray, samples: Samples, rows: np.ndarray, loss: Loss) -> np.ndarray:
        net, report = mlp.net(min(self._tile, len(x))), np.zeros(surrogate.REPORT_SIZE)
        is_actor = mlp is self.actor.mlp
        surrogate.feed_forward(
            net, is_actor, self.actor.head, self._d_log_std, x, samples, rows, self._tile, loss, report
        )
        return report

    def _unroll_actor(self, sequences: _Sequences, state: np.ndarray) -> np.ndarray:
        (x, inputs, samples, rows, loss), actor, report = sequences, self.actor, np.zeros(surrogate.REPORT_SIZE)
        outputs = actor.mlp.forward(actor.memory.forward(x, inputs, state)[0])
        d = np.empty_like(outputs)
        surrogate.policy_loss(actor.head, outputs, samples, rows, loss, d, self._d_log_std, report)
        actor.backward(d)
        return report

    def _unroll_critic(self, sequences: _Sequences, state: np.ndarray) -> np.ndarray:
        (x, inputs, samples, rows, loss), report = sequences, np.zeros(surrogate.REPORT_SIZE)
        values = self.mlp.forward(self.memory.forward(x, inputs, state)[0])
        d = np.empty_like(values)
        surrogate.value_loss(values, samples, rows, loss, d, report)
        self.memory.backward(self.mlp.backward(d, to_input=True))
        return report
