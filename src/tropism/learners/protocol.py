"""What a run gives a learner, and what it expects back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import nn
from torch.optim import Optimizer

from tropism.envs.task import Task
from tropism.experience.bonus import Bonus
from tropism.experience.rollout import Episode
from tropism.policy import Policy
from tropism.settings import Settings

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


@dataclass(frozen=True)
class Context:
    task: Task
    make_policy: Callable[..., Policy]
    """Builds the policy from the settings, the user's modules and `init_from`. Takes `squash=True` for SAC's head."""
    bonus: Bonus | None = None
    critic: nn.Module | None = None
    optimizer: OptimizerFactory | None = None


class Iteration(NamedTuple):
    steps: int  # live agent steps taken
    episodes: list[Episode]  # those that ended
    metrics: dict[str, float]


class Learner(Protocol):
    """The run saves and restores the policy, the bonus and PyTorch's generator. The learner saves all the rest."""

    Settings: ClassVar[Any]  # a subclass of `Settings`
    policy: Policy
    fused: bool  # whether it took the fused path

    def __init__(self, settings: Settings, context: Context) -> None: ...

    def step(self, remaining: float) -> Iteration:
        """Collect and learn once. `remaining` falls from 1 to 0 over the horizon, for schedules."""

    def state(self) -> dict[str, Any]:
        """A tree for `storage.save`. Its arrays may be views that the next step changes."""

    def restore(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
