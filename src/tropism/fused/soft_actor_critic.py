"""The twin of SAC's update. Where a second thread pays, each takes one of the twin critics."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from tropism.errors import DivergenceError
from tropism.fused.adam import FlatAdam
from tropism.fused.flat import Shared
from tropism.fused.memory import FusedMemory, scattered
from tropism.fused.mlp import FusedMLP
from tropism.fused.penalties import PenaltiesTwin
from tropism.fused.policy import FusedPolicy
from tropism.kernels import soft_actor_critic as kernels
from tropism.kernels.adam import follow
from tropism.kernels.layers import with_running_statistics
from tropism.kernels.soft_actor_critic import REPORT_SIZE, STAGES, Learning, Nets, Part, Steps, Turn, Work
from tropism.nets.heads import LOG_STD_RANGE
from tropism.threads import Pair

if TYPE_CHECKING:
    from tropism.learners.off_policy.critics import Critics
    from tropism.learners.off_policy.loop import Minibatch
    from tropism.policy import Policy


class SoftActorCriticTwin:
    def __init__(
        self, policy: "Policy", critics: "Critics", targets: "Critics", optimizers: list[object], both: Pair
    ) -> None:
        """`optimizers` are the actor's, the critics' and the temperature's."""
        self._optimizers = [optimizer for optimizer in optimizers if isinstance(optimizer, FlatAdam)]
        acting, leading, _ = (optimizer.memory for optimizer in self._optimizers)
        self._leading, self._trailing, self._both = leading, Shared(targets.parameters()), both
        self._actor, self._actor_then = FusedPolicy(policy, acting), FusedMLP(policy.mlp, acting)
        self._memory = FusedMemory(critics.memory, leading)
        self._target_memory = FusedMemory(targets.memory, self._trailing)
        self._critics = [FusedMLP(twin, leading) for twin in critics.twins]
        self._targets = [FusedMLP(twin, self._trailing) for twin in targets.twins]
        self._module, self._size = critics, policy.actions.size

    def penalties(self, matrices: Sequence[Tensor]) -> PenaltiesTwin:
        """For use after `gradient`, whose unroll of the actor it reads."""
        return PenaltiesTwin(self._actor.memory, self._optimizers[0].memory, matrices)

    def _room(self, rows: int) -> tuple[Nets, Work]:
        bins, joined = self._module.bins, rows * self._module.batch_norm
        one, other, first, second = (mlp.net(rows + joined) for mlp in (*self._critics, *self._targets))
        nets = Nets(
            actors=(self._actor.mlp.net(rows), self._actor_then.net(rows)),
            critics=(one, other),
            judges=(with_running_statistics(one), with_running_statistics(other)),
            targets=(first, second),
            log_std_range=LOG_STD_RANGE,
            reach=bins.reach,
            pessimistic=self._module.pessimistic,
            joined=joined,
            to_memories=(self._actor.memory.core is not None, self._memory.core is not None),
        )
        return nets, kernels.make_work(rows, self._size, bins.size)

    def updates(
        self,
        batch: "Minibatch",
        noise: np.ndarray,
        actor_learns: list[bool],
        rates: tuple[float, float],
        tau: float,
        target_entropy: float | None,
    ) -> list[list[float]]:
        """Without a core: take K whole updates, given noise [K, 2, M, D]. Gives the values of `SoftLosses` for each.

        `rates` are the shares of their learning rates that the actor and the critics have.
        """
        inputs = batch.windows.inputs
        x = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        seen = x.take(batch.now, 0), x.take(batch.then, 0)
        steps = Steps(seen, seen, seen, batch.actions, batch.returns, batch.discounts, noise)
        (nets, work), reports = self._room(noise.shape[2]), np.zeros((len(noise), 2, REPORT_SIZE))
        actor, critics, temperature = self._optimizers
        if not self._both.parallel:
            aim = math.nan if target_entropy is None else float(target_entropy)
            learning = Learning(
                actor=Part(actor.adam, rates[0], actor.unit),
                critics=Part(critics.adam, rates[1], critics.unit),
                temperature=temperature.adam,
                target_entropy=aim,
                targets=self._trailing.weights,
                tau=float(tau),
            )
            stages = np.array([kernels.stage_address(stage) for stage in STAGES])
            norm = kernels.update_many(stages, nets, steps, work, learning, np.array(actor_learns), reports)
            DivergenceError.unless_finite(norm)
            return reports.sum(1).tolist()

        def step_critics() -> None:
            critics.step(rates[1])
            self.follow(tau)

        def step_actor(turn: Turn) -> None:
            kernels.improve(nets, steps, work, turn, 0)
            actor.step(rates[0])
            if target_entropy is not None:
                temperature.gradient[0] = turn.report[0, kernels.ENTROPY] - target_entropy
                temperature.step(rates[0])

        for update, learns in enumerate(actor_learns):  # as `update_many` does
            turn = Turn(update, math.exp(temperature.weights[0]), learns, reports[update])
            self._criticise(nets, steps, work, turn)
            if learns:
                self._both(step_critics, partial(step_actor, turn))
            else:
                step_critics()
        return reports.sum(1).tolist()

    def _criticise(self, nets: Nets, steps: Steps, work: Work, turn: Turn) -> None:
        """All the stages but the last."""
        for stage in STAGES[:-1]:
            first, second = (partial(stage, nets, steps, work, turn, half) for half in range(2))
            if stage is kernels.sample and not turn.actor_learns:  # only the next actions are needed
                second()
            else:
                self._both(first, second)

    def gradient(self, batch: "Minibatch", noise: np.ndarray, temperature: float, actor_learns: bool) -> list[float]:
        """Add the gradients of one update, through any cores, and give the values of `SoftLosses`."""
        inputs, now, then = batch.windows.inputs, batch.now, batch.then
        x = self._actor.observer.vector(inputs.obs, inputs.starts.size)
        blank = np.zeros((inputs.starts.shape[1], self._memory.module.state_size), np.float32)
        (actor_sees, _), ((critics_see, _), (targets_see, _)) = self._both(
            partial(self._actor.memory.forward, x, inputs, batch.windows.state),
            lambda: [memory.forward(x, inputs, blank) for memory in (self._memory, self._target_memory)],
        )
        for_actor, for_critics, for_targets = (
            (seen.take(now, 0), seen.take(then, 0)) for seen in (actor_sees, critics_see, targets_see)
        )
        taken = batch.actions, batch.returns, batch.discounts
        steps = Steps(for_actor, for_critics, for_targets, *taken, noise[None])
        (nets, work), turn = self._room(len(now)), Turn(0, temperature, actor_learns, np.zeros((2, REPORT_SIZE)))
        self._criticise(nets, steps, work, turn)

        def critics() -> None:
            if self._memory.core is not None:
                one, other = (critic.d_inputs(len(now)) for critic in self._critics)
                self._memory.backward(scattered(one + other, now, len(x)))

        def actor() -> None:
            kernels.improve(nets, steps, work, turn, 0)
            if actor_learns and self._actor.memory.core is not None:
                self._actor.memory.backward(scattered(self._actor.mlp.d_inputs(len(now)), now, len(x)))

        self._both(critics, actor)
        return turn.report.sum(0).tolist()

    def follow(self, tau: float) -> None:
        follow(self._trailing.weights, self._leading.weights, tau)
