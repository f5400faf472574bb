"""A gradient step on a minibatch: from a tape, or else by autograd, on a thread each for the actor and the critic."""

from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tropism import randomness
from tropism.capture import in_tiles
from tropism.capture.trees import leaves, mapped
from tropism.devices import downloaded, is_gpu, upload
from tropism.errors import DivergenceError
from tropism.fused import FusedObserver
from tropism.learners.compiling import captured
from tropism.learners.gradient_settings import OnPolicySettings
from tropism.learners.on_policy.loss import ActorCriticLoss, Losses, Objective, Steps
from tropism.learners.optimizers import Optimizer
from tropism.nets.encoder import frozen
from tropism.policy import Inputs, Policy
from tropism.rollout import GpuRollout, Rollout
from tropism.spaces import Obs
from tropism.threads import ThreadPair

_TILE = 32  # steps

Report = Any
"""The values of `Losses`, as an array or as a tensor that a GPU may still be working out."""


def read(reports: list[Report]) -> list[Losses]:
    losses = [*map(Losses._make, np.array(downloaded(reports)).tolist())]
    DivergenceError.unless_finite(sum(each.grad_norm for each in losses))
    return losses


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
        self, targets: Targets, minibatches: list[Any], objective: Objective, steps: bool = True
    ) -> list[Report]:
        """For each list of a rollout's units in turn, add the gradient, and unless told not to take a step."""
        reports: list[Report] = []
        is_on_gpu = isinstance(targets.rollout, GpuRollout)
        for _, alike in groupby(minibatches, len):
            if self.captured.refusal and not is_on_gpu:
                for chosen in alike:
                    reports.append(self._by_autograd(targets.steps(chosen, self._loss.policy), objective, steps))
                continue
            if targets is not self._targets:
                self._load(targets)
            if is_on_gpu:
                reports += [self.captured(chosen, objective, steps) for chosen in alike]
            else:
                stacked = np.array([*alike])
                reports += self.captured.over((stacked,), [(objective, steps)] * len(stacked))
        return reports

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
        seen = inputs.select(np.s_[:-1])
        seen = seen._replace(obs=self._loss.policy.observer.with_normalized(seen.obs, seen.starts.shape))
        steps = targets.every_step({})._replace(inputs=seen, actions=inputs.last_action[1:])
        steps = mapped(partial(upload, device=gpu), np.ndarray, steps)
        if not self._rollout or [*self._rollout[0].inputs.obs] != [*seen.obs]:  # masks may begin at any time
            self._rollout[:] = [mapped(torch.empty_like, Tensor, steps)]
        torch._foreach_copy_([*leaves(self._rollout)], [*leaves(steps)])

    def _by_autograd(self, minibatch: Steps, objective: Objective, steps: bool) -> Report:
        if self.apart:
            report = torch.cat(self._both(partial(self._actor, minibatch, objective), partial(self._critic, minibatch)))
        else:
            draws = randomness.calls()
            report = self._loss.backward(minibatch, objective)
            # Two threads would draw dropout's random numbers in no fixed order.
            self.apart = self._separable and torch.get_num_threads() == 1 and randomness.calls() == draws
        return np.array([*report.tolist(), self.step() if steps else 0.0])

    def _actor(self, steps: Steps, objective: Objective) -> Tensor:
        loss, report = self._loss.of_actor(steps, self._loss.policy(steps.inputs, steps.state).params, objective)
        loss.backward()
        return report

    def _critic(self, steps: Steps) -> Tensor:
        torch.get_num_threads()  # makes a new thread adopt the run's count before its first matrix product
        loss, report = self._loss.of_critic(steps, None)
        loss.backward()
        return report


def _minibatch(every_step: Steps, chosen: Tensor, recurrent: bool, size: int) -> Steps:
    """From `Targets.every_step`, what `Targets.steps` gives. They may be a part of a minibatch of `size` steps."""
    *fields, live, state, critic_state = every_step
    if recurrent:
        *fields, live = mapped(lambda field: field.index_select(1, chosen), Tensor, [*fields, live])
        return Steps._make([*fields, live / live.sum().clamp(min=1), state[chosen], critic_state[chosen]])
    fields = mapped(lambda field: field.flatten(0, 1)[None, chosen], Tensor, fields)
    no_state = torch.zeros(len(chosen), 0, device=chosen.device)
    share = torch.full((1, len(chosen)), 1 / size, device=chosen.device)
    return Steps._make([*fields, share, no_state, no_state])


def _update(
    loss: ActorCriticLoss, optimizer: Optimizer, rollout: list[Steps], chosen: Tensor, objective: Objective, steps: bool
) -> Tensor:
    given = chosen, loss, rollout[0], objective, len(chosen)
    report = _gradient(*given) if loss.policy.recurrent else in_tiles(_gradient, *given, size=_TILE, summed=True)
    return torch.cat([report, (optimizer.step() if steps else torch.zeros((), device=report.device))[None]])


def _gradient(chosen: Tensor, loss: ActorCriticLoss, every_step: Steps, objective: Objective, size: int) -> Tensor:
    return loss.backward(_minibatch(every_step, chosen, loss.policy.recurrent, size), objective)


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}
