"""A learner with what the run keeps on its behalf: the curiosity bonus, the thread count and PyTorch's generator."""

import math
import time
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from numba.core import event
from torch import nn

from tropism.envs.task import Task
from tropism.errors import RunError, UsageError
from tropism.experience.bonus import Bonus
from tropism.learners import protocol
from tropism.learners.protocol import Context, Iteration, Learner, OptimizerFactory, Supplies
from tropism.penalties import make_penalties
from tropism.policy import Policy
from tropism.runs.config import Config
from tropism.runs.isolation import Sandbox, find_device
from tropism.seeding import derive
from tropism.threads import choose_threads

_MOST_IDLE_ITERATIONS = 1000


@dataclass(frozen=True)
class Objects:
    """What a user may hand to a run that no file can hold."""

    eval_env: Any = None
    encoder: nn.Module | None = None
    network: nn.Module | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None

    def __post_init__(self) -> None:
        for name in ("encoder", "network", "critic"):
            if not isinstance(module := getattr(self, name), nn.Module | None):
                raise UsageError(f"{name} must be an instance of torch.nn.Module, not {module!r}.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise UsageError(
                "optimizer must be a function from parameters to an optimiser, such as "
                f"`lambda parameters: torch.optim.SGD(parameters, lr=0.01)`, not a {type(self.optimizer).__name__}."
            )

    def given(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(self) if getattr(self, field.name) is not None)


class Agent:
    def __init__(
        self, learner: type[Learner], config: Config, task: Task, objects: Objects, start: Policy | None
    ) -> None:
        """`start` is the policy that `init_from` names."""
        settings = config.settings
        self._name, self._idle_iterations = config.algo, 0
        _refuse_unused(learner, config, objects)
        self.device = find_device(settings.device)
        self._sandbox = Sandbox(derive(settings.seed, "torch"), self.device)

        def make_policy(**options: Any) -> Policy:
            spaces = task.observation_space, task.action_space
            policy = Policy(*spaces, settings, encoder=objects.encoder, network=objects.network, **options)
            if start is not None:
                policy.adopt(start)
            return policy.to(self.device)

        with self._sandbox.entered(threads=1):
            self._bonus: Bonus | None = None
            if settings.curiosity:
                from tropism.curiosity import make_bonus

                self._bonus = make_bonus(settings, task.observation_space, task.action_space)
            supplies = Supplies(self._bonus, objects.critic, objects.optimizer, partial(make_penalties, settings, task))
            self._context = Context(settings, task, make_policy, supplies)
            try:
                self.learner = learner(settings, self._context)
                if not isinstance(getattr(self.learner, "policy", None), Policy):
                    raise UsageError(f"{config.algo} must set self.policy, from context.make_policy().")
            except BaseException:
                protocol.close_context(self._context)
                raise
        self.policy = self.learner.policy
        self.threads = settings.threads or choose_threads(self.policy)
        self._weights = dict(self.policy.named_parameters())

    def step(self, steps: int, horizon: int) -> tuple[Iteration, float]:
        """One iteration, and the seconds it took, less any spent on compiling kernels or loading them from disk."""
        compiling = event.TimingListener()
        with self._sandbox.entered(self.threads), event.install_listener("numba:compiler_lock", compiling):
            began = time.perf_counter()
            iteration = self._checked(self.learner.step(1 - steps / horizon))
            seconds = time.perf_counter() - began - (compiling.duration if compiling.done else 0.0)
            values = iteration.metrics | {name: _total(weights) for name, weights in self._weights.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(
                    f"Training diverged after {steps:,} steps: {name} became {value}. Any earlier checkpoint is "
                    "intact. Try a lower lr, or rewards and observations on a smaller scale."
                )
        return iteration, seconds

    def _checked(self, iteration: Any) -> Iteration:
        if not (isinstance(iteration, Iteration) and isinstance(iteration.steps, Integral) and iteration.steps >= 0):
            raise UsageError(f"{self._name}.step must return Iteration(steps, episodes, metrics), not {iteration!r}.")
        self._idle_iterations = 0 if iteration.steps else self._idle_iterations + 1
        if self._idle_iterations > _MOST_IDLE_ITERATIONS:
            raise UsageError(f"{self._name}.step keeps reporting 0 steps, so the run would never end.")
        metrics = {}
        for name, value in iteration.metrics.items():
            number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
            if not isinstance(number, Real):
                raise UsageError(f"{self._name}'s metric {name!r} must be one number, not {value!r}.")
            metrics[name] = float(number)
        return iteration._replace(metrics=metrics)

    def state(self) -> dict[str, Any]:
        return {
            "policy": dict(self.policy.state_dict()),
            "learner": self.learner.state(),
            "context": protocol.context_state(self._context),
            "bonus": self._bonus and self._bonus.state(),
            "generators": self._sandbox.states,
        }

    def restore(self, state: dict[str, Any]) -> None:
        with self._sandbox.entered(self.threads):
            self.policy.load_state_dict(state["policy"])
            self.learner.restore(state["learner"])
            if "context" in state:
                protocol.restore_context(self._context, state["context"])
            if self._bonus:
                self._bonus.restore(state["bonus"])
        self._sandbox.states |= state["generators"]

    def close(self) -> None:
        protocol.close_context(self._context)
        if hasattr(self.learner, "close"):
            self.learner.close()


def _total(weights: nn.Parameter) -> float:
    """NumPy sums a small array in a third of PyTorch's time."""
    return float(
        weights.detach().numpy().sum() if weights.is_cpu and weights.dtype == torch.float32 else weights.detach().sum()
    )


def _refuse_unused(learner: type[Learner], config: Config, objects: Objects) -> None:
    given = {"critic": objects.critic, "optimizer": objects.optimizer, "curiosity": config.settings.curiosity}
    for name, value in given.items():
        if value is not None and name not in getattr(learner, "uses", ()):
            raise UsageError(f"{config.algo} has no use for {name}=, which ppo, a2c and sac take.")
