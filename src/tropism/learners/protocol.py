"""What a run gives a learner, and what it expects back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from gymnasium import Space
from torch import nn
from torch.optim import Optimizer

from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.bonus import Bonus
from tropism.experience.collector import Collector
from tropism.experience.demonstrations import Demonstration
from tropism.experience.replay import ExtraLoss
from tropism.policy import Policy
from tropism.rollout import Episode
from tropism.seeding import derive, stream
from tropism.settings import Settings

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


class Iteration(NamedTuple):
    """What one call of a learner's `step` did."""

    steps: int  # agent steps taken
    episodes: list[Episode]  # those that ended; a (return, length) pair will do for each
    metrics: dict[str, float]


class Learner(Protocol):
    """An algorithm. It may also have a `close` method, which the run calls at its end.

    The run saves and restores the policy, PyTorch's generator, `context.rng` and the collectors that the context made.
    The learner saves all the rest.
    """

    Settings: ClassVar[Any]  # a subclass of `Settings`
    policy: Policy

    def __init__(self, settings: Any, context: "Context") -> None: ...

    def step(self, remaining: float) -> Iteration:
        """Collect and learn once. `remaining` falls from 1 to 0 over the horizon, for schedules."""

    def state(self) -> dict[str, Any]:
        """Dicts, lists, numbers, text, arrays and tensors. They may be views that the next step changes."""

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Supplies:
    """What only the built-in learners take. One names those that it can use in its `uses`; the rest are refused."""

    bonus: Bonus | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None
    demonstrations: list[Demonstration] | None = None
    extra_losses: Callable[[Policy], list[ExtraLoss]] = field(default=lambda policy: [])


class Context:
    """The task, and the means to act in it. A run makes one for its learner."""

    def __init__(
        self, settings: Settings, task: Task, make_policy: Callable[..., Policy], supplies: Supplies | None = None
    ) -> None:
        self._settings, self._task, self._make_policy = settings, task, make_policy
        self._supplies = supplies or Supplies()
        self._rng = stream(settings.seed, "learner")
        self._collectors: list[Collector] = []
        self._sealed = False

    @property
    def observation_space(self) -> Space:
        return self._task.observation_space

    @property
    def action_space(self) -> Space:
        return self._task.action_space

    @property
    def rng(self) -> np.random.Generator:
        """A generator that follows from the run's seed, and that checkpoints keep."""
        return self._rng

    def make_policy(self, *, squash: bool = False) -> Policy:
        """The policy that the settings, the user's modules and `init_from` describe. `squash` gives it SAC's head."""
        return self._make_policy(squash=squash)

    def make_collector(self, policy: Policy) -> Collector:
        """`num_envs` environments, for a policy to take steps in. The run saves, restores and closes them."""
        if self._sealed:
            raise UsageError("Make every collector in the learner's __init__, so that a resumed run has it too.")
        settings, number = self._settings, len(self._collectors)
        seed = derive(settings.seed, "collector", number) if number else settings.seed
        self._collectors.append(Collector(self._task, policy, settings.num_envs, seed, settings.fused))
        return self._collectors[-1]


def task_and_supplies(context: Context) -> tuple[Task, Supplies]:
    """What the built-in learners see beyond the public interface."""
    return context._task, context._supplies


def seal_context(context: Context) -> None:
    context._sealed = True


def context_state(context: Context) -> dict[str, Any]:
    return {"rng": context.rng.bit_generator.state, "collectors": [each.state() for each in context._collectors]}


def restore_context(context: Context, state: dict[str, Any]) -> None:
    context.rng.bit_generator.state = state["rng"]
    for collector, saved in zip(context._collectors, state["collectors"], strict=True):
        collector.restore(saved)


def close_context(context: Context) -> None:
    for collector in context._collectors:
        collector.close()
