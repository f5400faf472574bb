"""What a run gives a learner, and what it expects back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from tropism.envs.task import Task
from tropism.errors import UsageError
from tropism.experience.bonus import Bonus
from tropism.experience.collector import Collector
from tropism.experience.demonstrations import Demonstration
from tropism.experience.teams import Team
from tropism.experience.windows import ExtraLoss
from tropism.policy import Policy
from tropism.rollout import Episode, Episodes
from tropism.seeding import derive, stream
from tropism.settings import Settings

_MOST_IDLE_ITERATIONS = 1000
_RUNS_OWN = ("return", "length", "episodes", "steps", "train_seconds")  # metrics

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


class Iteration(NamedTuple):
    """What one call of a learner's `step` did."""

    steps: int  # agent steps taken
    episodes: Sequence[Episode]  # those that ended; a (return, length) pair will do for each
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


BONUS_WEIGHTS = "extrinsic_weight", "intrinsic_weight", "curiosity_lr"


@dataclass(frozen=True)
class Supplies:
    """What only the built-in learners take. One names those that it can use in its `uses`; the rest are refused."""

    bonus: Bonus | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None
    demonstrations: list[Demonstration] | None = None
    extra_losses: Callable[[Policy], list[ExtraLoss]] = field(default=lambda policy: [])
    team: Team | None = None  # where several agents learn at once, it takes the place of a collector

    def collector(self, task: Task, policy: Policy, settings: Settings) -> Collector | Team:
        if self.team:
            return self.team.played_by(policy, settings.fused)
        return Collector(task, policy, settings.num_envs, settings.seed, settings.fused)


class Context:
    """The task, and the means to act in it. A run makes one for its learner."""

    def __init__(
        self, settings: Settings, task: Task, make_policy: Callable[..., Policy], supplies: Supplies | None = None
    ) -> None:
        self._settings, self._task, self._make_policy = settings, task, make_policy
        self._supplies = supplies or Supplies()
        self.observation_space, self.action_space = task.observation_space, task.action_space
        self.rng = stream(settings.seed, "learner")
        """A generator that follows from the run's seed, and that checkpoints keep."""
        self._collectors: list[Collector] = []
        self._sealed = False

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


class Contract:
    """Holds a learner to its side of the protocol, so that a mistake in a user's own is named, and named early."""

    def __init__(self, name: str, learner: Learner) -> None:
        if not isinstance(getattr(learner, "policy", None), Policy):
            raise UsageError(f"{name} must set self.policy, from context.make_policy().")
        self._name, self._learner, self._policy = name, learner, learner.policy
        self._idle_iterations, self._state_is_checked = 0, False

    def step(self, remaining: float) -> Iteration:
        """The learner's step, with its episodes and metrics in their plain forms."""
        name, iteration = self._name, self._learner.step(remaining)
        if not (isinstance(iteration, Iteration) and isinstance(iteration.steps, Integral) and iteration.steps >= 0):
            raise UsageError(f"{name}.step must return Iteration(steps, episodes, metrics), not {iteration!r}.")
        self._idle_iterations = 0 if iteration.steps else self._idle_iterations + 1
        if self._idle_iterations > _MOST_IDLE_ITERATIONS:
            raise UsageError(f"{name}.step keeps reporting 0 steps, so the run would never end.")
        if self._learner.policy is not self._policy:
            raise UsageError(
                f"{name} has replaced self.policy, and the run would save the old one. Change its weights in place, "
                "as self.policy.load_state_dict(other.state_dict()) does."
            )
        if not self._state_is_checked and ":" in name:
            self._check_state(self._learner.state(), "state()")
            self._state_is_checked = True
        if not isinstance(episodes := iteration.episodes, Episodes):
            episodes = [found if isinstance(found, Episode) else self._episode(found) for found in episodes]
        metrics = {key: self._metric(key, value) for key, value in (iteration.metrics or {}).items()}
        return Iteration(int(iteration.steps), episodes, metrics)

    def _episode(self, given: Any) -> Episode:
        try:
            total, length = given
            return Episode(float(total), int(length), {})
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self._name}'s episodes must be (return, length) pairs, not {given!r}.") from error

    def _metric(self, key: str, value: Any) -> float:
        if key in _RUNS_OWN or str(key).startswith("eval_"):
            raise UsageError(f"{self._name}'s metric {key!r} has a name that the run reports itself. Rename it.")
        number = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
        if not isinstance(number, float | Real):
            raise UsageError(f"{self._name}'s metric {key!r} must be one number, not {value!r}.")
        return float(number)

    def _check_state(self, node: Any, path: str) -> None:
        """A named tuple is refused too, since it would come back as a plain one."""
        if isinstance(node, dict) or type(node) in (list, tuple):
            for key, part in node.items() if isinstance(node, dict) else enumerate(node):
                self._check_state(part, f"{path}[{key!r}]")
        elif not isinstance(node, None | bool | int | float | str | np.generic | np.ndarray | Tensor):
            raise UsageError(
                f"{self._name}.{path} is a {type(node).__name__}, which a checkpoint cannot hold. Give dicts, lists, "
                "plain tuples, numbers, text, arrays and tensors, such as a module's state_dict()."
            )
