"""A learner with what the run keeps on its behalf: the curiosity bonus, the thread count and PyTorch's generator."""

import math
import time
from dataclasses import dataclass, fields
from typing import Any

from numba.core import event
from torch import nn

from tropism.envs.task import Task
from tropism.errors import RunError, UsageError
from tropism.experience.bonus import Bonus
from tropism.learners import find_learner
from tropism.learners.protocol import Context, Iteration, OptimizerFactory
from tropism.policy import Policy
from tropism.runs.config import Config
from tropism.runs.isolation import Sandbox, find_device
from tropism.seeding import derive
from tropism.threads import choose_threads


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
    def __init__(self, config: Config, task: Task, objects: Objects, start: Policy | None) -> None:
        """`start` is the policy that `init_from` names."""
        settings = config.settings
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
            context = Context(task, make_policy, self._bonus, objects.critic, objects.optimizer)
            self.learner = find_learner(config.algo)(settings, context)
        self.policy = self.learner.policy
        self.threads = settings.threads or choose_threads(self.policy)
        self._weights = dict(self.policy.named_parameters())

    def step(self, steps: int, horizon: int) -> tuple[Iteration, float]:
        """One iteration, and the seconds it took, less any spent on compiling kernels or loading them from disk."""
        compiling = event.TimingListener()
        with self._sandbox.entered(self.threads), event.install_listener("numba:compiler_lock", compiling):
            began = time.perf_counter()
            iteration = self.learner.step(1 - steps / horizon)
            seconds = time.perf_counter() - began - (compiling.duration if compiling.done else 0.0)
            values = iteration.metrics | {name: weight.detach().sum().item() for name, weight in self._weights.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(
                    f"Training diverged after {steps:,} steps: {name} became {value}. Any earlier checkpoint is "
                    "intact. Try a lower lr, or rewards and observations on a smaller scale."
                )
        return iteration, seconds

    def state(self) -> dict[str, Any]:
        return {
            "policy": dict(self.policy.state_dict()),
            "learner": self.learner.state(),
            "bonus": self._bonus and self._bonus.state(),
            "generators": self._sandbox.states,
        }

    def restore(self, state: dict[str, Any]) -> None:
        with self._sandbox.entered(self.threads):
            self.policy.load_state_dict(state["policy"])
            self.learner.restore(state["learner"])
            if self._bonus:
                self._bonus.restore(state["bonus"])
        self._sandbox.states |= state["generators"]
