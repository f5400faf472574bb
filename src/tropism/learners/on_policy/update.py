"""A gradient step on a minibatch: from a tape, or else by autograd, on a thread each for the actor and the critic."""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism import randomness
from tropism.capture.trees import leaves, mapped
from tropism.devices import is_gpu, upload
from tropism.errors import DivergenceError
from tropism.fused import FusedObserver
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.loss import ActorCriticLoss, Losses, Objective, Steps
from tropism.learners.optimizers import Optimizer
from tropism.nets.encoder import frozen
from tropism.policy import Inputs, Policy
from tropism.rollout import Rollout
from tropism.spaces import Obs
from tropism.threads import ThreadPair


class Targets(NamedTuple):
    """What an update learns from."""

    rollout: Rollout
    advantages: np.ndarray  # float32 [T, B]
    returns: np.ndarray  # float32 [T, B, streams]
    values: np.ndarray  # the same shape: what the critic expected
    critic_state: np.ndarray  # [B, S], before the rollout
    next_critic_state: np.ndarray  # after it

    def steps(self, chosen: np.ndarray, policy: Policy) -> Steps:
        """Whole columns for a recurrent policy, and otherwise single steps, numbered t * B + b."""
        rollout, device = self.rollout, policy.device
        steps, size = rollout.live.shape
        columns = chosen % size
        rows = np.arange(steps)[:, None] * size + columns if policy.recurrent else chosen[None]

        def take(field: np.ndarray) -> np.ndarray:
            return field.reshape(-1, *field.shape[2:]).take(rows, 0)

        obs, live = {path: take(leaf) for path, leaf in rollout.obs.items()}, take(rollout.live)
        seen = rollout.inputs
        inputs = Inputs(obs, take(seen.starts), take(seen.last_action), take(seen.last_reward)).tensors(device)
        fields = [take(field) for field in (rollout.actions, rollout.log_probs, self.advantages, self.returns)]
        share = live / np.float32(np.count_nonzero(live) or 1)
        fields += [share, rollout.states[0, columns], self.critic_state[columns]]
        return Steps(inputs, *(torch.as_tensor(field, device=device) for field in fields))

    def every_step(self, obs: Obs) -> Steps:
        """As arrays [T, B], with `obs` for the rollout's own. Its `share` is whether a step is live."""
        rollout = self.rollout
        inputs = rollout.inputs.select(np.s_[:-1])._replace(obs=obs)
        fields: Any = rollout.actions, rollout.log_probs, self.advantages, self.returns, rollout.live
        return Steps._make([inputs, *fields, rollout.states[0], self.critic_state])


