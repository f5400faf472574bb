"""The twin of SAC's update. Where a second thread pays, the critics' loss and the actor's take one each."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tropism.errors import DivergenceError
from tropism.fused.adam import FlatAdam
from tropism.fused.flat import Shared
from tropism.fused.memory import FusedMemory
from tropism.fused.mlp import FusedMLP
from tropism.fused.policy import FusedPolicy
from tropism.kernels import soft_actor_critic as kernels
from tropism.kernels.adam import follow
from tropism.kernels.soft_actor_critic import REPORT_SIZE, Learning, Nets, Steps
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
        self, policy: "Policy", critics: "Critics", targets: "Critics", optimizers: list[object], both: Pair
    ) -> None:
        """`optimizers` are the actor's, the critics' and the temperature's."""
        self._optimizers = [optimizer for optimizer in optimizers if isinstance(optimizer, FlatAdam)]
        acting, self._leading, _ = (optimizer.memory for optimizer in self._optimizers)
        self._trailing, self._both, self._actor = Shared(targets.parameters()), both, FusedPolicy(policy, acting)
        self._memory = FusedMemory(critics.memory, self._leading)
        self._target_memory = FusedMemory(targets.memory, self._trailing)
        self._targets = _twins(targets, self._trailing)
        self._for_actor = self._for_critics = self._actor.mlp, *_twins(critics, self._leading)
        if both.parallel:  # the same weights again, with workspaces for the other thread
            self._for_critics = FusedMLP(policy.mlp, acting), *_twins(critics, self._leading)

    def _nets(self, rows: int) -> tuple[Nets, Nets]:
        """For the critics' loss, and for the actor's."""
        first, second = (target.net(rows) for target in self._targets)
        roles = (self._for_critics, True, self._memory), (self._for_actor, self._both.parallel, self._actor.memory)
        for_critics, for_actor = (
            Nets(
                actor.net(rows),
                (one.net(rows), other.net(rows)),
                (first, second),
                LOG_STD_RANGE,
                changed,
                memory.core is not None,
            )
            for (actor, one, other), changed, memory in roles
        )
        return for_critics, for_actor

    def updates(
        self, batch: "Minibatch", noise: np.ndarray, rate: float, tau: float, target_entropy: float | None
    ) -> np.ndarray:
        """Without a core: take K whole updates, given noise [K, 2, M, D]. Gives the values of `SoftLosses` for each."""
        inputs = batch.windows.inputs
        x = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        now, then = x.take(batch.now, 0), x.take(batch.then, 0)
        steps = Steps(now, then, now, then, batch.actions, batch.returns, batch.discounts, noise)
        nets, reports = self._nets(noise.shape[2]), np.empty((len(noise), REPORT_SIZE))
        actor, critics, temperature = self._optimizers
        if not self._both.parallel:
            aim = math.nan if target_entropy is None else float(target_entropy)
            learning = Learning(actor.adam, critics.adam, temperature.adam, self._trailing.weights, tau, aim, rate)
            addresses = (
                kernels.gradient_address(kernels.critic_gradient),
                kernels.gradient_address(kernels.actor_gradient),
            )
            DivergenceError.unless_finite(kernels.update_many(addresses, nets, steps, learning, reports))
            return reports

        def step_critics() -> None:
            critics.step(rate)
            self.follow(tau)

        for update, report in enumerate(reports):  # as `update_many` does
            given = steps, update, math.exp(temperature.weights[0]), report
            self._both(
                partial(kernels.critic_gradient, nets[0], *given), partial(kernels.actor_gradient, nets[1], *given)
            )
            self._both(step_critics, partial(actor.step, rate))
            if target_entropy is not None:
                temperature.gradient[0] = report[kernels.ENTROPY] - target_entropy
                temperature.step(rate)
        return reports

    def gradient(self, batch: "Minibatch", noise: np.ndarray, temperature: float) -> list[float]:
        """Add both gradients of one update, through any cores, and give the values of `SoftLosses`."""
        inputs, now, then = batch.windows.inputs, batch.now, batch.then
        x = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        blank = np.zeros((inputs.starts.shape[1], self._memory.module.state_size), np.float32)
        (actor_sees, _), (critics_see, _) = self._both(
            partial(self._actor.memory.forward, x, inputs, batch.windows.state),
            partial(self._memory.forward, x, inputs, blank),
        )
        seen = actor_sees.take(now, 0), actor_sees.take(then, 0), critics_see.take(now, 0)
        steps = Steps(*seen, seen[2], batch.actions, batch.returns, batch.discounts, noise[None])
        (for_critics, for_actor), report = self._nets(len(now)), np.empty(REPORT_SIZE)

        def critics() -> None:
            targets_then = self._target_memory.forward(x, inputs, blank)[0].take(then, 0)
            kernels.critic_gradient(for_critics, steps._replace(targets_then=targets_then), 0, temperature, report)
            if for_critics.to_inputs:
                _, one, other = self._for_critics
                self._memory.backward(_scattered(one.d_inputs(len(now)) + other.d_inputs(len(now)), now, len(x)))

        def actor() -> None:
            kernels.actor_gradient(for_actor, steps, 0, temperature, report)
            if for_actor.to_inputs:
                self._actor.memory.backward(_scattered(self._actor.mlp.d_inputs(len(now)), now, len(x)))

        self._both(critics, actor)
        return report.tolist()

    def follow(self, tau: float) -> None:
        follow(self._trailing.weights, self._leading.weights, tau)


def _scattered(values: np.ndarray, rows: np.ndarray, total: int) -> np.ndarray:
    """`values` at `rows` of an otherwise zero matrix."""
    matrix = np.zeros((total, values.shape[1]), np.float32)
    matrix[rows] = values
    return matrix