class Update:
    def __init__(
        self, loss: ActorCriticLoss, optimizer: Optimizer, both: ThreadPair, settings: OnPolicySettings
    ) -> None:
        policy, critic = loss.policy, loss.critic
        self._loss, self._optimizer, self._both, self._observer = loss, optimizer, both, FusedObserver(policy.observer)
        critic_reads = _tensors(critic) | (_tensors(policy.encoder) if critic.shares_encoder else set())
        self._separable = both.parallel and policy.device.type == "cpu" and not critic_reads & _tensors(policy)
        self._separable &= not (
            frozen(policy) or frozen(critic) or policy.value_size or randomness.hides_draws(policy, critic)
        )
        self.apart = False
        self._rollout: list[Steps] = []  # all of its steps, in tensors that last
        self._lasting: dict[tuple, Steps] = {}  # those tensors, for each shape that trimming has given the leaves
        self._targets: Targets | None = None  # that they hold
        self.captured = captured(partial(_update, loss, optimizer, self._rollout), settings, policy, critic)

    def __call__(
        self, targets: Targets, minibatches: list[np.ndarray], objective: Objective, steps: bool = True
    ) -> list[Losses]:
        """For each list of a rollout's units in turn, add the gradient, and unless told not to take a step."""
        losses = []
        for _, alike in groupby(minibatches, len):
            if self.captured.refusal:
                for chosen in alike:
                    losses.append(self._by_autograd(targets.steps(chosen, self._loss.policy), objective, steps))
                continue
            if targets is not self._targets:
                self._load(targets)
            stacked = np.array([*alike])
            reports = self.captured.over((stacked,), [(objective, steps)] * len(stacked))
            losses += [Losses(*report.tolist()) for report in reports]
        DivergenceError.unless_finite(sum(each.grad_norm for each in losses))
        return losses

    def step(self) -> float:
        return DivergenceError.unless_finite(float(self._optimizer.step()))

    def _load(self, targets: Targets) -> None:
        if is_gpu(device := self._loss.policy.device):
            return self._load_on_gpu(targets, device)
        steps, self._targets = targets.every_step(self._observer.prepared(targets.rollout.obs)), targets
        shapes = tuple((path, leaf.shape) for path, leaf in steps.inputs.obs.items())
        if shapes not in self._lasting:
            self._lasting[shapes] = mapped(lambda field: torch.from_numpy(field.copy()), np.ndarray, steps)
        if not self._rollout or self._rollout[0] is not self._lasting[shapes]:
            self._rollout[:] = [self._lasting[shapes]]
            self._arrays = [tensor.numpy() for tensor in leaves(self._rollout)]
        for array, field in zip(self._arrays, leaves(steps)):
            array[...] = field

    def _load_on_gpu(self, targets: Targets, gpu: torch.device) -> None:
        """Observations stay raw, so frames stay bytes."""
        inputs, self._targets = targets.rollout.inputs_on(gpu), targets
        steps = targets.every_step({})._replace(inputs=inputs.select(np.s_[:-1]), actions=inputs.last_action[1:])
        steps = mapped(partial(upload, device=gpu), np.ndarray, steps)
        if not self._rollout or [*self._rollout[0].inputs.obs] != [*inputs.obs]:  # masks may begin at any time
            self._rollout[:] = [mapped(torch.empty_like, Tensor, steps)]
        for lasting, field in zip(leaves(self._rollout), leaves(steps)):
            lasting.copy_(field)

    def _by_autograd(self, minibatch: Steps, objective: Objective, steps: bool) -> Losses:
        if self.apart:
            report = torch.cat(self._both(partial(self._actor, minibatch, objective), partial(self._critic, minibatch)))
        else:
            draws = randomness.calls()
            report = self._loss.backward(minibatch, objective)
            # Two threads would draw dropout's random numbers in no fixed order.
            self.apart = self._separable and torch.get_num_threads() == 1 and randomness.calls() == draws
        return Losses._make([*report.tolist(), self.step() if steps else 0.0])

    def _actor(self, steps: Steps, objective: Objective) -> Tensor:
        loss, report = self._loss.of_actor(steps, self._loss.policy(steps.inputs, steps.state).params, objective)
        loss.backward()
        return report

    def _critic(self, steps: Steps) -> Tensor:
        torch.get_num_threads()  # makes a new thread adopt the run's count before its first matrix product
        loss, report = self._loss.of_critic(steps, None)
        loss.backward()
        return report


def _minibatch(every_step: Steps, chosen: Tensor, recurrent: bool) -> Steps:
    """From `Targets.every_step`, what `Targets.steps` gives."""
    *fields, live, state, critic_state = every_step
    if recurrent:
        *fields, live = mapped(lambda field: field.index_select(1, chosen), Tensor, [*fields, live])
        return Steps._make([*fields, live / live.sum().clamp(min=1), state[chosen], critic_state[chosen]])
    fields = mapped(lambda field: field.flatten(0, 1)[None, chosen], Tensor, fields)
    no_state = torch.zeros(len(chosen), 0, device=chosen.device)
    share = torch.full((1, len(chosen)), 1 / len(chosen), device=chosen.device)
    return Steps._make([*fields, share, no_state, no_state])


def _update(
    loss: ActorCriticLoss, optimizer: Optimizer, rollout: list[Steps], chosen: Tensor, objective: Objective, steps: bool
) -> Tensor:
    report = loss.backward(_minibatch(rollout[0], chosen, loss.policy.recurrent), objective)
    return torch.cat([report, (optimizer.step() if steps else torch.zeros((), device=report.device))[None]])


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}
